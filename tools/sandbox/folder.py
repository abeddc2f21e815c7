"""What a sandbox's back end must provide. Nothing above this knows where commands really run."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ...contracts.config import SandboxConfig
from ...contracts.sandbox import StoredFile
from .keeper.wire import HOME, FileProblem, FolderTooLarge

__all__ = ["HOME", "FileProblem", "FolderTooLarge"]


class FolderLost(Exception):
    """The back end failed. The message is for the operator."""


class Finished(NamedTuple):
    output: bytes
    exit_code: int
    # The limit at which the command was stopped, such as "60 seconds", if it was.
    passed: str
    seconds: float


class Piece(NamedTuple):
    """A part of a file. Its path has no links in it."""

    path: str
    offset: int
    length: int


class Changes(NamedTuple):
    # These say nothing yet of where their bytes are stored.
    changed: list[StoredFile]
    removed: list[str]
    # Pipes and sockets, which have been deleted.
    dropped: list[str]


class Folder(Protocol):
    """A working folder. It takes one request at a time, and any of them can raise FolderLost."""

    async def lay_out(self, files: Sequence[StoredFile]) -> None:
        """Make these in the empty folder, without content."""

    async def fill(self, pieces: Sequence[tuple[Piece, int]], data: bytes) -> None:
        """Write each piece, from its offset in `data`."""

    async def seal(self) -> None:
        """Give what was laid out its modes and times."""

    async def scan(self) -> Changes:
        """Since the layout or the last scan. Raises FolderTooLarge."""

    async def gather(self, pieces: Sequence[Piece]) -> bytes:
        """Their bytes, one after the other."""

    async def locate(self, path: str) -> Piece:
        """All of the file that a model names. Raises FileProblem, also if a link leads out."""

    async def write(self, path: str, data: bytes, *, replaces_link: bool = False) -> None:
        """Raises FileProblem."""

    async def run(self, command: str) -> Finished:
        """None of its processes is left afterwards."""

    def close(self) -> None:
        """End whatever runs, and discard the files."""


class Backend(Protocol):
    config: SandboxConfig

    async def open(self, least_bytes: int, least_files: int) -> Folder:
        """An empty folder. It has room for this much, even if the limits have since been lowered."""
