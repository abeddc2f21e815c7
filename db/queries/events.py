"""The event log: appending to it, and reading it back.

It is stored in two tables. `single_events` has a row for each event that a decision emitted.
`delta_runs` has a row for many deltas in a row, as `deltas.py` appends them.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import sqlalchemy as sa
from asyncpg import Record

from ...contracts import pb
from ...contracts.errors import NotFound
from ...contracts.text import byte_size
from ..pool import Reader
from ..schema import single_events
from ..statements import Write, insert_into

COLUMNS = "sequence, turn_id, generation, time, body, later_count, later"
# What comes before each text in `delta_runs.later`.
PIECE_HEAD = struct.Struct(">hh")


class NewEvent(NamedTuple):
    sequence: int
    turn_id: str
    generation: int
    is_delta: bool
    body: bytes


_APPEND = insert_into(
    single_events, ["session_id"], NewEvent._fields, time=sa.func.statement_timestamp()
)


def append(session_id: str, new: Sequence[NewEvent]) -> Write:
    columns = dict(zip(NewEvent._fields, zip(*new, strict=True), strict=True))
    return Write(_APPEND, session_id=session_id, **columns)


def rows_sql(session_id: str, after: str, count: str = "ALL") -> str:
    """Given expressions: the rows with the session's events that follow a sequence.

    It takes the first `count` of each table, so that a page costs the same in a log of any length.
    """
    return f"""((
        SELECT sequence, turn_id, generation, time, is_delta, body, 0::int2 AS later_count,
            ''::bytea AS later
        FROM single_events WHERE session_id = {session_id} AND sequence > {after}
        ORDER BY sequence LIMIT {count}
    ) UNION ALL (
        SELECT sequence, turn_id, generation, time, true, body, later_count, later FROM delta_runs
        WHERE session_id = {session_id} AND sequence + later_count > {after}
        AND sequence >= coalesce((SELECT sequence FROM delta_runs
            WHERE session_id = {session_id} AND sequence <= {after} ORDER BY sequence DESC LIMIT 1), 0)
        ORDER BY sequence LIMIT {count}
    )) AS log"""


def count_deltas_sql(session_id: str, after: str) -> str:
    """For a sequence at which a call was admitted, and which therefore lies inside no run."""
    return f"SELECT coalesce(sum(1 + later_count), 0) FROM {rows_sql(session_id, after)} WHERE is_delta"


def events_in(row: Record, after: int = 0) -> Iterator[pb.Event]:
    """Those of a stored row's events that follow a sequence."""
    first, later, at = row["sequence"], row["later"], 0
    # Newest first, as they are stored: each one's sequence, milliseconds since the first, and text.
    wanted: list[tuple[int, int, bytes]] = []
    for sequence in range(first + row["later_count"], max(first, after), -1):
        milliseconds, size = PIECE_HEAD.unpack_from(later, at)
        at += PIECE_HEAD.size + size
        wanted.append((sequence, milliseconds, later[at - size : at]))
    if first > after:
        wanted.append((first, 0, b""))
    first_micros = round(row["time"].timestamp() * 1e6)
    for sequence, milliseconds, text in reversed(wanted):
        event = pb.Event.FromString(row["body"])
        event.sequence, event.turn_id = sequence, row["turn_id"]
        event.execution_generation = row["generation"]
        seconds, micros = divmod(first_micros + 1000 * milliseconds, 10**6)
        event.time.seconds, event.time.nanos = seconds, 1000 * micros
        if sequence > first:
            delta = event.text_delta if event.HasField("text_delta") else event.reasoning_delta
            delta.text = text.decode()
        yield event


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
        f"SELECT {COLUMNS} FROM {rows_sql('$1', '$2')} WHERE is_delta ORDER BY sequence",
        *(session_id, after_sequence),
    )
    pieces: dict[str, list[str]] = {}
    size = 0
    for event in chain.from_iterable(map(events_in, rows)):
        size += byte_size(event.text_delta.text or event.reasoning_delta.text)
        if event.HasField("text_delta"):
            pieces.setdefault(event.text_delta.message_id, []).append(event.text_delta.text)
    return {message_id: "".join(texts) for message_id, texts in pieces.items()}, size


async def count_deltas(reader: Reader, session_id: str, after_sequence: int) -> int:
    return int(await reader.fetchval(count_deltas_sql("$1", "$2"), session_id, after_sequence))


async def events_of_turn(reader: Reader, session_id: str, turn_id: str) -> list[pb.Event]:
    """All but its deltas."""
    rows = await reader.fetch(
        f"""SELECT {COLUMNS} FROM {rows_sql("$1", "0")} WHERE turn_id = $2 AND NOT is_delta
            ORDER BY sequence""",
        *(session_id, turn_id),
    )
    return [event for row in rows for event in events_in(row)]


async def decided_after(
    reader: Reader, session_id: str, turn_id: str, after: int, count: int
) -> list[pb.Event]:
    """The turn's next events, without its deltas."""
    rows = await reader.fetch(
        """SELECT sequence, turn_id, generation, time, body, 0 AS later_count, ''::bytea AS later
           FROM single_events WHERE session_id = $1 AND turn_id = $2 AND NOT is_delta AND sequence > $3
           AND sequence <= coalesce((SELECT end_sequence FROM turns WHERE id = $2), sequence)
           ORDER BY sequence LIMIT $4""",
        *(session_id, turn_id, after, count),
    )
    return [event for row in rows for event in events_in(row)]
