"""Connections that bypass the pool and any pooler, for what lasts as long as a session does."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import asyncpg

from ..contracts.errors import Outage
from .connector import Connector
from .pool import UNAVAILABLE

DirectConnection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"


async def hold_until_lost(
    direct: Connector,
    prepare: Callable[[DirectConnection], Awaitable[None]],
    *,
    ping_seconds: float,
    silence_seconds: float,
) -> None:
    """Returns once the connection has closed. One that cannot be made, or goes silent, is an Outage."""
    try:
        connection, lost = await direct.connect(statement_cache_size=0), asyncio.Event()
        try:
            connection.add_termination_listener(lambda _: lost.set())
            await prepare(connection)
            while not lost.is_set():
                try:
                    async with asyncio.timeout(ping_seconds):
                        await lost.wait()
                except TimeoutError:
                    await connection.execute("SELECT 1", timeout=silence_seconds)
        finally:
            connection.terminate()
    except (*UNAVAILABLE, asyncpg.InterfaceError) as error:
        raise Outage(repr(error)) from error
