"""Taking a credential out of all that an MCP server sends, before the SDK logs or traces any of it."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self, TextIO

import mcp_types
import structlog
from mcp.client import Transport
from mcp.shared.message import SessionMessage

from ..contracts import limits
from ..isolation.secrecy import Secrets

log = structlog.get_logger()
_LINE_BYTES = 256 * limits.KIB


class _Cleaned:
    """A transport's stream of messages."""

    def __init__(self, stream: Any, secrets: Secrets) -> None:
        self._stream, self._secrets = stream, secrets

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aenter__(self) -> Self:
        await self._stream.__aenter__()
        return self

    async def __aexit__(self, *error: object) -> Any:
        return await self._stream.__aexit__(*error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        item, hide = await anext(self._stream), self._secrets.hide
        match item.message if isinstance(item, SessionMessage) else None:
            case mcp_types.JSONRPCResponse() as response:
                response.result = hide(response.result)
            case mcp_types.JSONRPCError(error=error):
                error.message, error.data = hide(error.message), hide(error.data)
        return item


@asynccontextmanager
async def cleaned(transport: Transport, secrets: Secrets) -> AsyncIterator[Any]:
    async with transport as (received, requests):
        yield _Cleaned(received, secrets), requests


@asynccontextmanager
async def cleaned_stderr(server: str, secrets: Secrets) -> AsyncIterator[TextIO]:
    """For a stdio server, which would otherwise write straight into the worker's log."""
    (ours, theirs), lines = os.pipe(), asyncio.StreamReader(_LINE_BYTES)

    async def relay() -> None:
        is_cut = False
        while not lines.at_eof():
            try:
                line = await lines.readline()
            except ValueError:
                # Its rest may begin in the middle of a secret.
                is_cut = True
                continue
            if line.strip() and not is_cut:
                said = secrets.hide(line.decode(errors="replace")).rstrip()
                log.warning("an MCP server wrote to its log", server=server, line=said)
            is_cut = False

    with open(ours, "rb", buffering=0) as reading, open(theirs, "w") as writing:
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), reading
        )
        relaying = asyncio.create_task(relay())
        try:
            yield writing
        finally:
            writing.close()
            try:
                await asyncio.wait([relaying], timeout=1)
            finally:
                relaying.cancel()
                pipe.close()
