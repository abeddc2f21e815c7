"""Bringing the schema up to date."""

from pathlib import Path

import asyncpg
from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, NullPool, text
from sqlalchemy.ext.asyncio import create_async_engine

from .database import connecting


def _upgrade(connection: Connection) -> None:
    # Deployments may start several migrations at once.
    connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('turngate migrate'))"))
    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", folder.replace("%", "%%"))
    command.upgrade(config, "head")


async def migrate(url: str) -> None:
    with connecting():
        connection = await asyncpg.connect(url, timeout=10)

    async def connect() -> object:
        return connection

    engine = create_async_engine("postgresql+asyncpg://", async_creator=connect, poolclass=NullPool)
    async with engine.begin() as transaction:
        await transaction.run_sync(_upgrade)
