"""Requests to erase a user, and the sessions that each has yet to see the last of."""

from datetime import datetime, timedelta
from typing import NamedTuple

from ...contracts import pb
from ...contracts.errors import NotFound
from .. import statements
from ..pool import Reader
from ..schema import erased_sessions, session_users
from ..statements import Write

# Whoever takes an erasure up has it for this long. Two at once would only repeat each other.
LEASE = timedelta(seconds=15)
_COLUMNS = "account_id, user_name, create_time, is_hidden"
# A later request starts over, and must not be ended by the work on an earlier one.
_THIS_REQUEST = "(account_id, user_name, create_time) = ($1, $2, $3)"


class Erasure(NamedTuple):
    account_id: str
    user: str
    create_time: datetime
    is_hidden: bool


async def begin(reader: Reader, account_id: str, user: str) -> Erasure:
    [row] = await reader.fetch(
        f"""INSERT INTO erasures ({_COLUMNS}, due_time)
            VALUES ($1, $2, now(), false, now() + $3)
            ON CONFLICT (account_id, user_name) DO UPDATE
            SET create_time = now(), is_hidden = false, due_time = now() + $3, end_time = NULL
            RETURNING {_COLUMNS}""",
        *(account_id, user, LEASE),
    )
    return Erasure(*row)


async def take_due(reader: Reader) -> Erasure | None:
    row = await reader.fetchrow(
        f"""UPDATE erasures SET due_time = now() + $1 WHERE (account_id, user_name) = (
                SELECT account_id, user_name FROM erasures WHERE due_time <= now()
                ORDER BY due_time LIMIT 1 FOR UPDATE SKIP LOCKED)
            RETURNING {_COLUMNS}""",
        LEASE,
    )
    return Erasure(*row) if row else None


async def put_back(reader: Reader, erasure: Erasure, delay: timedelta) -> None:
    query = f"UPDATE erasures SET due_time = now() + $4 WHERE {_THIS_REQUEST} AND end_time IS NULL"
    await reader.execute(query, *erasure[:3], delay)


async def mark_hidden(reader: Reader, erasure: Erasure) -> None:
    await reader.execute(
        f"UPDATE erasures SET is_hidden = true WHERE {_THIS_REQUEST}", *erasure[:3]
    )


async def end_if_done(reader: Reader, erasure: Erasure) -> bool:
    """It also waits for the objects of sessions that were deleted before it was asked for."""
    query = f"""UPDATE erasures SET due_time = NULL, end_time = now() WHERE {_THIS_REQUEST} AND is_hidden
        AND NOT EXISTS (SELECT FROM erased_sessions WHERE (account_id, user_name) = ($1, $2))
        AND NOT EXISTS (SELECT FROM artifacts WHERE sweep_time <= $3 AND account_id = $1)
        RETURNING true"""
    return bool(await reader.fetchval(query, *erasure[:3]))


async def get_erasure(reader: Reader, account_id: str, user: str) -> pb.Erasure:
    query = "SELECT create_time, end_time FROM erasures WHERE (account_id, user_name) = ($1, $2)"
    if row := await reader.fetchrow(query, account_id, user):
        return pb.Erasure(user=user, done=row["end_time"] is not None, **row)
    raise NotFound("erasure of user", user)


async def sessions_of(reader: Reader, erasure: Erasure, count: int) -> list[str]:
    """Those that the user owns or has spoken in, and that the erasure has not taken on yet."""
    query = "SELECT session_id FROM session_users WHERE (account_id, user_name) = ($1, $2) LIMIT $3"
    return [row[0] for row in await reader.fetch(query, erasure.account_id, erasure.user, count)]


def take_on(erasure: Erasure, session_id: str) -> tuple[Write, Write]:
    key = {"user_name": erasure.user, "session_id": session_id}
    return (
        statements.delete(session_users, **key),
        statements.insert_if_missing(erased_sessions, account_id=erasure.account_id, **key),
    )


async def with_rows_left(reader: Reader, erasure: Erasure, count: int) -> list[str]:
    rows = await reader.fetch(
        """SELECT session_id FROM erased_sessions e JOIN sessions s ON s.id = session_id
           WHERE (e.account_id, user_name) = ($1, $2) LIMIT $3""",
        *(erasure.account_id, erasure.user, count),
    )
    return [row[0] for row in rows]


async def forget_gone(reader: Reader, erasure: Erasure, count: int) -> int:
    """The sessions that have neither rows nor objects any more."""
    rows = await reader.fetch(
        """DELETE FROM erased_sessions WHERE (account_id, user_name) = ($1, $2) AND session_id = ANY(ARRAY(
               SELECT session_id FROM erased_sessions e WHERE (account_id, user_name) = ($1, $2)
               AND NOT EXISTS (SELECT FROM sessions WHERE id = e.session_id)
               AND NOT EXISTS (SELECT FROM artifacts
                   WHERE root_session_id = e.session_id AND sweep_time IS NOT NULL)
               LIMIT $3))
           RETURNING true""",
        *(erasure.account_id, erasure.user, count),
    )
    return len(rows)
