"""Opening the database, and transactions on it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import asyncpg

from ..contracts.errors import Outage, SetupError
from ..contracts.settings import Settings
from ..isolation.background import Background
from .connector import Connector
from .notifications import Notifications
from .pool import Connection, Pool

REVISION = "0011"
# A frozen process loses its locks before others give up waiting for them. The timeouts are set
# in each transaction because a pooler would drop or share a connection's.
LOCK_TIMEOUT = "10s"
_BEGIN = f"""BEGIN; SET LOCAL lock_timeout = '{LOCK_TIMEOUT}';
    SET LOCAL idle_in_transaction_session_timeout = '5s'"""
# Postgres 17 can also end a transaction whose client froze between two protocol messages.
_BEGIN_17 = f"{_BEGIN}; SET LOCAL transaction_timeout = '30s'"


async def _keep_state(_: object) -> None:
    """Nothing outlives a transaction here, so a released connection needs no reset query."""


class Database:
    def __init__(self, pool: Pool, direct: Connector) -> None:
        self.pool, self.direct = pool, direct
        # Its tasks may use the pool, so they are ended just before the pool is closed.
        self.background = Background()
        self.notifications = Notifications(pool, direct, self.background)

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[Connection]:
        async with self.pool.acquire(timeout=30) as connection:
            try:
                is_17 = (
                    not connection.is_lost and connection.driver.get_server_version().major >= 17
                )
                await connection.execute(_BEGIN_17 if is_17 else _BEGIN)
                yield connection
                await connection.execute("COMMIT")
            except BaseException:
                await _roll_back(connection)
                raise

    async def ping(self) -> None:
        await self.pool.fetchval("SELECT 1", timeout=3)


async def _roll_back(connection: Connection) -> None:
    with anyio.CancelScope(shield=True):
        try:
            await connection.execute("ROLLBACK", timeout=1)
        except Outage:
            if not connection.is_lost:
                connection.driver.terminate()


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncIterator[Database]:
    pooled = direct = Connector(settings.require("database_url"), "TURNGATE_DATABASE_URL")
    if settings.database_direct_url:
        direct = Connector(settings.direct_database, "TURNGATE_DATABASE_DIRECT_URL")
    cache_size = pooled.statement_cache_size
    if cache_size is None or "database_statement_cache" in settings.model_fields_set:
        cache_size = settings.database_statement_cache

    async def connect(*_dsn: object, **options: Any) -> "asyncpg.Connection[asyncpg.Record]":
        return await pooled.connect(**options)

    with pooled.explaining_failures():
        pool = await asyncpg.create_pool(
            connect=connect,
            min_size=1,
            max_size=settings.database_pool_size,
            statement_cache_size=cache_size,
            max_cached_statement_lifetime=0,
            command_timeout=30,
            reset=_keep_state,
        )
    database = Database(Pool(pool), direct)
    try:
        await _require_schema(database.pool)
        yield database
    finally:
        await database.background.close(grace_seconds=1)
        pool.terminate()


async def _require_schema(pool: Pool) -> None:
    try:
        revision = await pool.fetchval("SELECT max(version_num) FROM alembic_version")
    except asyncpg.UndefinedTableError:
        revision = None
    # Revisions are numbered, and a newer schema still serves the release before it.
    if revision is None or revision < REVISION:
        found = f"at revision {revision}" if revision else "missing"
        raise SetupError(f"the schema is {found}, and {REVISION} is needed: run `turngate migrate`")
