"""The declared schema is the one that the migrations build."""

from sqlalchemy import create_mock_engine

from support.deployment import execute, with_database
from turngate.db.connector import Connector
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
