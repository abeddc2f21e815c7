"""An entry in the manifest of a session's working folder."""

from typing import NamedTuple


class StoredFile(NamedTuple):
    # Relative to the folder. Bytes that are not UTF-8 are lone surrogates, as in `os.fsdecode`.
    path: str
    # `file`, `folder` or `link`.
    kind: str
    mode: int
    modify_nanoseconds: int = 0
    size_bytes: int = 0
    sha256: str = ""
    # Where a symbolic link points, or for a further hard link to a file, the first path of that file.
    target: str = ""
    # Where a file's bytes are. The files that one call has changed are packed into one artifact.
    artifact_id: str = ""
    artifact_offset: int = 0


def path_bytes(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def path_of(stored: bytes) -> str:
    return stored.decode(errors="surrogateescape")
