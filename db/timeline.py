"""Turns as an operator sees them: which stand still, and all that is stored of one."""

from dataclasses import dataclass
from datetime import datetime

from ..contracts import pb
from ..contracts.errors import NotFound
from .admission import SHOWN, Shown
from .database import Reader
from .events import events_of_turn
from .feed import records_of_turn
from .rows import TURN_COLUMNS, TurnRow
from .settlement import TERMS, Terms
from .turn_view import get_turn, turn_message


@dataclass(frozen=True, slots=True)
class AdmittedCall:
    id: str
    time: datetime
    generation: int
    worker_id: str
    hold_micros: int
    terms: Terms
    shown: Shown


@dataclass(frozen=True, slots=True)
class Timeline:
    account_id: str
    turn: pb.Turn
    events: list[pb.Event]
    calls: list[AdmittedCall]
    records: list[pb.BillingEvent]
    # The time, generation, name and worker of each write that the fence refused.
    refusals: list[tuple[datetime, int, str, str]]


async def read_timeline(reader: Reader, turn_id: str) -> Timeline:
    account_id = await reader.fetchval("SELECT account_id FROM turns WHERE id = $1", turn_id)
    if account_id is None:
        raise NotFound("turn", turn_id)
    turn = await get_turn(reader, account_id, turn_id)
    calls = await reader.fetch(
        """SELECT id, admit_time, generation, worker_id, hold_micros, terms, shown
           FROM model_calls WHERE turn_id = $1 ORDER BY admit_time""",
        turn_id,
    )
    refusals = await reader.fetch(
        """SELECT time, generation, name, worker_id FROM refused_writes
           WHERE session_id = $1 AND turn_id = $2""",
        *(turn.session_id, turn_id),
    )
    return Timeline(
        account_id,
        turn,
        await events_of_turn(reader, turn.session_id, turn_id),
        [
            AdmittedCall(c[0], c[1], c[2], c[3], c[4], TERMS.load(c[5]), SHOWN.load(c[6]))
            for c in calls
        ],
        await records_of_turn(reader, turn_id),
        [(row[0], row[1], row[2], row[3]) for row in refusals],
    )


async def stillest_turns(
    reader: Reader, session_id: str | None, count: int
) -> list[tuple[pb.Turn, str, int]]:
    """Turns that have not ended, each with its account and its seconds without progress."""
    among = "session_id = $1" if session_id else "$1::text IS NULL AND check_time IS NOT NULL"
    rows = await reader.fetch(
        f"""SELECT {TURN_COLUMNS}, extract(epoch FROM now() - progress_time)::int FROM turns t
            WHERE {among} AND end_time IS NULL ORDER BY progress_time LIMIT $2""",
        *(session_id or None, count),
    )
    turns = [(TurnRow.of(tuple(row)[:-1]), row[-1]) for row in rows]
    return [(await turn_message(reader, turn), turn.account_id, still) for turn, still in turns]
