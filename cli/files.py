"""Reading the files that commands are given."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..contracts import limits
from ..contracts.errors import SetupError
from ..contracts.history import File
from ..contracts.text import decoded, one_line, well_formed

_NOT_SPACE = re.compile(r"\S")


def read_text(path: Path) -> str:
    """`-` is standard input."""
    try:
        return decoded(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: its encoding is not UTF-8 or UTF-16; save it as UTF-8") from None


def read_attachment(path: Path) -> File:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if len(data) > limits.FILE_BYTES:
        raise SetupError(f"{path}: a file may have {limits.FILE_BYTES} bytes at most")
    return File(data, well_formed(path.name))


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Of JSON or JSON Lines: each value, with the line on which it begins."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path}: not JSON: {one_line(str(error))}") from None
        yield line, value
