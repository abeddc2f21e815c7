"""Bringing the schema up to date."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, NullPool, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine

from ..contracts.errors import SetupError
from ..contracts.text import one_line
from .connector import Connector, quoted_name


def _upgrade(connection: Connection, schema: str | None) -> None:
    # Deployments may start several migrations at once.
    connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('turngate migrate'))"))
    # IF NOT EXISTS would need the right to create schemas even when this one is there.
    if schema and connection.scalar(text("SELECT current_schema()")) is None:
        connection.exec_driver_sql(f"CREATE SCHEMA {quoted_name(schema)}")
    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", folder.replace("%", "%%"))
    command.upgrade(config, "head")


async def migrate(url: str) -> None:
    connector = Connector(url, "TURNGATE_DATABASE_URL (or _DIRECT_URL, if set)")
    with connector.explaining_failures():
        connection = await connector.connect()

    async def connect() -> object:
        return connection

    engine = create_async_engine("postgresql+asyncpg://", async_creator=connect, poolclass=NullPool)
    try:
        async with engine.begin() as transaction:
            await transaction.run_sync(_upgrade, connector.schema)
    except DBAPIError as error:
        raise SetupError(f"Postgres refused the migration: {one_line(str(error.orig))}") from None
