"""What the reconciler asks and repairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from ..contracts.errors import NotFound
from .database import Database, Reader
from .endings import cancel, release, supersede
from .rows import WAKE_COLUMNS, Wake
from .settlement import find_call, settle
from .transaction import transaction

BATCH = 200


@dataclass(frozen=True, slots=True)
class Due:
    turn: Wake
    # Otherwise, the question is only whether its workflow is still there.
    needs_wake: bool


async def take_due_turns(database: Database) -> list[Due]:
    """Each is due again later: the longer it has stood still, the less often."""
    rows = await database.pool.fetch(
        f"""UPDATE turns t SET check_time = now() + least(greatest(
                (now() - progress_time) / 2, interval '3 seconds'),
                CASE WHEN wake > wake_seen THEN interval '10 seconds' ELSE interval '5 minutes' END)
                + CASE WHEN attempt_open THEN interval '30 seconds' ELSE interval '0' END
            WHERE id = ANY(ARRAY(SELECT id FROM turns WHERE check_time <= now()
                ORDER BY check_time LIMIT {BATCH} FOR NO KEY UPDATE SKIP LOCKED))
            RETURNING {WAKE_COLUMNS}, wake > wake_seen AND NOT attempt_open"""
    )
    return [Due(Wake(*tuple(row)[:-1]), row[-1]) for row in rows]


async def note_delivered(database: Database, wakes: Sequence[Wake]) -> None:
    """Temporal has these, so their turns wait for a worker. Repeats would only add to its load."""
    await database.pool.execute(
        """UPDATE turns SET check_time = now()
               + least(greatest(now() - progress_time, interval '20 seconds'), interval '5 minutes')
           WHERE id = ANY(ARRAY(SELECT id FROM unnest($1::text[], $2::bigint[]) AS sent (id, wake)
               JOIN turns t USING (id, wake) WHERE wake > wake_seen
               FOR NO KEY UPDATE OF t SKIP LOCKED))""",
        *([wake.id for wake in wakes], [wake.wake for wake in wakes]),
    )


async def check_now(database: Database, turn_id: str) -> None:
    await database.pool.execute(
        "UPDATE turns SET check_time = now() WHERE id = $1 AND check_time IS NOT NULL", turn_id
    )


async def close_orphan(database: Database, turn_id: str) -> None:
    """The turn's workflow has closed, so nothing else will end the turn or free its session."""
    try:
        async with transaction(database) as tx:
            turn = await tx.turn(turn_id)
            await cancel(tx, turn, "its workflow was terminated")
            await release(tx, turn)
    except NotFound:
        pass


async def settle_lapsed_holds(database: Database, lease: timedelta) -> None:
    """Settle calls that are past their deadline, or whose worker has been gone for a whole lease."""
    rows = await database.pool.fetch(
        f"""SELECT c.id, c.turn_id FROM model_calls c LEFT JOIN workers w ON w.id = c.worker_id
            WHERE settle_time IS NULL AND (expire_time < now() OR now() - $1::interval
                > greatest(w.seen_time, admit_time, pg_postmaster_start_time()))
            LIMIT {BATCH}""",
        lease,
    )
    for call_id, turn_id in rows:
        async with transaction(database) as tx:
            turn = await tx.turn(turn_id)
            if tx.session_of(turn).open_call_id == call_id:
                await supersede(tx, turn, "attempt_lost", "lost", keep_text=False)
            else:
                call = await find_call(tx.connection, call_id)
                await settle(tx, turn, call, "lost", call.estimate(0))


async def vital_signs(reader: Reader) -> tuple[int, float]:
    """The open holds, and the longest that a turn which should be moving has not."""
    [row] = await reader.fetch(
        """SELECT (SELECT count(*) FROM model_calls WHERE settle_time IS NULL),
               (SELECT extract(epoch FROM now() - min(coalesce(wait_until, progress_time)))
                FROM turns WHERE check_time IS NOT NULL AND end_time IS NULL)"""
    )
    return row[0], max(float(row[1] or 0), 0)
