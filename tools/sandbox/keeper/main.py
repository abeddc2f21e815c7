"""Serving a worker's requests, one at a time, on standard input and output."""

import json
import os
import sys
from typing import Any

from . import commands, namespaces, paths
from .tree import Entry, Tree
from .wire import FOLDER, LENGTHS, MIB, FileProblem, FolderTooLarge, encode

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
Answer = tuple[Any, bytes]


class Keeper:
    """Each method serves the request of its name."""

    def open(self, _: bytes, bubblewrap: list[str], limits: list[Any]) -> Answer:
        self._bubblewrap, self._limits = bubblewrap, commands.Limits(*limits)
        most_bytes, most_files = self._limits.disk_bytes, self._limits.files
        self._tree = Tree(most_bytes, most_files)
        namespaces.enter()
        # A little more fits than is allowed, so that a scan finds the limit passed, and can say so.
        room = most_bytes + most_files * _PAGE_BYTES + MIB
        namespaces.mount_memory(FOLDER, room, most_files + 16)
        os.chdir(FOLDER)
        return None, b""

    def lay_out(self, _: bytes, entries: list[Any]) -> Answer:
        self._tree.lay_out([Entry(*entry) for entry in entries])
        return None, b""

    def fill(self, data: bytes, pieces: list[Any]) -> Answer:
        self._tree.fill(pieces, data)
        return None, b""

    def seal(self, _: bytes) -> Answer:
        self._tree.seal()
        return None, b""

    def scan(self, _: bytes) -> Answer:
        return self._tree.scan(), b""

    def gather(self, _: bytes, pieces: list[Any]) -> Answer:
        return None, self._tree.gather(pieces)

    def locate(self, _: bytes, path: str) -> Answer:
        return paths.locate(path), b""

    def write(self, data: bytes, path: str, replaces_link: bool) -> Answer:
        paths.write(path, data, replaces_link)
        return None, b""

    def run(self, script: bytes) -> Answer:
        return commands.run(script, self._bubblewrap, self._limits)


def main() -> None:
    keeper, requests, answers = Keeper(), sys.stdin.buffer, sys.stdout.buffer
    while lengths := requests.read(LENGTHS.size):
        text, data = map(requests.read, LENGTHS.unpack(lengths))
        name, *arguments = json.loads(text)
        try:
            value, data = getattr(keeper, name)(data, *arguments)
            answers.writelines(encode([None, value], data))
        except (FileProblem, FolderTooLarge, OSError) as error:
            problem = error.strerror or str(error) if isinstance(error, OSError) else str(error)
            answers.writelines(encode([type(error).__name__, problem]))
        answers.flush()
