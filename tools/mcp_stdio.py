"""The SDK's stdio transport, watched for two things that it keeps to itself."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TextIO

import anyio
import mcp
import mcp_types
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from .mcp_failures import UNREADABLE


@asynccontextmanager
async def watched_stdio(
    server: mcp.StdioServerParameters, on_exit: Callable[[], None], stderr: TextIO
) -> AsyncIterator[Any]:
    """Reports the end of the server's output, and fails a request whose response is malformed.

    Otherwise a call to a server that died while idle would look like one that it died in, and a
    call with a malformed response would wait for its timeout.
    """
    relayed, received = anyio.create_memory_object_stream[SessionMessage | Exception]()

    async def relay() -> None:
        with relayed, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in output:
                await relayed.send(_as_failure(item) if isinstance(item, ValidationError) else item)
            on_exit()

    async with (
        mcp.stdio_client(server, stderr) as (output, requests),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(relay)
        with received:
            yield received, requests
        tasks.cancel_scope.cancel()


def _as_failure(error: ValidationError) -> SessionMessage | Exception:
    # A response has an id and no method. The problem of the missing method quotes all of it.
    for problem in error.errors():
        match problem:
            case {"loc": (_, "method"), "input": {"jsonrpc": "2.0", "id": int() | str() as id_}}:
                failure = mcp_types.ErrorData(code=mcp_types.PARSE_ERROR, message=UNREADABLE)
                return SessionMessage(mcp_types.JSONRPCError(jsonrpc="2.0", id=id_, error=failure))
    return error
