"""`turngate turns` and `turngate cancel`. They need only Postgres, and see every account."""

import asyncio

from ..contracts.settings import load_settings
from ..db import control
from ..db.database import open_database
from ..db.timeline import stillest_turns
from .tables import print_rows
from .terminal import status

_COLUMNS = ("turn", "account", "session", "still_seconds", "status")


def list_active(session_id: str | None, count: int) -> None:
    async def rows() -> list[tuple[object, ...]]:
        async with open_database(load_settings()) as database:
            found = await stillest_turns(database.pool, session_id, count)
        return [(t.id, account, t.session_id, seconds, status(t)) for t, account, seconds in found]

    print_rows(
        _COLUMNS, [dict(zip(_COLUMNS, row, strict=True)) for row in asyncio.run(rows())], "table"
    )


def cancel(turn_id: str) -> None:
    """A worker's reconciler passes the news on to Temporal."""

    async def cancelled() -> str:
        async with open_database(load_settings()) as database:
            return status(await control.cancel_turn(database, None, turn_id, "by an operator"))

    print(f"{turn_id}: {asyncio.run(cancelled())}")
