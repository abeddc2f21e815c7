"""Appending the deltas of many model calls in one statement, with a verdict for each.

This is the only write to a turn's events that does not go through `commit`, because streams are
too frequent for a commit each. It adds nothing but deltas, and checks the same fence.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..fence import fence_sql
from ..pool import Reader

# A batch is stored only at the offset that the session expects, so a commit that is repeated
# because its answer was lost adds nothing twice. Locked rows are left for the next round.
# The session's lock is enough: whoever supersedes an attempt closes its call in that row.
# The subqueries hide the arrays' lengths, for each of which Postgres would plan anew.
_APPEND = f"""
    WITH locked AS MATERIALIZED (
        SELECT turn_id, generation, start, count, stream, session_id, last_sequence, delta_count, is_ours
        FROM unnest((SELECT $1::text[]), (SELECT $2::bigint[]), (SELECT $3::text[]),
            (SELECT $4::int[]), (SELECT $5::int[]))
            WITH ORDINALITY AS batch (turn_id, generation, call_id, start, count, stream),
        LATERAL (
            SELECT s.id AS session_id, s.last_sequence, s.delta_count, {fence_sql("batch.generation")}
                AND s.open_call_id IS NOT DISTINCT FROM batch.call_id AS is_ours
            FROM turns JOIN sessions s ON s.id = turns.session_id WHERE turns.id = batch.turn_id
            FOR NO KEY UPDATE OF s SKIP LOCKED
        ) AS found
    ), accepted AS (
        SELECT turn_id, generation, start, count, stream, session_id, last_sequence
        FROM locked WHERE is_ours AND delta_count = start
    ), counted AS (
        UPDATE sessions s SET last_sequence = a.last_sequence + a.count, delta_count = start + count
        FROM accepted a
        WHERE s.id = a.session_id AND s.id = ANY(ARRAY(SELECT session_id FROM accepted))
    ), stored AS (
        INSERT INTO events (session_id, sequence, turn_id, generation, time, is_delta, body)
        SELECT session_id, last_sequence + d.number, turn_id, generation, now(), true, d.body
        FROM unnest((SELECT $6::int[]), (SELECT $7::int[]), (SELECT $8::bytea[]))
            AS d (stream, number, body)
        JOIN accepted USING (stream)
    )
    SELECT stream, is_ours, CASE delta_count WHEN start THEN start + count ELSE delta_count END AS stored
    FROM locked"""


class Batch(NamedTuple):
    turn_id: str
    generation: int
    call_id: str
    # How many of the call's deltas come before these.
    start: int
    bodies: Sequence[bytes]


async def append(reader: Reader, batches: Sequence[Batch]) -> dict[int, int | None]:
    """By a batch's index: how many deltas its call has now, or None if it has been fenced out.

    A batch whose session was locked has no verdict.
    """
    heads = [(b.turn_id, b.generation, b.call_id, b.start, len(b.bodies)) for b in batches]
    deltas = [
        (stream, number, body)
        for stream, batch in enumerate(batches, 1)
        for number, body in enumerate(batch.bodies, 1)
    ]
    rows = await reader.fetch(_APPEND, *zip(*heads, strict=True), *zip(*deltas, strict=True))
    return {row["stream"] - 1: row["stored"] if row["is_ours"] else None for row in rows}
