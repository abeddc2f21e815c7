"""The connections to Postgres: each account gets only its share, and a lost one is an `Outage`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import asyncpg
from asyncpg import Record

from ..contracts.errors import Outage
from ..isolation.shares import Shares

# Coming from the driver, these say that the server is away, failing over or too busy.
UNAVAILABLE = (
    OSError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.TransactionRollbackError,
    asyncpg.LockNotAvailableError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.exceptions.TransactionTimeoutError,
)


class Reader(ABC):
    """The ways to run a query, on a connection or on the pool."""

    @abstractmethod
    async def _run(self, method: str, query: str, values: Any, timeout: float | None) -> Any: ...

    async def execute(self, query: str, *values: object, timeout: float | None = None) -> None:
        await self._run("execute", query, values, timeout)

    async def fetch(
        self, query: str, *values: object, timeout: float | None = None
    ) -> list[Record]:
        rows: list[Record] = await self._run("fetch", query, values, timeout)
        return rows

    async def fetchrow(self, query: str, *values: object) -> Record | None:
        row: Record | None = await self._run("fetchrow", query, values, None)
        return row

    async def fetchval(self, query: str, *values: object, timeout: float | None = None) -> Any:
        return await self._run("fetchval", query, values, timeout)


class Connection(Reader):
    def __init__(self, driver: "asyncpg.pool.PoolConnectionProxy[Record]") -> None:
        self.driver = driver
        self.is_returned = False

    @property
    def is_lost(self) -> bool:
        try:
            return self.driver.is_closed()
        except asyncpg.InterfaceError:
            # asyncpg's pool takes a connection back as soon as it closes.
            return not self.is_returned

    def raise_if_outage(self, error: Exception) -> None:
        """For an error from the driver. If the connection is open, an InterfaceError is our bug."""
        is_lost = isinstance(error, asyncpg.InterfaceError) and self.is_lost
        if is_lost or isinstance(error, UNAVAILABLE):
            raise Outage(repr(error)) from error

    async def _run(self, method: str, query: str, values: Any, timeout: float | None) -> Any:
        try:
            return await getattr(self.driver, method)(query, *values, timeout=timeout)
        except Exception as error:
            self.raise_if_outage(error)
            raise


class Pool(Reader):
    """An account's slow queries, or its waits for its own locks, leave connections for the others."""

    def __init__(self, connections: "asyncpg.Pool[Record]") -> None:
        self._connections = connections
        self._shares = Shares(connections.get_max_size(), greed=3)

    @asynccontextmanager
    async def acquire(self, timeout: float | None = None) -> AsyncIterator[Connection]:
        share = self._shares.try_take()
        try:
            if not share:
                async with asyncio.timeout(timeout):
                    share = await self._shares.take()
            connection = Connection(await self._connections.acquire(timeout=timeout))
        except BaseException as error:
            if share:
                share.release()
            is_closed = isinstance(error, asyncpg.InterfaceError) and self._connections.is_closing()
            if isinstance(error, UNAVAILABLE) or is_closed:
                raise Outage(repr(error)) from error
            raise
        with share:
            try:
                yield connection
            finally:
                connection.is_returned = True
                # If the connection cannot be reused, asyncpg closes it and opens another.
                with suppress(*UNAVAILABLE, asyncpg.InterfaceError):
                    await self._connections.release(connection.driver)

    async def _run(self, method: str, query: str, values: Any, timeout: float | None) -> Any:
        async with self.acquire() as connection:
            return await connection._run(method, query, values, timeout)
