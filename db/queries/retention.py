"""Removing what has had its time, always in bounded batches."""

from collections.abc import Sequence
from datetime import timedelta

from ..database import Database
from . import artifacts

BATCH = 2_000
_CONTENT = (
    "single_events",
    "delta_runs",
    "history",
    "inputs",
    "actions",
    "refused_writes",
    "requests",
    "responses",
    "session_tokens",
    "sandbox_files",
)
_TREE = "SELECT $1::text UNION SELECT id FROM sessions WHERE root_id = $1 AND parent_id IS NOT NULL"


async def _delete_all(database: Database, table: str, which: str, *values: object) -> None:
    query = f"""WITH gone AS (DELETE FROM {table} WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {table} WHERE {which} LIMIT {BATCH})) RETURNING 1) SELECT count(*) FROM gone"""
    while await database.pool.fetchval(query, *values):
        pass


async def purge(database: Database, root_session_id: str) -> None:
    """Remove a hidden session. What a crash leaves here, the sweep finishes."""
    while await artifacts.release_session(database, root_session_id):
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


async def delete_belongings(database: Database, account_id: str, user: str) -> None:
    for table in ("credentials", "user_notes"):
        await _delete_all(database, table, "(account_id, user_name) = ($1, $2)", account_id, user)


async def delete_schedules(database: Database, account_id: str, user: str) -> None:
    await _delete_all(database, "schedules", "(account_id, user_name) = ($1, $2)", account_id, user)


async def delete_expired(database: Database) -> None:
    for table in ("session_tokens", "refused_tries"):
        await _delete_all(database, table, "expire_time < now()")


async def prune_file_versions(database: Database, age: timedelta) -> None:
    """Of working folders' files, those that were replaced or removed long ago."""
    await _delete_all(database, "sandbox_files", "end_time < now() - $1::interval", age)


async def hidden_sessions(database: Database) -> list[str]:
    query = "SELECT id FROM sessions WHERE delete_time IS NOT NULL AND parent_id IS NULL LIMIT 1000"
    return [row[0] for row in await database.pool.fetch(query)]


async def idle_sessions(database: Database, idle_for: timedelta) -> list[str]:
    rows = await database.pool.fetch(
        """SELECT id FROM sessions WHERE parent_id IS NULL AND idle_since < now() - $1::interval
           AND delete_time IS NULL LIMIT 100""",
        idle_for,
    )
    return [row["id"] for row in rows]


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
        of_turn = "session_id = $1 AND sequence BETWEEN $2 AND $3 AND turn_id = $4"
        for table, which in (("delta_runs", of_turn), ("single_events", f"{of_turn} AND is_delta")):
            await _delete_all(database, table, which, session_id, first, end, turn_id)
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
