"""The reconciler's bookkeeping. It writes only `turns.check_time`, which no commit depends on."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from ..effects import Wake
from ..pool import Reader
from .workers import IS_GONE

WAKE_COLUMNS = ", ".join(Wake._fields)
BATCH = 200


@dataclass(frozen=True, slots=True)
class DueTurn:
    wake: Wake
    needs_wake: bool
    # The worker that has an open attempt at it.
    holder: str | None
    progress_time: datetime
    now: datetime


async def take_due_turns(reader: Reader) -> list[DueTurn]:
    """Turns whose workflows should be looked at.

    Each is due again later: soon if its worker is gone, late if it runs on a live one, and otherwise
    the longer it has stood still, the less often.
    """
    rows = await reader.fetch(
        f"""UPDATE turns t SET check_time = now() + CASE
                WHEN attempt_open AND (SELECT {IS_GONE} FROM workers WHERE id = t.worker_id)
                THEN interval '3 seconds'
                WHEN attempt_open AND state = 'running' THEN interval '5 minutes'
                ELSE least(greatest((now() - progress_time) / 2, interval '3 seconds'),
                    CASE WHEN wake > wake_seen THEN interval '10 seconds' ELSE interval '5 minutes' END)
                END
            WHERE id = ANY(ARRAY(SELECT id FROM turns WHERE check_time <= now()
                ORDER BY check_time LIMIT {BATCH} FOR NO KEY UPDATE SKIP LOCKED))
            RETURNING {WAKE_COLUMNS}, wake > wake_seen AND NOT attempt_open AS needs_wake,
                CASE WHEN attempt_open THEN worker_id END AS holder, progress_time, now()"""
    )
    return [
        DueTurn(
            Wake(**{name: row[name] for name in Wake._fields}),
            *(row["needs_wake"], row["holder"], row["progress_time"], row["now"]),
        )
        for row in rows
    ]


async def mark_delivered(reader: Reader, wakes: Sequence[Wake]) -> None:
    """Temporal has these, so their turns wait for a worker. Repeats would only add to its load."""
    await reader.execute(
        """UPDATE turns SET check_time = now()
               + least(greatest(now() - progress_time, interval '20 seconds'), interval '5 minutes')
           WHERE id = ANY(ARRAY(SELECT id FROM unnest($1::text[], $2::bigint[]) AS sent (id, wake)
               JOIN turns t USING (id, wake) WHERE wake > wake_seen
               FOR NO KEY UPDATE OF t SKIP LOCKED))""",
        *([wake.id for wake in wakes], [wake.wake for wake in wakes]),
    )


async def check_now(reader: Reader, turn_id: str) -> None:
    await reader.execute(
        "UPDATE turns SET check_time = now() WHERE id = $1 AND check_time IS NOT NULL", turn_id
    )


async def vital_signs(reader: Reader) -> tuple[int, float]:
    """The open holds, and the longest that a turn which should be moving has not."""
    [row] = await reader.fetch(
        """SELECT (SELECT count(*) FROM model_calls WHERE settle_time IS NULL),
               (SELECT extract(epoch FROM now() - min(coalesce(wait_until, progress_time)))
                FROM turns WHERE check_time IS NOT NULL AND end_time IS NULL)"""
    )
    return row[0], max(float(row[1] or 0), 0)


async def overdue_work(reader: Reader) -> dict[str, float]:
    """By kind, the seconds since the oldest piece of background work that is not done became due."""
    # An account whose credit is due at the epoch is not late: it is to be reckoned before every call.
    rows = await reader.fetch(
        """SELECT kind, greatest(extract(epoch FROM now() - since), 0) FROM (VALUES
               ('credit', (SELECT min(due_time) FROM account_credit WHERE due_time > 'epoch')),
               ('job_cancel', (SELECT min(due_time) FROM job_cancels)),
               ('erasure', (SELECT min(create_time) FROM erasures WHERE due_time IS NOT NULL))
           ) AS due (kind, since)"""
    )
    return {kind: float(seconds) for kind, seconds in rows}
