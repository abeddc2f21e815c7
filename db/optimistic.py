"""A transaction that costs one round trip, and holds no lock while Python runs.

It works on rows as they were last seen, and keeps its changes back. Its one statement then locks
the rows, checks that they and all else that it assumed are unchanged, and commits. If anything
has changed, or the work needs a connection, it is done again in an ordinary transaction.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn, cast

from ..contracts.errors import NotFound
from .database import LOCK_TIMEOUT, Database, Reader
from .pool import Connection
from .rows import SessionRow, Snapshot, TurnRow
from .transaction import FENCE, FIND_SESSION, TURN_TREE, NeedsLocks, Transaction

_WAITS_ARE_BOUNDED = f"SELECT WHERE set_config('lock_timeout', '{LOCK_TIMEOUT}', true) <> ''"
# The process may have been frozen, or the statement have waited for a lock.
_CLOCK_IS_FRESH = "SELECT WHERE clock_timestamp() < $1::timestamptz + interval '5 seconds'"
_TURN_IS_UNCHANGED = f"""
    SELECT FROM {TURN_TREE}
    WHERE t.id = $1 AND {FENCE.format(generation="$2")} AND t.xmin = $3
        AND (s.version, s.delta_count) = ($4, $5)
    FOR NO KEY UPDATE OF r, s, t"""
_IDLE_ROOT_IS_UNCHANGED = "SELECT FROM sessions WHERE id = $1 AND version = $2 FOR NO KEY UPDATE"


class _NoConnection:
    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsLocks


class OptimisticTransaction(Transaction):
    def __init__(self, database: Database, snapshot: Snapshot | None) -> None:
        super().__init__(database, cast(Connection, _NoConnection()))
        self._snapshot = snapshot
        self.assumes(_WAITS_ARE_BOUNDED)

    @property
    def reader(self) -> Reader:
        return self.database.pool

    async def fenced_turn(
        self, turn_id: str, generation: int | None, account_id: str | None = None
    ) -> tuple[TurnRow, bool]:
        if not (snapshot := self._snapshot) or self._turns:
            raise NeedsLocks
        session, turn = snapshot.rows()
        self._sessions[session.id], self._turns[turn.id] = session, turn
        self.now = snapshot.now()
        self.assumes(
            _TURN_IS_UNCHANGED,
            *(turn_id, generation, snapshot.xmin, session.version, session.delta_count),
        )
        return turn, True

    async def session(self, session_id: str, account_id: str | None = None) -> SessionRow:
        if self._sessions:
            raise NeedsLocks
        row = await self.reader.fetchrow(FIND_SESSION, session_id, account_id)
        if row is None or row["delete_time"]:
            raise NotFound("session", session_id)
        if row["active_turn_id"] or row["root_id"] != session_id:
            raise NeedsLocks
        self.assumes(_IDLE_ROOT_IS_UNCHANGED, session_id, row["version"])
        self.now = row[-1]
        return self._sessions.setdefault(session_id, SessionRow.of(tuple(row)[:-1]))

    def assumes(self, query: str, *values: object) -> bool:
        self._statement.assume(query, *values)
        return True

    async def change(self, change: str, *values: object) -> None:
        if self._statement.has(change):
            raise NeedsLocks
        self._statement.add(change, *values)

    async def save(self) -> None:
        if len(self._turns) > 1:
            raise NeedsLocks
        if self._sessions:
            self.assumes(_CLOCK_IS_FRESH, self.now)
            await super().save()
        else:
            await self._send("SELECT FROM allowed")


@asynccontextmanager
async def optimistic(
    database: Database, snapshot: Snapshot | None = None
) -> AsyncIterator[Transaction]:
    """Raises NeedsLocks."""
    tx = OptimisticTransaction(database, snapshot)
    yield tx
    await tx.save()
    tx.publish()
