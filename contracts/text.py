"""Text that is safe to store and to send."""

import base64
import json

_FROM_URL_ALPHABET = bytes.maketrans(b"-_", b"+/")


def well_formed(text: str) -> str:
    """Join surrogate pairs and replace lone halves, which UTF-8 and protobuf refuse."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def one_line(text: str, length: int = 500) -> str:
    """Outside text made fit for a reason, a title or a log line."""
    printable = "".join(c if c.isprintable() else " " for c in text[: length * 4])
    return " ".join(printable.split())[:length]


def head_and_tail(text: str, size: int) -> str:
    """About `size` bytes of the text, from both of its ends."""
    data = text.encode()
    if len(data) <= size:
        return text
    half = max(size // 2, 1)
    head, tail = data[:half].decode(errors="ignore"), data[-half:].decode(errors="ignore")
    return f"{head}\n[... {len(data) - 2 * half} bytes left out ...]\n{tail}"


def decoded(data: bytes) -> str:
    """A file's text, from UTF-8, UTF-16 or UTF-32, with or without a BOM. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))


def from_base64(encoded: bytes) -> bytes:
    """Its lines may be wrapped, its padding left out, and its alphabet that for URLs. Raises ValueError."""
    digits = encoded.translate(_FROM_URL_ALPHABET, b" \t\r\n")
    return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
