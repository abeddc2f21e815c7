"""The folder as a whole: building it from a manifest, and finding what has changed since."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from .wire import FOLDER, MIB, FolderTooLarge

_PATH_BYTES = 1024
# The kernel's clock for files ticks slowly, so a second write this soon may leave their times as they are.
_TICK_NANOSECONDS = 20_000_000


class Entry(NamedTuple):
    path: str
    # `file`, `folder` or `link`.
    kind: str
    mode: int
    modify_nanoseconds: int = 0
    size_bytes: int = 0
    sha256: str = ""
    # Where a symbolic link points, or for a further hard link to a file, the first path of that file.
    target: str = ""


class Tree:
    """The process's working directory is the folder."""

    def __init__(self, most_bytes: int, most_files: int) -> None:
        self._most_bytes, self._most_files = most_bytes, most_files
        self._entries: dict[str, Entry] = {}
        # By inode: the size and times that it had when it was hashed, and the hash.
        self._hashes: dict[int, tuple[tuple[int, ...], str]] = {}

    def lay_out(self, entries: list[Entry]) -> None:
        """In an empty folder. The files have no content until `fill`."""
        self._entries = {entry.path: entry for entry in entries}
        for entry in sorted(entries):
            if entry.kind == "folder":
                os.mkdir(entry.path)
            elif entry.kind == "link":
                os.symlink(entry.target, entry.path)
            elif entry.target:
                os.link(entry.target, entry.path)
            else:
                os.close(os.open(entry.path, os.O_CREAT | os.O_EXCL))

    def fill(self, pieces: list[tuple[str, int, int, int]], data: bytes) -> None:
        """Each piece is a path, an offset in that file, a length, and an offset in `data`."""
        for path, offset, length, start in pieces:
            with open(path, "r+b") as file:
                file.seek(offset)
                file.write(data[start : start + length])

    def seal(self) -> None:
        for entry in self._entries.values():
            if entry.kind != "link":
                os.chmod(entry.path, entry.mode)
            if entry.kind == "file":
                os.utime(entry.path, ns=(entry.modify_nanoseconds, entry.modify_nanoseconds))

    def gather(self, pieces: list[tuple[str, int, int]]) -> bytes:
        """Each piece is a path, an offset and a length."""
        chunks = []
        for path, offset, length in pieces:
            with open(os.open(path, os.O_RDONLY | os.O_NOATIME), "rb") as file:
                file.seek(offset)
                chunks.append(file.read(length))
        return b"".join(chunks)

    def scan(self) -> dict[str, Any]:
        """What has changed since the last scan. Pipes and sockets cannot be saved, and are deleted."""
        os.chmod(FOLDER, 0o755)
        found = dict(self._walk())
        self._check_size(found)
        entries, first_paths, dropped = dict[str, Entry](), dict[int, str](), []
        known, self._hashes = self._hashes, {}
        for path, status in sorted(found.items()):
            mode = stat.S_IMODE(status.st_mode)
            if stat.S_ISREG(status.st_mode):
                first = first_paths.setdefault(status.st_ino, path)
                sha256 = self._hash(path, status, known) if first == path else entries[first].sha256
                modified = min(max(status.st_mtime_ns, 0), 2**63 - 1)
                target = "" if first == path else first
                entries[path] = Entry(path, "file", mode, modified, status.st_size, sha256, target)
            elif stat.S_ISDIR(status.st_mode):
                entries[path] = Entry(path, "folder", mode)
            elif stat.S_ISLNK(status.st_mode):
                entries[path] = Entry(path, "link", mode, target=os.readlink(path))
            else:
                os.unlink(path)
                dropped.append(path)
        before, self._entries = self._entries, entries
        return {
            "changed": [entry for path, entry in entries.items() if before.get(path) != entry],
            "removed": [path for path in before if path not in entries],
            "dropped": dropped,
        }

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        folders = [""]
        while folders:
            folder = folders.pop()
            with os.scandir(folder or ".") as listing:
                for item in listing:
                    if len(os.fsencode(path := folder + item.name)) > _PATH_BYTES:
                        raise FolderTooLarge(f"{_PATH_BYTES} bytes in a path")
                    yield path, item.stat(follow_symlinks=False)
                    if item.is_dir(follow_symlinks=False):
                        folders.append(f"{path}/")

    def _check_size(self, found: dict[str, os.stat_result]) -> None:
        """A sparse file counts in full, as it is saved."""
        if len(found) > self._most_files:
            raise FolderTooLarge(f"{self._most_files} files and folders")
        sizes = {
            each.st_ino: each.st_size for each in found.values() if not stat.S_ISDIR(each.st_mode)
        }
        if sum(sizes.values()) > self._most_bytes:
            raise FolderTooLarge(f"{self._most_bytes // MIB} MiB of disk space")

    def _hash(
        self, path: str, status: os.stat_result, known: dict[int, tuple[tuple[int, ...], str]]
    ) -> str:
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_atime_ns)
        old_stamp, sha256 = known.get(status.st_ino, ((), ""))
        if old_stamp != stamp:
            with open(os.open(path, os.O_RDONLY | os.O_NOATIME), "rb", buffering=0) as file:
                digest = hashlib.sha256()
                while chunk := file.read(MIB):
                    digest.update(chunk)
            sha256 = digest.hexdigest()
        if time.time_ns() - max(status.st_ctime_ns, status.st_atime_ns) > _TICK_NANOSECONDS:
            self._hashes[status.st_ino] = (stamp, sha256)
        return sha256
