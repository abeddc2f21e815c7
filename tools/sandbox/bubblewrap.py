"""The back end that runs commands on the worker's own machine. `keeper` is its other half."""

import asyncio
import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...contracts.config import SandboxConfig
from ...contracts.errors import SetupError
from ...contracts.sandbox import StoredFile
from . import system
from .folder import Changes, FileProblem, Finished, FolderLost, FolderTooLarge, Piece
from .keeper.tree import Entry
from .keeper.wire import LENGTHS, MIB, encode

# It loads `keeper` as a package of its own, and so none of the rest.
_START = "import sys; sys.path.append(sys.argv[1]); from keeper.main import main; main()"
_PROBLEMS = {kind.__name__: kind for kind in (FileProblem, FolderTooLarge)}


class Bubblewrap:
    def __init__(
        self, name: str, config: SandboxConfig, folder: Path, program: Path | None
    ) -> None:
        """`folder` is the configuration's. This may install packages."""
        if sys.platform != "linux":
            raise SetupError(f"sandboxes.{name}: bubblewrap needs Linux; run the worker there")
        if not (found := shutil.which(program or "bwrap")):
            fix = "install the package bubblewrap, or set TURNGATE_BWRAP as `turngate dev` does"
            raise SetupError(f"sandboxes.{name}: {program or 'bwrap'} is not there; {fix}")
        self.config = config
        self._command = [str(Path(found).resolve()), *system.arguments(name, config, folder)]

    async def open(self, least_bytes: int, least_files: int) -> "KeptFolder":
        config, pipe = self.config, asyncio.subprocess.PIPE
        keeper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", "-X", "utf8", "-c", _START, Path(__file__).parent),
            stdin=pipe,
            stdout=pipe,
            limit=MIB,
            env={},
            # Ctrl-C reaches a whole process group, and the worker still drains after it.
            start_new_session=True,
        )
        limits = [config.timeout_seconds, config.memory_mib * MIB, config.processes]
        limits += [config.output_bytes, max(config.disk_mib * MIB, least_bytes)]
        limits += [max(config.files, least_files)]
        folder = KeptFolder(keeper)
        try:
            await folder.ask("open", self._command, limits)
        except BaseException:
            folder.close()
            raise
        return folder


class KeptFolder:
    def __init__(self, keeper: asyncio.subprocess.Process) -> None:
        assert keeper.stdin and keeper.stdout
        self._keeper, self._requests, self._answers = keeper, keeper.stdin, keeper.stdout

    async def ask(self, *request: object, data: bytes = b"") -> tuple[Any, bytes]:
        try:
            if self._requests.is_closing():
                raise BrokenPipeError
            self._requests.writelines(encode(request, data))
            await self._requests.drain()
            lengths = LENGTHS.unpack(await self._answers.readexactly(LENGTHS.size))
            text, data = [await self._answers.readexactly(length) for length in lengths]
        except (OSError, asyncio.IncompleteReadError):
            raise FolderLost("the process that kept the folder has ended") from None
        problem, value = json.loads(text)
        if problem:
            raise _PROBLEMS.get(problem, FolderLost)(value)
        return value, data

    async def lay_out(self, files: Sequence[StoredFile]) -> None:
        await self.ask("lay_out", [file[: len(Entry._fields)] for file in files])

    async def fill(self, pieces: Sequence[tuple[Piece, int]], data: bytes) -> None:
        await self.ask("fill", [(*piece, start) for piece, start in pieces], data=data)

    async def seal(self) -> None:
        await self.ask("seal")

    async def scan(self) -> Changes:
        found, _ = await self.ask("scan")
        changed = [StoredFile(*entry) for entry in found["changed"]]
        return Changes(changed, found["removed"], found["dropped"])

    async def gather(self, pieces: Sequence[Piece]) -> bytes:
        return (await self.ask("gather", pieces))[1]

    async def locate(self, path: str) -> Piece:
        (resolved, size), _ = await self.ask("locate", path)
        return Piece(resolved, 0, size)

    async def write(self, path: str, data: bytes, *, replaces_link: bool = False) -> None:
        await self.ask("write", path, replaces_link, data=data)

    async def run(self, command: str) -> Finished:
        outcome, output = await self.ask("run", data=command.encode())
        return Finished(output, **outcome)

    def close(self) -> None:
        self._requests.close()
        # It may be in the middle of an answer that nobody will read.
        if self._keeper.returncode is None:
            with suppress(ProcessLookupError):
                self._keeper.kill()
