"""Bringing the schema up to date."""

import asyncio
import time
from pathlib import Path

import asyncpg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Connection, NullPool, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from ..contracts.errors import SetupError
from ..contracts.text import one_line
from .connector import Connector, quoted_name
from .database import REVISION
from .schema import metadata

# The service's queries queue behind a migration that waits for a table, and may deadlock with it.
# So the migration gives way, sooner than Postgres would pick a victim, and begins again.
_LOCK_TIMEOUT = "200ms"
_REST_SECONDS = 0.5
PATIENCE_SECONDS = 120
_GAVE_WAY = (asyncpg.LockNotAvailableError.sqlstate, asyncpg.DeadlockDetectedError.sqlstate)
# Autovacuum yields only to someone who has waited a second. This lock holds up no query meanwhile.
_STOP_AUTOVACUUM = f"""DO $$ DECLARE found regclass; BEGIN
    SET LOCAL lock_timeout = '10s';
    FOR found IN SELECT oid FROM pg_class WHERE relkind = 'r' AND pg_table_is_visible(oid)
        AND relname = ANY('{{{",".join([*metadata.tables, "events"])}}}')
    LOOP
        EXECUTE 'LOCK ' || found || ' IN SHARE UPDATE EXCLUSIVE MODE';
    END LOOP;
END $$"""


def _upgrade(connection: Connection, schema: str | None) -> None:
    # Deployments may start several migrations at once.
    connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('turngate migrate'))"))
    if MigrationContext.configure(connection).get_current_revision() not in (None, REVISION):
        connection.exec_driver_sql(_STOP_AUTOVACUUM)
    connection.execute(text(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'"))
    # IF NOT EXISTS would need the right to create schemas even when this one is there.
    if schema and connection.scalar(text("SELECT current_schema()")) is None:
        connection.exec_driver_sql(f"CREATE SCHEMA {quoted_name(schema)}")
    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", folder.replace("%", "%%"))
    command.upgrade(config, "head")


async def _upgrade_between_queries(connection: AsyncConnection, schema: str | None) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            async with connection.begin():
                return await connection.run_sync(_upgrade, schema)
        except (DBAPIError, asyncpg.PostgresError) as error:
            if getattr(getattr(error, "orig", error), "sqlstate", None) not in _GAVE_WAY:
                raise
            await asyncio.sleep(_REST_SECONDS)
    raise SetupError(
        f"a table that must be changed stayed in use for {PATIENCE_SECONDS} s, and nothing was "
        "migrated; wait for any backup or long query to end, and try again"
    )


async def migrate(url: str) -> None:
    connector = Connector(url, "TURNGATE_DATABASE_URL (or _DIRECT_URL, if set)")
    with connector.explaining_failures():
        connection = await connector.connect()

    async def connect() -> object:
        return connection

    engine = create_async_engine("postgresql+asyncpg://", async_creator=connect, poolclass=NullPool)
    try:
        async with engine.connect() as wrapped:
            await _upgrade_between_queries(wrapped, connector.schema)
    except (DBAPIError, asyncpg.PostgresError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise SetupError(f"Postgres refused the migration: {one_line(str(cause))}") from None
