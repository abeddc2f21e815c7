"""Removing what has had its time, always in bounded batches."""

from collections.abc import Sequence
from datetime import timedelta

from . import artifacts
from .database import Database
from .endings import cancel
from .settlement import find_call, settle
from .transaction import transaction

BATCH = 2_000
_CONTENT = ("events", "history", "inputs", "actions", "refused_writes", "requests")
_TREE = "SELECT $1::text UNION SELECT id FROM sessions WHERE root_id = $1 AND parent_id IS NOT NULL"


async def _delete_all(database: Database, table: str, which: str, *values: object) -> None:
    query = f"""WITH gone AS (DELETE FROM {table} WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {table} WHERE {which} LIMIT {BATCH})) RETURNING 1) SELECT count(*) FROM gone"""
    while await database.pool.fetchval(query, *values):
        pass


async def hide_session(
    database: Database, account_id: str | None, session_id: str, idle_for: timedelta | None = None
) -> bool:
    """Cancel a session's turns and hide it with its delegates, so that `purge` can follow.

    Returns False for a delegate's session, or one that has not been idle for as long as asked.
    """
    async with transaction(database) as tx:
        session = await tx.session(session_id, account_id)
        is_idle = not idle_for or (session.idle_since and session.idle_since < tx.now - idle_for)
        if session.root_id != session.id or not is_idle:
            return False
        session.delete_time = tx.now
        for turn_id in filter(None, [*reversed(session.queue), session.active_turn_id]):
            turn = await tx.turn(turn_id)
            await cancel(tx, turn, "its session was deleted")
        # A title may still be on its way.
        for call_id, turn_id in await tx.connection.fetch(
            """SELECT id, turn_id FROM model_calls
               WHERE account_id = $1 AND settle_time IS NULL AND root_session_id = $2""",
            *(session.account_id, session.id),
        ):
            call = await find_call(tx.connection, call_id)
            await settle(tx, await tx.turn(turn_id), call, "cut", call.estimate(0))
        await tx.connection.execute(
            f"UPDATE sessions SET delete_time = now() WHERE id IN ({_TREE})", session.id
        )
    return True


async def purge(database: Database, root_session_id: str) -> None:
    """Remove a hidden session. What a crash leaves here, the sweep finishes."""
    while await artifacts.delete_of_session(database, root_session_id):
        pass
    tree = [row[0] for row in await database.pool.fetch(_TREE, root_session_id)]
    for table in _CONTENT:
        await _delete_all(database, table, "session_id = ANY($1)", tree)
    # A turn whose workflow has yet to hear of its end stays for the reconciler, without content.
    await database.pool.execute(
        """WITH ceilings AS (
               DELETE FROM limits WHERE account_id = (SELECT account_id FROM sessions WHERE id = $2)
               AND (scope, subject) IN (SELECT 'session', $2
                   UNION ALL SELECT 'turn', id FROM turns WHERE session_id = $2)
           ), emptied AS (
               UPDATE turns SET agent = '', plan = '{}', output = '', progress = '{}', end_message = ''
               WHERE session_id = ANY($1) AND check_time IS NOT NULL)
           UPDATE sessions SET agent = '', title = '', labels = '{}' WHERE id = ANY($1)""",
        *(tree, root_session_id),
    )
    await _delete_all(database, "turns", "session_id = ANY($1) AND check_time IS NULL", tree)
    await database.pool.execute(
        """DELETE FROM sessions WHERE id = ANY($1)
           AND NOT EXISTS (SELECT FROM turns WHERE session_id = ANY($1))""",
        tree,
    )


async def hidden_sessions(database: Database) -> list[str]:
    query = "SELECT id FROM sessions WHERE delete_time IS NOT NULL AND parent_id IS NULL LIMIT 1000"
    return [row[0] for row in await database.pool.fetch(query)]


async def expire_sessions(database: Database, idle_for: timedelta) -> int:
    rows = await database.pool.fetch(
        """SELECT id FROM sessions WHERE parent_id IS NULL AND idle_since < now() - $1::interval
           AND delete_time IS NULL LIMIT 100""",
        idle_for,
    )
    for (session_id,) in rows:
        if await hide_session(database, None, session_id, idle_for):
            await purge(database, session_id)
    return len(rows)


async def prune_deltas(database: Database, age: timedelta) -> int:
    """The watermark rises first, so that no reader finds a gap that it does not explain."""
    turns = await database.pool.fetch(
        """SELECT id, session_id, first_sequence, end_sequence FROM turns
           WHERE end_time < now() - $1::interval AND NOT deltas_pruned ORDER BY end_time LIMIT 100""",
        age,
    )
    for turn_id, session_id, first, end in turns:
        await database.pool.execute(
            """UPDATE sessions SET deltas_pruned_through = greatest(deltas_pruned_through, $2)
               WHERE id = $1""",
            *(session_id, end),
        )
        which = "session_id = $1 AND sequence BETWEEN $2 AND $3 AND turn_id = $4 AND is_delta"
        await _delete_all(database, "events", which, session_id, first, end, turn_id)
        await database.pool.execute("UPDATE turns SET deltas_pruned = true WHERE id = $1", turn_id)
    return len(turns)


async def prune_notices(database: Database, age: timedelta, sinks: Sequence[str]) -> None:
    """Only what each of the configured sinks has taken."""
    taken = await database.pool.fetchval(
        """SELECT min(coalesce(position, 0)) FROM unnest($1::text[]) AS wanted (name)
           LEFT JOIN sinks s ON (s.name, s.topic) = (wanted.name, 'turns')""",
        sinks,
    )
    first_kept = await database.pool.fetchval(
        """SELECT position FROM notices WHERE position IS NOT NULL AND time >= now() - $1::interval
           ORDER BY position LIMIT 1""",
        age,
    )
    last = min(2**62 if taken is None else taken, (first_kept or 2**62) - 1)
    which = "position <= $1 AND time < now() - $2::interval"
    await _delete_all(database, "notices", which, last, age)


async def forget_workers(database: Database) -> None:
    await database.pool.execute("DELETE FROM workers WHERE seen_time < now() - interval '1 day'")
