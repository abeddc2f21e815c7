"""The event log: appending to it, and reading it back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa
from asyncpg import Record

from ...contracts import pb
from ...contracts.errors import NotFound
from ...contracts.text import byte_size
from ..pool import Reader
from ..schema import events
from ..statements import Write, insert_into

COLUMNS = "sequence, turn_id, generation, time, body"


class NewEvent(NamedTuple):
    sequence: int
    turn_id: str
    generation: int
    is_delta: bool
    body: bytes


_APPEND = insert_into(events, ["session_id"], NewEvent._fields, time=sa.func.statement_timestamp())


def append(session_id: str, new: Sequence[NewEvent]) -> Write:
    columns = dict(zip(NewEvent._fields, zip(*new, strict=True), strict=True))
    return Write(_APPEND, session_id=session_id, **columns)


def load_event(row: Record) -> pb.Event:
    event = pb.Event.FromString(row["body"])
    event.sequence, event.turn_id = row["sequence"], row["turn_id"]
    event.execution_generation = row["generation"]
    event.time.FromMicroseconds(round(row["time"].timestamp() * 1e6))
    return event


@dataclass(frozen=True, slots=True)
class LogBounds:
    last_sequence: int
    deltas_pruned_through: int
    # Of the turn that was asked for, if any.
    first_sequence: int | None
    end_sequence: int | None


async def log_bounds(
    reader: Reader, account_id: str, session_id: str, turn_id: str = ""
) -> LogBounds:
    """Raises NotFound unless the account can see the session, and the turn is in it."""
    row = await reader.fetchrow(
        """SELECT last_sequence, deltas_pruned_through, first_sequence, end_sequence
           FROM sessions s LEFT JOIN turns t ON t.id = $3 AND t.session_id = s.id
           WHERE s.id = $2 AND s.account_id = $1 AND delete_time IS NULL""",
        *(account_id, session_id, turn_id),
    )
    if row is None:
        raise NotFound("session", session_id)
    if turn_id and row["first_sequence"] is None:
        raise NotFound("turn", turn_id)
    return LogBounds(**row)


async def streamed_since(
    reader: Reader, session_id: str, after_sequence: int
) -> tuple[dict[str, str], int]:
    """The stored deltas: the text of each message by its id, and their bytes with reasoning."""
    rows = await reader.fetch(
        f"""SELECT {COLUMNS} FROM events WHERE session_id = $1 AND sequence > $2 AND is_delta
            ORDER BY sequence""",
        *(session_id, after_sequence),
    )
    pieces: dict[str, list[str]] = {}
    size = 0
    for event in map(load_event, rows):
        size += byte_size(event.text_delta.text or event.reasoning_delta.text)
        if event.HasField("text_delta"):
            pieces.setdefault(event.text_delta.message_id, []).append(event.text_delta.text)
    return {message_id: "".join(texts) for message_id, texts in pieces.items()}, size


async def events_of_turn(reader: Reader, session_id: str, turn_id: str) -> list[pb.Event]:
    """All but its deltas."""
    rows = await reader.fetch(
        f"""SELECT {COLUMNS} FROM events WHERE session_id = $1 AND turn_id = $2 AND NOT is_delta
            ORDER BY sequence""",
        *(session_id, turn_id),
    )
    return [load_event(row) for row in rows]
