"""Slow work that a Python tool has started elsewhere, and that its turn polls for."""

import inspect
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..contracts import limits
from ..contracts.config import DAY
from ..contracts.history import Call, File
from ..contracts.progress import StartedJob
from ..credentials.vault import Credential
from ..isolation.functions import call_function, content_of
from ..isolation.threads import BLOCKING_CALLS
from .context import ToolContext
from .file_streams import FileStream
from .tool import ExternalTool, Result


@dataclass(frozen=True, slots=True)
class Job:
    """What a tool returns in place of a result that will take long.

    Any worker may call `poll` and `cancel`, so they must be functions at the top of a module. They are
    given the handle, which must fit in JSON, and the call's ToolContext if they take a second argument.
    """

    handle: Any
    # Returns None while the job runs, and then its result. ToolError says that it has failed.
    poll: Callable[..., Any]
    cancel: Callable[..., Any] | None = None
    # The time between polls. As the job gets older it grows, to a minute.
    poll_seconds: float = 5
    # Then the job is cancelled.
    timeout_seconds: float = DAY


def _path_of(function: Any) -> str:
    try:
        if (
            pkgutil.resolve_name(path := f"{function.__module__}:{function.__qualname__}")
            == function
        ):
            return path
    except (AttributeError, ImportError, ValueError):
        pass
    raise TypeError(
        f"a Job's `poll` and `cancel` must be at the top of a module, unlike {function!r}"
    )


def _stored(job: Job, tool: str) -> StartedJob:
    if len(handle := json.dumps(job.handle)) > limits.JOB_HANDLE_BYTES:
        raise ValueError(f"a Job's handle may have {limits.JOB_HANDLE_BYTES} bytes at most")
    if not all(0 < seconds <= 365 * DAY for seconds in (job.poll_seconds, job.timeout_seconds)):
        raise ValueError(
            "a Job's `poll_seconds` and `timeout_seconds` must be above 0, and a year at most"
        )
    functions = (_path_of(job.poll), _path_of(job.cancel) if job.cancel else "")
    return StartedJob(tool, handle, *functions, job.poll_seconds, job.timeout_seconds)


async def _call(function: Callable[..., Any], handle: object, context: ToolContext) -> Any:
    takes_context = len(inspect.signature(function).parameters) > 1
    return await call_function(
        partial(function, handle, *[context] * takes_context), BLOCKING_CALLS
    )


async def result_of(value: object, tool: str, context: ToolContext) -> Result:
    """From whatever an operator's function has returned."""
    if isinstance(value, Job):
        try:
            return Result([], job=_stored(value, tool))
        except (TypeError, ValueError):
            # Nobody could follow it, so it must not go on.
            if value.cancel:
                await _call(value.cancel, value.handle, context)
            raise
    items = list(value) if isinstance(value, list | tuple) else [value]
    if streams := [item for item in items if isinstance(item, FileStream)]:
        others = [item for item in items if not isinstance(item, FileStream)]
        parts = [part for item in others for part in await content_of(item, BLOCKING_CALLS)]
        return Result(parts, streams=streams)
    return Result(await content_of(value, BLOCKING_CALLS))


def polling(tool: ExternalTool, job: StartedJob) -> ExternalTool:
    """The tool that asks after its job. While that runs, the result is the job again."""

    async def run(_: Call, context: ToolContext, credential: Credential | None) -> Result:
        context = replace(context, credential=credential.value if credential else None)
        value = await _call(pkgutil.resolve_name(job.poll), json.loads(job.handle_json), context)
        if isinstance(value, File) and len(value.data) > limits.FILE_BYTES:
            value = FileStream([value.data], value.name)
        return Result([], job=job) if value is None else await result_of(value, job.tool, context)

    return replace(tool, run=run)


async def cancel(job: StartedJob, context: ToolContext) -> None:
    await _call(pkgutil.resolve_name(job.cancel), json.loads(job.handle_json), context)
