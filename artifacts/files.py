"""Finding out from its bytes what a file is, and taking its text. A helper process does both."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import PurePath

import filetype

from ..contracts import limits
from ..contracts.errors import TooCostly
from ..contracts.history import File
from ..contracts.text import byte_size, decoded, one_line, well_formed, with_plain_line_ends
from ..isolation import helpers
from .images import media_type_of

PDF, UNKNOWN = "application/pdf", "application/octet-stream"
_IMAGE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
# Readers take a PDF whose header comes this late.
_PDF_HEADER_WITHIN = 1024
# Text has few of these, such as a stray NUL that an export has left. Logs may have the other controls.
_BINARY = re.compile(r"[\x00-\x06]")
_MOST_BINARY_SHARE = 0.1
# Bytes cannot tell these apart. Any other text is plain, so that none is ever served as a page.
_TEXT_TYPES = {
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
    ".md": "text/markdown",
    ".markdown": "text/markdown",
    ".json": "application/json",
}
_NAME_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class Examined:
    media_type: str
    # In UTF-8, with plain line ends.
    text: bytes | None = None
    # Of a PDF that a provider would take as it is.
    pages: int = 0
    problem: str = ""


def plain_name(name: str) -> str:
    """Without folders or control characters. A long name keeps its extension."""
    name = one_line(unicodedata.normalize("NFC", re.split(r"[/\\]", name)[-1][-2000:]), 2000)
    if len(name) > _NAME_CHARACTERS:
        name = f"{name[: _NAME_CHARACTERS - 21]}…{name[-20:]}"
    return name if name.strip(".") else "file"


def is_pdf(data: bytes) -> bool:
    return data.startswith(b"%PDF-")


def is_image(data: bytes) -> bool:
    """By its first bytes alone."""
    return bool(_IMAGE.match(data))


async def examine(file: File) -> Examined:
    """Raises BadImage for what begins as an image, and cannot be used as one."""
    if is_image(file.data):
        return Examined(await media_type_of(file.data))
    try:
        return await helpers.run(_examine, file.data, file.name, cpu_seconds=limits.FILE_SECONDS)
    except TooCostly as error:
        return Examined(
            PDF if is_pdf(file.data) else UNKNOWN, problem=f"it cannot be read: {error}"
        )


def _examine(data: bytes, name: str) -> Examined:
    known_type = filetype.guess_mime(data)
    if is_pdf(data[:_PDF_HEADER_WITHIN].lstrip(b"\xef\xbb\xbf \t\r\n")):
        return _read_pdf(data)
    # This may also be an archive that holds a PDF, or a text that speaks of them.
    may_be_pdf = not known_type and b"%PDF-" in data[:_PDF_HEADER_WITHIN]
    if may_be_pdf and not (pdf := _read_pdf(data)).problem:
        return pdf
    text_type = _TEXT_TYPES.get(PurePath(name).suffix.lower(), "text/plain")
    try:
        text, strays = _BINARY.subn("", decoded(data))
        if not strays or (not known_type and strays <= _MOST_BINARY_SHARE * len(text)):
            return Examined(text_type, with_plain_line_ends(text).encode())
    except UnicodeDecodeError:
        if not _BINARY.search(data.decode("latin-1")):
            problem = "it is not valid UTF-8 or UTF-16; save it as UTF-8"
            return Examined(text_type, problem=problem)
    return Examined(known_type or UNKNOWN)


def _read_pdf(data: bytes) -> Examined:
    # Only helpers load the library.
    import pypdfium2 as pdfium

    try:
        with pdfium.PdfDocument(data) as document:
            texts, size = [], 0
            for number, page in enumerate(document, 1):
                if size > limits.PDF_TEXT_BYTES:
                    texts.append(
                        f"[Pages {number} to {len(document)} are left out: the text is too long.]"
                    )
                    break
                # U+FFFE stands for a hyphen at which a word was broken.
                text = page.get_textpage().get_text_range()[: limits.PDF_TEXT_BYTES]
                text = well_formed(with_plain_line_ends(text).replace("\ufffe", "-").strip())
                texts.append(f"[Page {number}]\n{text or '[It has no text, and may be a scan.]'}")
                size += byte_size(texts[-1])
                page.close()
            # Vendors refuse any encryption, even the kind that only forbids printing or editing.
            is_open = pdfium.raw.FPDF_GetSecurityHandlerRevision(document) == -1
            pages = len(document) if is_open and is_pdf(data) else 0
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        problem = "it is encrypted, and needs a password" if is_locked else "it is a broken PDF"
        return Examined(PDF, problem=problem)
    return Examined(PDF, "\n\n".join(texts).encode(), pages)
