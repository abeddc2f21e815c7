"""Appending a delta for each of many model calls, in one statement.

This is the only write to a turn's events that does not go through `commit`, because streams are
too frequent for a commit each. It adds nothing but deltas, and checks the same fence.
"""

from collections.abc import Sequence
from typing import NamedTuple

import asyncpg

from ...contracts.errors import Outage
from ..fence import Fence, fence_sql
from ..pool import Reader
from .events import count_deltas_sql

# A run is copied whenever it grows. From about 2 kB on, Postgres would also compress each copy.
RUN_BYTES = 1700
# The times in a run have room for 32 seconds.
RUN_SECONDS = 20

_NEW = "session_id, turn_id, generation, call_id, sequence, run, body"
# A delta is stored only at the sequence that its stream expects, so a commit that is repeated
# because its answer was lost adds nothing twice.
# The session's row is lock enough: whoever supersedes an attempt closes its call in that row.
# The subqueries hide the arrays' lengths, for each of which Postgres would plan anew. The LIMIT
# limits nothing. It makes Postgres expect one row, and so use indexes while the tables are small.
_APPEND = f"""
    WITH wanted AS MATERIALIZED (
        SELECT {_NEW} FROM unnest((SELECT $1::text[]), (SELECT $2::text[]), (SELECT $3::bigint[]),
            (SELECT $4::text[]), (SELECT $5::bigint[]), (SELECT $6::bigint[]), (SELECT $7::bytea[]))
            AS new ({_NEW})
        WHERE {{can_go}} LIMIT (SELECT cardinality($1))
    ), accepted AS (
        UPDATE sessions s SET last_sequence = w.sequence FROM wanted w
        WHERE s.id = w.session_id AND s.open_call_id = w.call_id AND s.last_sequence + 1 = w.sequence
        AND (SELECT {fence_sql("w.generation")} FROM turns WHERE turns.id = w.turn_id)
        RETURNING {_NEW}
    ), begun AS (
        INSERT INTO delta_runs (session_id, sequence, turn_id, generation, time, body)
        SELECT session_id, sequence, turn_id, generation, now(), body FROM accepted
        WHERE run = sequence
    ), extended AS (
        UPDATE delta_runs r SET later_count = later_count + 1,
            later = int2send(least(greatest(1000 * date_part('epoch', now() - r.time), 0), 32767)::int2)
                || int2send(octet_length(a.body)::int2) || a.body || later
        FROM accepted a
        WHERE (r.session_id, r.sequence) = (a.session_id, a.run) AND a.run < a.sequence
    )
    SELECT ARRAY(SELECT call_id FROM accepted)"""
# A locked session must not hold up the others. That is rare, and to skip one takes a lock on each,
# which Postgres writes to the WAL. So the first try only refuses to wait for long.
_APPEND_ALL = _APPEND.format(can_go="(SELECT set_config('lock_timeout', '10ms', true)) <> ''")
_APPEND_UNLOCKED = _APPEND.format(
    can_go="EXISTS (SELECT FROM sessions WHERE id = new.session_id FOR NO KEY UPDATE SKIP LOCKED)"
)
_LOCATE = f"""
    SELECT call_id, last_sequence, ({count_deltas_sql("s.id", "stream.after")}) AS stored
    FROM unnest($1::text[], $2::bigint[], $3::text[], $4::bigint[])
        AS stream (turn_id, generation, call_id, after)
    JOIN turns ON turns.id = stream.turn_id AND {fence_sql("stream.generation")}
    JOIN sessions s ON s.id = turns.session_id AND s.open_call_id = stream.call_id"""


class Stream(NamedTuple):
    """A model call whose deltas are the session's deltas that follow `after_sequence`."""

    fence: Fence
    call_id: str
    after_sequence: int


class NewDelta(NamedTuple):
    session_id: str
    turn_id: str
    generation: int
    call_id: str
    sequence: int
    # The sequence at which its run begins. Unless that is its own, its body is only its text.
    run: int
    body: bytes


class Position(NamedTuple):
    # Of the session's log.
    last_sequence: int
    # How many of the stream's deltas are in it.
    stored: int


async def append(reader: Reader, new: Sequence[NewDelta]) -> set[str]:
    """The ids of the calls whose deltas were stored. `locate` tells what stopped the others."""
    columns = list(zip(*new, strict=True))
    try:
        return set(await reader.fetchval(_APPEND_ALL, *columns))
    except Outage as outage:
        if not isinstance(outage.__cause__, asyncpg.LockNotAvailableError):
            raise
    return set(await reader.fetchval(_APPEND_UNLOCKED, *columns))


async def locate(reader: Reader, streams: Sequence[Stream]) -> dict[str, Position]:
    """By call id. A stream that has been fenced out has no position."""
    rows = [(s.fence.turn_id, s.fence.generation, s.call_id, s.after_sequence) for s in streams]
    found = await reader.fetch(_LOCATE, *zip(*rows, strict=True))
    return {row["call_id"]: Position(row["last_sequence"], row["stored"]) for row in found}
