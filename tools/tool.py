"""A tool as an attempt sees it, whatever stands behind it."""

import asyncio
import importlib
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

from ..contracts.config import ToolRules
from ..contracts.errors import SetupError
from ..contracts.history import Artifact, Call, Content, File, Text
from ..contracts.models import ToolSpec
from ..contracts.money import TOOL_CALLS
from ..contracts.progress import StartedJob
from ..contracts.text import one_line
from ..credentials.vault import Credential
from ..isolation.secrecy import Secrets
from ..turns.drafts import TurnDraft
from .context import ToolContext
from .file_streams import FileStream


@dataclass(frozen=True, slots=True)
class Result:
    # An artifact here has been stored already.
    content: Sequence[Content | Artifact]
    is_error: bool = False
    # With an error: the call may have had effects that it does not report.
    is_unknown: bool = False
    # What it is charged for, even with an error. By default that is one call, if it succeeds.
    uses: Mapping[str, int] | None = None
    # A decision that is committed together with the result, just before it.
    commit: Callable[[TurnDraft], None] | None = None
    # Files that have yet to be read.
    streams: Sequence[FileStream] = ()
    # If set, there is no result yet, and the turn polls this for one.
    job: StartedJob | None = None

    def without(self, secrets: Secrets) -> "Result":
        def cleaned(part: Content | Artifact) -> Content | Artifact:
            if isinstance(part, File):
                return File(secrets.hide(part.data), secrets.hide(part.name))
            return Text(secrets.hide(part.text)) if isinstance(part, Text) else part

        return replace(self, content=[cleaned(part) for part in self.content])


class Unreachable(Exception):
    """A tool server did not start or answer."""


class OutcomeUnknown(Exception):
    """The call was sent, and no result came back."""


@dataclass(frozen=True, slots=True)
class ExternalTool:
    """Acts outside the database, so a call is marked started before it runs."""

    spec: ToolSpec
    rules: ToolRules
    run: Callable[[Call, ToolContext, Credential | None], Awaitable[Result]]
    # The MCP server behind it, if any.
    server: str = ""
    is_serial: bool = False
    # The name of the credential that each call needs, if any.
    credential_name: str = ""
    # Its name in prices and usage records. Empty for a tool that cannot have a price.
    billed_as: str = ""
    # The most that one call can be charged for, by meter.
    most_uses: Mapping[str, int] = field(default_factory=lambda: {TOOL_CALLS: 1})
    # A call is then never interrupted, so that the job which it starts can be cancelled.
    starts_jobs: bool = False


@dataclass(frozen=True, slots=True)
class InternalTool:
    """Acts as a decision, in the commit that records the call, so it happens exactly once."""

    spec: ToolSpec
    rules: ToolRules
    # Either gives the call its result or makes it wait. ToolError gives it an error result.
    apply: Callable[[TurnDraft, Call, dict[str, Any]], None]


Tool = ExternalTool | InternalTool


def is_own_fault(error: BaseException) -> bool:
    """Whether a tool or hook raised this, and its task is not being cancelled from outside."""
    task = asyncio.current_task()
    return not (isinstance(error, asyncio.CancelledError) and task and task.cancelling())


def load_plugin(path: str, folder: Path, setting: str, make: Callable[[Any], Any]) -> Any:
    """Import `module:name` and pass it to `make`."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    module, _, name = path.partition(":")
    try:
        return make(reduce(getattr, name.split("."), importlib.import_module(module)))
    except Exception as error:
        problem = one_line(f"{type(error).__name__}: {error}")
        raise SetupError(f"{setting}: cannot load {path} ({problem})") from None
