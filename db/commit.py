"""The one commit path. It verifies what a decision rested on, fence included, and then writes.

A commit is usually a single statement, so that without a transaction it takes one round trip:

    WITH verified AS (SELECT WHERE <each premise, in the order of the locks that they take>),
        written_turns AS (UPDATE turns ... AND EXISTS (SELECT FROM verified)), ...
    SELECT clock_timestamp() FROM verified
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from itertools import count
from typing import Any

import sqlalchemy as sa

from .changes import Changes
from .database import LOCK_TIMEOUT
from .fence import Fence, fence_sql
from .pool import Reader
from .queries import limits
from .queries.accounts import ACCOUNT_ROWS
from .schema import account_credit, accounts, sessions, turns
from .snapshots import SESSION_ROWS, TURN_ROWS, Snapshot
from .statements import Statement, Write, parameter, written

_Piece = tuple[Statement, Mapping[str, object]]


@dataclass(frozen=True, slots=True)
class Committed:
    # The database's clock.
    time: datetime


@dataclass(frozen=True, slots=True)
class Conflict:
    """Nothing was written. The decision must be made again, on rows that are read under locks."""


async def commit(
    reader: Reader, snapshot: Snapshot, changes: Changes, fence: Fence | None = None
) -> Committed | Conflict:
    """`reader` is the connection that holds the snapshot's locks, or without any, the pool."""
    batches = list(_batches(changes.writes))
    if len(batches) > 1 and not snapshot.is_locked:
        return Conflict()
    premises, time = list(_premises(snapshot, changes, fence)), snapshot.now
    for batch in batches:
        text = _text(tuple(s for s, _ in premises), tuple(s for s, _ in batch))
        arguments = [value for s, values in (*premises, *batch) for value in s.arguments(values)]
        if (time := await reader.fetchval(text, *arguments)) is None:
            return Conflict()
        premises = []
    return Committed(time)


_BOUND_WAITS = Statement(
    sa.text(f"SELECT WHERE set_config('lock_timeout', '{LOCK_TIMEOUT}', true) <> ''")
)
_UNCHANGED = [
    sessions.c[name] == parameter(sessions.c[name]) for name in ("version", "last_sequence")
]
_SESSION_IS_UNCHANGED = Statement(SESSION_ROWS.where(*_UNCHANGED))
_TURN_IS_UNCHANGED = Statement(
    TURN_ROWS.where(*_UNCHANGED, turns.c.wake == parameter(turns.c.wake))
)
_FENCE_HOLDS = Statement(TURN_ROWS.where(*_UNCHANGED, sa.text(fence_sql(":generation"))))
_a, _c = accounts.c, account_credit.c
_FUNDS_ARE_NO_WORSE = Statement(
    ACCOUNT_ROWS.where(
        _a.balance_micros.between(
            parameter(_a.balance_micros), sa.bindparam("highest_balance_micros")
        ),
        _a.held_micros <= parameter(_a.held_micros),
        _a.open_calls <= sa.bindparam("open_calls", type_=sa.BigInteger),
        _a.credit_line_micros == parameter(_a.credit_line_micros),
        _a.low_balance_micros == parameter(_a.low_balance_micros),
        _a.max_concurrent_calls == parameter(_a.max_concurrent_calls),
        (_a.contended_until > sa.func.now()) == sa.bindparam("is_contended"),
        (_a.limits_version > 0) == sa.bindparam("has_limits"),
        *(
            column.is_not_distinct_from(parameter(column))
            for column in _c["first_grant_id", "floor_micros", "expiring_micros", "due_time"]
        ),
        sa.or_(_c.due_time.is_(None), _c.due_time > sa.func.clock_timestamp()),
    )
)
# The process may have been frozen since it decided, or the statement have waited for a lock.
_CLOCK_IS_FRESH = Statement(
    sa.text("SELECT WHERE clock_timestamp() < CAST(:now AS timestamptz) + interval '5 seconds'")
)


def _premises(snapshot: Snapshot, changes: Changes, fence: Fence | None) -> Iterator[_Piece]:
    """Queries that must each find a row.

    A decision that changes a turn raises its session's version. Beside decisions, only deltas and
    the wake of a waiting turn change anything that a snapshot holds.
    """
    session, turn = snapshot.session, snapshot.turn
    if not snapshot.is_locked:
        yield _BOUND_WAITS, {}
    if session is None:
        return
    seen = {"version": session.version, "last_sequence": session.last_sequence}
    if fence:
        yield _FENCE_HOLDS, {"turn_id": fence.turn_id, "generation": fence.generation, **seen}
    elif turn:
        yield _TURN_IS_UNCHANGED, {"turn_id": turn.id, "wake": turn.wake, **seen}
    else:
        yield _SESSION_IS_UNCHANGED, {"session_id": session.id, **seen}
    if funds := changes.assumed_funds:
        yield _FUNDS_ARE_NO_WORSE, funds._asdict()
    if room := changes.assumed_room:
        yield limits.HAVE_ROOM, room._asdict()
    if not snapshot.is_locked:
        yield _CLOCK_IS_FRESH, {"now": snapshot.now}


def _batches(writes: Sequence[Write]) -> Iterator[list[_Piece]]:
    """The parts of one statement cannot see each other's changes, so each may write a table once."""
    batch: dict[sa.Table, _Piece] = {}
    for write in writes:
        if any(core.table in batch for core in write.statements):
            yield list(batch.values())
            batch = {}
        batch |= {core.table: (_guarded(core), write.values) for core in write.statements}
    if batch:
        yield list(batch.values())


@cache
def _guarded(core: Any) -> Statement:
    verified = sa.text("EXISTS (SELECT FROM verified)")
    if isinstance(core, sa.Insert):
        rows: Any = core.select
        return Statement(core.from_select(rows.selected_columns.keys(), rows.where(verified)))
    return Statement(core.where(verified))


@lru_cache(maxsize=1024)
def _text(premises: Sequence[Statement], writes: Sequence[Statement]) -> str:
    numbers = count(1)

    def renumbered(statement: Statement) -> str:
        own = {old: next(numbers) for old in range(1, len(statement.parameters) + 1)}
        return re.sub(r"\$(\d+)", lambda old: f"${own[int(old[1])]}", statement.text)

    # Unlike AND, CASE promises an order.
    refusals = "".join(
        f"WHEN NOT EXISTS ({renumbered(premise)}) THEN false " for premise in premises
    )
    condition = f"CASE {refusals}ELSE true END" if premises else "true"
    parts = "".join(f", {written(w.core.table).name} AS ({renumbered(w)})" for w in writes)
    return (
        f"WITH verified AS MATERIALIZED (SELECT WHERE {condition}){parts} "
        "SELECT clock_timestamp() FROM verified"
    )
