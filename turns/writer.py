"""The one way to write: decide on a snapshot, commit, and publish the effects."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from ..contracts import telemetry
from ..contracts.errors import Outage
from ..contracts.history import Entry
from ..db.commit import Committed, commit
from ..db.database import Database
from ..db.fence import Fence
from ..db.pool import Connection
from ..db.snapshots import Snapshot, lock_nothing, lock_session, lock_turn
from ..dispatch.dispatcher import Dispatcher
from .drafts import Decided, SessionDraft, TreeDraft, TurnDraft, Undecided, decide

T = TypeVar("T")
Lock = Callable[[Connection], Awaitable[Snapshot]]


class Written(NamedTuple, Generic[T]):
    result: T
    # The rows as the commit left them, without locks, and what the session's history has gained.
    after: Snapshot
    entries: tuple[Entry, ...]


class InDoubt(Outage):
    """The connection was lost during a commit, which may or may not have happened."""

    def __init__(self, outage: Outage, decided: Decided[Any]) -> None:
        super().__init__(*outage.args)
        self.decided = decided


async def decide_locked(
    connection: Connection, snapshot: Snapshot, decision: Callable[[TreeDraft], T]
) -> tuple[Snapshot, Decided[T]]:
    """Read the facts that the decision asks for, until it has them all."""
    while isinstance(decided := decide(snapshot, decision), Undecided):
        facts = {read: await read.query(connection, *read.arguments) for read in decided.reads}
        snapshot = replace(snapshot, facts={**snapshot.facts, **facts})
    return snapshot, decided


class Writer:
    def __init__(self, database: Database, dispatcher: Dispatcher) -> None:
        self.database = database
        self.dispatcher = dispatcher

    async def apply(
        self,
        decision: Callable[[TreeDraft], T],
        lock: Lock = lock_nothing,
        cached: Snapshot | None = None,
        fence: Fence | None = None,
    ) -> Written[T]:
        """With a `cached` snapshot, a write usually takes one round trip, and no lock waits for us.

        If that snapshot is out of date or lacks a fact, the same decision is made under locks.
        """
        decided = decide(cached, decision) if cached else None
        try:
            if cached and isinstance(decided, Decided):
                outcome = await commit(self.database.pool, cached, decided.changes, fence)
                if isinstance(outcome, Committed):
                    return self._publish(decided, outcome)
                telemetry.conflicts.add(1)
            decided = None
            async with self.database.begin() as connection:
                snapshot = await lock(connection)
                snapshot, decided = await decide_locked(connection, snapshot, decision)
                outcome = await commit(connection, snapshot, decided.changes, fence)
                assert isinstance(outcome, Committed), "rows have changed under their locks"
            return self._publish(decided, outcome)
        except Outage as outage:
            if isinstance(decided, Decided):
                raise InDoubt(outage, decided) from outage
            raise

    def _publish(self, decided: Decided[T], committed: Committed) -> Written[T]:
        self.dispatcher.publish(decided.changes.effects)
        after = Snapshot(committed.time, decided.session, decided.turn, decided.funds)
        return Written(decided.result, after, decided.entries)

    async def change_turn(
        self,
        turn_id: str,
        decision: Callable[[TurnDraft], T],
        account_id: str | None = None,
        fence: Fence | None = None,
    ) -> T:
        """With an account, the turn must be one that the account can see."""
        lock = partial(lock_turn, turn_id=turn_id, account_id=account_id)
        written = await self.apply(lambda draft: decision(draft.turn(turn_id)), lock, fence=fence)
        return written.result

    async def change_session(
        self, session_id: str, decision: Callable[[SessionDraft], T], account_id: str | None = None
    ) -> T:
        lock = partial(lock_session, session_id=session_id, account_id=account_id)
        return (await self.apply(lambda draft: decision(draft.session(session_id)), lock)).result
