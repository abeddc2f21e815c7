"""The embedded stack, set up to spend less of the CPU that the tests share with it."""

import asyncio
import os
import secrets
import signal
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import asyncpg
import pytest

from turngate.contracts.settings import Settings
from turngate.devstack.stack import Stack
from turngate.server.migration import prepare

from .deployment import clean_environ, execute, with_database

# Go's spare threads spin while they look for work.
ONE_THREAD = {"GOMAXPROCS": "1"}
# Postgres's own types have lower ids, which are the same in every database.
FIRST_USER_OID = 16384


class ThriftyStack(Stack):
    """Nothing is synced to disk: tests crash processes, and only a machine's crash would lose it."""

    def _postgres(self, password):
        process = super()._postgres(password)
        process.command = [*process.command, "--fsync=off"]
        return process

    def _temporal(self):
        process = super()._temporal()
        process.env |= ONE_THREAD
        process.command = [
            str(word).replace("synchronous=FULL", "synchronous=OFF") for word in process.command
        ]
        return process

    def _s3(self, secret):
        process = super()._s3(secret)
        process.env |= ONE_THREAD
        return process


def remember_types(patch, server_url):
    """asyncpg asks about array types on each new connection, and tests open thousands.

    Connections through a pooler or a proxy, and those of other processes, still ask.
    """
    ask, known, server = asyncpg.Connection._introspect_types, {}, urlsplit(server_url)

    async def ask_once(connection, oids, timeout):
        if connection._addr != (server.hostname, server.port) or max(oids) >= FIRST_USER_OID:
            return await ask(connection, oids, timeout)
        if (key := frozenset(oids)) not in known:
            known[key] = await ask(connection, oids, timeout)
        return known[key]

    patch.setattr(asyncpg.Connection, "_introspect_types", ask_once)


@asynccontextmanager
async def prepared_stack(folder, environ):
    """Real Postgres, Temporal and S3, with a migrated database for each test to copy."""
    with ThriftyStack(folder, environ) as stack, pytest.MonkeyPatch.context() as patch:
        env = await asyncio.to_thread(stack.start)
        for name in set(os.environ) - set(clean_environ()):
            patch.delenv(name)
        if stack.postgres:
            patch.setenv("PGSSLMODE", "disable")
        stack.template = f"template_{secrets.token_hex(6)}"
        server_url = env["TURNGATE_DATABASE_URL"]
        remember_types(patch, server_url)
        await execute(server_url, f"CREATE DATABASE {stack.template}")
        template_url = with_database(server_url, stack.template)
        settings = Settings.from_env(env, database_url=template_url, temporal_task_queue="tests")
        await prepare(settings, create_bucket=True)
        yield stack
        await execute(server_url, f"DROP DATABASE {stack.template}")
        if stack.s3:
            # It can take ten seconds to stop, and nothing in it is wanted.
            stack.s3.stop(signal.SIGKILL)
