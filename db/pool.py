"""The connections to Postgres, of which each account gets only its share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import asyncpg

from ..isolation.shares import Shares

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    Connection = asyncpg.pool.PoolConnectionProxy


class Pool:
    """So an account's slow queries, or its waits for its own locks, leave connections for others."""

    def __init__(self, connections: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._connections = connections
        self._shares = Shares(connections.get_max_size(), greed=3)

    @asynccontextmanager
    async def acquire(self, timeout: float | None = None) -> AsyncIterator[Connection]:
        if not (share := self._shares.try_take()):
            async with asyncio.timeout(timeout):
                share = await self._shares.take()
        with share:
            async with self._connections.acquire(timeout=timeout) as connection:
                yield connection

    async def execute(self, query: str, *values: object, timeout: float | None = None) -> str:
        with await self._shares.take():
            return await self._connections.execute(query, *values, timeout=timeout)

    async def fetch(
        self, query: str, *values: object, timeout: float | None = None
    ) -> list[asyncpg.Record]:
        with await self._shares.take():
            return await self._connections.fetch(query, *values, timeout=timeout)

    async def fetchrow(self, query: str, *values: object) -> asyncpg.Record | None:
        with await self._shares.take():
            return await self._connections.fetchrow(query, *values)

    async def fetchval(self, query: str, *values: object, timeout: float | None = None) -> Any:
        with await self._shares.take():
            return await self._connections.fetchval(query, *values, timeout=timeout)
