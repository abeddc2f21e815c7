"""The declared schema is the one that the migrations build, and they give way to the service."""

import asyncio

import pytest
from sqlalchemy import create_mock_engine

from support.deployment import execute, with_database
from support.waiting import until
from turngate.contracts.errors import SetupError
from turngate.db import migrate
from turngate.db.connector import Connector
from turngate.db.database import REVISION
from turngate.db.schema import metadata

# Postgres's own account of each column, constraint and index.
CATALOG = """
    SELECT table_name || '.' || column_name, concat_ws(' ', udt_name, is_nullable, column_default,
        identity_generation) FROM information_schema.columns WHERE table_schema = 'public'
        AND table_name NOT IN (SELECT viewname FROM pg_views)
    UNION ALL SELECT conrelid::regclass || '.' || conname, pg_get_constraintdef(oid)
        FROM pg_constraint WHERE connamespace = 'public'::regnamespace
    UNION ALL SELECT tablename || '.' || indexname, indexdef FROM pg_indexes WHERE schemaname = 'public'"""


async def catalog(url):
    connection = await Connector(url, "the URL").connect()
    try:
        rows = await connection.fetch(CATALOG)
    finally:
        await connection.close()
    return {tuple(row) for row in rows if not row[0].startswith("alembic_version.")}


async def test_the_metadata_builds_what_the_migrations_do(stack):
    server, name, statements = stack.env["TURNGATE_DATABASE_URL"], f"{stack.template}_declared", []
    engine = create_mock_engine("postgresql+asyncpg://", lambda ddl, *_: statements.append(ddl))
    metadata.create_all(engine, checkfirst=False)
    await execute(server, f"CREATE DATABASE {name}")
    try:
        script = ";".join(str(ddl.compile(dialect=engine.dialect)) for ddl in statements)
        await execute(with_database(server, name), script)
        declared = await catalog(with_database(server, name))
    finally:
        await execute(server, f"DROP DATABASE {name}")
    assert len(declared) > 250
    assert declared == await catalog(with_database(server, stack.template))


async def test_a_migration_gives_way_to_a_transaction_that_it_would_deadlock_with(
    stack, monkeypatch
):
    server, name = stack.env["TURNGATE_DATABASE_URL"], f"{stack.template}_busy"
    await execute(server, f"CREATE DATABASE {name}")
    url, upgrade = with_database(server, name), migrate.command.upgrade
    service = await Connector(url, "the URL").connect()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(migrate.command, "upgrade", lambda config, _: upgrade(config, "0003"))
            await migrate.migrate(url)
        async with service.transaction():
            await service.execute("UPDATE sessions SET title = ''")
            with monkeypatch.context() as patch, pytest.raises(SetupError, match="stayed in use"):
                patch.setattr(migrate, "PATIENCE_SECONDS", 0.1)
                await migrate.migrate(url)
            migrating = asyncio.create_task(migrate.migrate(url))
            waits = "SELECT FROM pg_locks WHERE relation = 'sessions'::regclass AND NOT granted"
            await until(lambda: service.fetch(waits))
            await service.execute("DELETE FROM events")
        await migrating
        assert await service.fetchval("SELECT version_num FROM alembic_version") == REVISION
    finally:
        await service.close()
        await execute(server, f"DROP DATABASE {name} (FORCE)")
