"""A worker's MCP connections. Each belongs to one session and one credential, and is kept a while."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..contracts.config import McpConfig, ToolRules
from ..contracts.history import Call
from ..contracts.models import ToolSpec
from ..contracts.text import one_line, well_formed
from ..credentials.vault import Credential
from ..isolation.shares import Shares
from .context import ToolContext, ToolError
from .tool import ExternalTool, Result, Unreachable

if TYPE_CHECKING:
    import mcp_types

    from .mcp_connection import Connection

# A session id, a server's name, and the user whose credential it takes.
_Key = tuple[str, str, str]


@dataclass(frozen=True, slots=True)
class Server:
    """A configured server, as one session uses it."""

    session_id: str
    name: str
    config: McpConfig
    folder: Path
    user: str = ""

    @property
    def key(self) -> _Key:
        return (self.session_id, self.name, self.user if self.config.credential == "user" else "")


def load_sdk() -> "type[Connection]":
    """It takes a second to import, which a worker without MCP servers is spared."""
    from .mcp_connection import Connection

    return Connection


class McpPool:
    def __init__(self) -> None:
        self._connections: dict[_Key, Connection] = {}
        # By a server's name and limit, which a reload can change.
        self._shares: dict[tuple[str, int], Shares] = {}
        self._users: Counter[_Key] = Counter()
        # In the order in which they fell idle.
        self._idle: dict[_Key, asyncio.TimerHandle] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._connecting: dict[_Key, asyncio.Lock] = {}

    @asynccontextmanager
    async def using(self, server: Server) -> AsyncIterator[None]:
        """Waits until the account has room for a connection to the server, and keeps that room."""
        most = server.config.max_connections
        if (server.name, most) not in self._shares:
            self._shares[server.name, most] = Shares(most, greed=9)
        with await self._shares[server.name, most].take(), self._kept_open(server):
            yield

    @contextmanager
    def _kept_open(self, server: Server) -> Iterator[None]:
        key = server.key
        if timer := self._idle.pop(key, None):
            timer.cancel()
        self._users[key] += 1
        self._connecting.setdefault(key, asyncio.Lock())
        try:
            yield
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._connecting[key]
                later = asyncio.get_running_loop().call_later
                self._idle[key] = later(server.config.idle_seconds, self._close, key)

    def connection_id(self, server: Server) -> str | None:
        connection = self._connections.get(server.key)
        return connection.id if connection and connection.is_open else None

    def instructions(self, server: Server) -> str:
        connection = self._connections.get(server.key)
        return connection.instructions if connection else ""

    async def tools(
        self, server: Server, credential: Credential | None = None
    ) -> list[ExternalTool]:
        """Listing also finds out that a kept connection has died.

        Raises Unreachable or CredentialRefused.
        """
        listed = None
        if kept := self._kept(server, credential):
            with suppress(Unreachable):
                listed = await kept.list_tools()
        if listed is None:
            listed = await self._connect(server, credential).list_tools()
        return [self._tool(server, tool) for tool in listed]

    def _kept(self, server: Server, credential: Credential | None) -> "Connection | None":
        kept = self._connections.get(server.key)
        return kept if kept and kept.is_open and kept.goes_on_with(credential) else None

    def _connect(self, server: Server, credential: Credential | None) -> "Connection":
        self._close(server.key)
        others = [k for k, c in self._connections.items() if k[1] == server.name and c.is_open]
        idle = next((key for key in self._idle if key in others), None)
        if idle and len(others) >= server.config.max_connections:
            self._close(idle)
        connection = load_sdk()(
            server.name, server.config, server.session_id, str(server.folder), credential
        )
        self._connections[server.key] = connection
        self._tasks.add(connection.task)
        connection.task.add_done_callback(self._tasks.discard)
        return connection

    def _tool(self, server: Server, tool: "mcp_types.Tool") -> ExternalTool:
        # A server's own hints, such as that a tool is idempotent, are not trusted.
        rules = server.config.model_dump(include=set(ToolRules.model_fields) - {"display_name"})
        rules["display_name"] = one_line(tool.title or tool.name, 200)
        if own := server.config.tools.get(tool.name):
            rules |= own.model_dump(exclude_unset=True)
        spec = ToolSpec(tool.name, well_formed(tool.description or ""), tool.input_schema)
        run = partial(self._call, server, tool.name)
        needs = server.name if server.config.credential else ""
        billed_as = f"{server.name}.{one_line(well_formed(tool.name), 200)}"
        return ExternalTool(
            spec, ToolRules(**rules), run, server.name, server.config.serial, needs, billed_as
        )

    async def _call(
        self,
        server: Server,
        tool: str,
        call: Call,
        context: ToolContext,
        credential: Credential | None,
    ) -> Result:
        async with self._connecting[server.key]:
            if not (connection := self._kept(server, credential)):
                try:
                    await (connection := self._connect(server, credential)).list_tools()
                except Unreachable as error:
                    raise ToolError(f"Server {server.name} is unavailable ({error}).") from None
        return await connection.call(tool, call.arguments, context)

    def _close(self, key: _Key) -> None:
        if timer := self._idle.pop(key, None):
            timer.cancel()
        if connection := self._connections.pop(key, None):
            connection.close()

    async def close(self) -> None:
        for key in [*self._connections, *self._idle]:
            self._close(key)
        await asyncio.gather(*self._tasks, return_exceptions=True)
