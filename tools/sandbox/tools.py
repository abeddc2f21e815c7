"""The five tools of a sandbox."""

import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import structlog

from ...artifacts import streams
from ...artifacts.files import is_image, is_pdf, plain_name
from ...contracts import limits
from ...contracts.config import DAY, SandboxConfig, ToolRules
from ...contracts.history import Call, Content, File, Image, Text
from ...contracts.models import ToolSpec
from ...contracts.money import SECONDS
from ...contracts.text import decoded, well_formed
from ..builtins import spec
from ..context import ToolError
from ..tool import ExternalTool, OutcomeUnknown, Result
from . import transfer
from .folder import HOME, FileProblem, Folder, FolderLost
from .visits import Undone, Visitor

log = structlog.get_logger()
NAMES = ("shell", "read_file", "write_file", "edit_file", "share_file")
_TEXT = {"type": "string"}
_PATH = {"type": "string", "minLength": 1, "maxLength": 1024, "description": f"Relative to {HOME}."}
FILE_TOOLS = [
    spec(
        "read_file", "Read a text file, a PDF or an image in the working folder.", {"path": _PATH}
    ),
    spec(
        "write_file",
        "Create or replace a text file in the working folder, with any folders that it needs.",
        {"path": _PATH, "content": _TEXT},
    ),
    spec(
        "edit_file",
        "Replace a piece of text in a file. `old` must occur there exactly once.",
        {"path": _PATH, "old": {**_TEXT, "minLength": 1}, "new": _TEXT},
    ),
    spec("share_file", "Give the user a file from the working folder.", {"path": _PATH}),
]


def shell_spec(config: SandboxConfig) -> ToolSpec:
    packages = f" Installed: {', '.join(config.packages)}." if config.packages else ""
    description = (
        f"Run a shell command in the working folder, {HOME}, which has the user's attached files. "
        "Only that folder's files last from one call to the next: variables, /tmp and background "
        f"processes do not. There is {'' if config.network else 'no '}network access. A command has "
        f"{config.timeout_seconds:g} seconds and {config.memory_mib} MiB of memory, and the folder "
        f"{config.disk_mib} MiB.{packages}"
    )
    return spec("shell", description, {"command": {**_TEXT, "minLength": 1}})


@dataclass(frozen=True, slots=True)
class Sandbox:
    name: str
    visitor: Visitor

    def tools(self) -> list[ExternalTool]:
        """They run one at a time, in the order of the calls. The back end times a command itself."""
        config = self.visitor.backend.config

        def tool(spec: ToolSpec, *, has_outside_effects: bool = False, **more: Any) -> ExternalTool:
            rules = ToolRules(
                policy=config.policy,
                idempotent=not has_outside_effects,
                timeout_seconds=config.timeout_seconds + DAY,
            )
            return ExternalTool(spec, rules, partial(self._call, spec.name), is_serial=True, **more)

        priced = {"billed_as": self.name, "most_uses": {SECONDS: math.ceil(config.timeout_seconds)}}
        shell = tool(shell_spec(config), has_outside_effects=config.network, **priced)
        return [shell, *map(tool, FILE_TOOLS)]

    async def _call(self, name: str, call: Call, *_: object) -> Result:
        action: Callable[..., Awaitable[Result]] = getattr(self, name)
        given = {key: well_formed(text) for key, text in json.loads(call.arguments).items()}
        reaches_out = name == "shell" and self.visitor.backend.config.network

        async def act(folder: Folder) -> Result:
            try:
                return await action(folder, **given)
            except FileProblem as problem:
                return Result([Text(f"Cannot use {given['path']!r}: {problem}.")], is_error=True)

        try:
            return await self.visitor.visit(call, act)
        except Undone as undone:
            return replace(undone.result, is_unknown=reaches_out)
        except FolderLost as error:
            log.warning("a sandbox failed", sandbox=self.name, error=str(error))
            problem = "The sandbox failed. The working folder is as it was before this call."
            raise (OutcomeUnknown if reaches_out else ToolError)(problem) from None

    async def shell(self, folder: Folder, command: str) -> Result:
        if "\0" in command:
            return Result([Text("A command cannot have a NUL character.")], is_error=True)
        finished = await folder.run(command)
        output = finished.output.decode(errors="replace")
        # The time was used, even by a command that failed.
        uses = {SECONDS: math.ceil(finished.seconds)}
        if finished.passed:
            result = Result([Text(output)] * bool(output), uses=uses)
            raise Undone(result, f"The command was stopped at its limit of {finished.passed}")
        if finished.exit_code:
            ending = f"[exit code {finished.exit_code}]"
            output = f"{output.removesuffix(chr(10))}\n{ending}" if output else ending
        return Result([Text(output or "[no output]")], bool(finished.exit_code), uses=uses)

    async def _read(self, folder: Folder, path: str) -> bytes:
        if (whole := await folder.locate(path)).length > limits.FILE_BYTES:
            raise FileProblem(f"it has {whole.length} bytes, which is too many; use the shell")
        return await folder.gather([whole])

    async def read_file(self, folder: Folder, path: str) -> Result:
        data, content = await self._read(folder, path), list[Content]()
        if is_image(data):
            content.append(Image(data))
        elif is_pdf(data):
            content.append(File(data, path))
        else:
            try:
                content.append(Text(decoded(data) or "[The file is empty.]"))
            except UnicodeDecodeError:
                raise FileProblem("it is not text in UTF-8 or UTF-16; use the shell") from None
        return Result(content)

    async def write_file(self, folder: Folder, path: str, content: str) -> Result:
        await folder.write(path, data := content.encode())
        return Result([Text(f"Wrote {len(data)} bytes.")])

    async def edit_file(self, folder: Folder, path: str, old: str, new: str) -> Result:
        data, before, after = await self._read(folder, path), old.encode(), new.encode()
        # A model writes plain line ends, whatever the file has.
        if (
            b"\r\n" in data
            and b"\r" not in before + after
            and (b"\n" not in before or before not in data)
        ):
            before, after = (text.replace(b"\n", b"\r\n") for text in (before, after))
        if (first := data.find(before)) < 0:
            raise FileProblem("`old` is not in it")
        if data.find(before, first + 1) >= 0:
            raise FileProblem("`old` is in it more than once, so give more of the text around it")
        await folder.write(path, data.replace(before, after))
        return Result([Text("Edited.")])

    async def share_file(self, folder: Folder, path: str) -> Result:
        chunks = transfer.read(folder, [await folder.locate(path)])
        artifact = await streams.put_file(self.visitor.store, chunks, plain_name(path))
        if artifact.unavailable_reason:
            raise FileProblem(f"it could not be stored ({artifact.unavailable_reason})")
        return Result([Text(f"The user now has {artifact.name}."), artifact])
