"""A transaction over one tree of sessions: lock rows, change them in memory, write them once.

The lock order is root session, session, turn, provider, account. Every transaction takes the root
first, so the order among the other sessions and turns of a tree does not matter.
"""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from asyncpg import Record

from ..contracts import limits, pb
from ..contracts.errors import NotFound
from ..contracts.history import Entry, Item
from ..contracts.ids import new_id
from ..contracts.turns import State
from ..rules.moves import TRANSITIONS
from . import saving
from .database import Database, Reader
from .notifications import EVENTS
from .pool import Connection
from .rows import SESSION_COLUMNS, SESSION_FIELDS, TURN_COLUMNS, SessionRow, Snapshot, TurnRow, Wake
from .statement import Statement
from .turn_view import turn_message

# How long a wake may take to arrive before the reconciler repeats it.
WAKE_GRACE = timedelta(seconds=3)

# What every write of an attempt must find true of its turn's locked row.
FENCE = "(t.generation = {generation} AND t.state = 'running')"

TURN_TREE = "turns t JOIN sessions s ON s.id = t.session_id JOIN sessions r ON r.id = s.root_id"
_LOCK_TURN = f"""
    SELECT {SESSION_COLUMNS}, {TURN_COLUMNS}, {FENCE.format(generation="$2")}, clock_timestamp()
    FROM {TURN_TREE} WHERE t.id = $1 AND t.account_id = coalesce($3, t.account_id)
    FOR NO KEY UPDATE OF r, s, t"""
FIND_SESSION = f"""
    SELECT {SESSION_COLUMNS}, clock_timestamp()
    FROM sessions s JOIN sessions r ON r.id = s.root_id
    WHERE s.id = $1 AND s.account_id = coalesce($2, s.account_id)"""
_LOCK_SESSION = f"{FIND_SESSION} FOR NO KEY UPDATE OF r, s"
_NOTICE = """notice AS (
    INSERT INTO notices (id, account_id, time, kind, data) SELECT $1, $2, $3, $4, $5 FROM allowed)"""


class NeedsLocks(Exception):
    """An optimistic transaction has written nothing, and must be done again as an ordinary one."""


class Transaction:
    def __init__(self, database: Database, connection: Connection) -> None:
        self.database = database
        self.connection = connection
        # The database's clock in UTC, once a row is locked.
        self.now = datetime.now(UTC)
        self.appended: defaultdict[str, list[Entry]] = defaultdict(list)
        # By turn, once it is saved.
        self.snapshots: dict[str, Snapshot] = {}
        self._statement = Statement()
        self._frozen: dict[str, tuple[bytes, str]] = {}
        self._sessions: dict[str, SessionRow] = {}
        self._turns: dict[str, TurnRow] = {}
        self._events: defaultdict[str, list[saving.EventValues]] = defaultdict(list)
        self._changed: dict[str, TurnRow] = {}
        self._woken: dict[str, TurnRow] = {}
        self._effects: list[Callable[[], object]] = []

    @property
    def reader(self) -> Reader:
        """For reading what changes only under the lock of a session that this transaction has."""
        return self.connection

    def assumes(self, query: str, *values: object) -> bool:
        """Whether the commit will check that the query finds a row. If not, go and look."""
        return False

    async def change(self, change: str, *values: object) -> None:
        """A write whose result is not needed, in the form that `Statement.add` takes."""
        await Statement().add(change, *values).run(self.connection)

    async def turn(self, turn_id: str, account_id: str | None = None) -> TurnRow:
        """Lock a turn and its session. With an account, only if the turn is that account's."""
        if turn_id not in self._turns:
            await self.fenced_turn(turn_id, None, account_id)
        return self._turns[turn_id]

    async def fenced_turn(
        self, turn_id: str, generation: int | None, account_id: str | None = None
    ) -> tuple[TurnRow, bool]:
        """Lock a turn, and say whether the attempt of this generation may write to it."""
        row = await self.connection.fetchrow(_LOCK_TURN, turn_id, generation, account_id)
        if row is None:
            raise NotFound("turn", turn_id)
        values, width = tuple(row), len(SESSION_FIELDS)
        session = self._sessions.setdefault(values[0], SessionRow.of(values[:width]))
        if account_id and session.delete_time:
            raise NotFound("turn", turn_id)
        self.now = values[-1]
        turn = self._turns[turn_id] = TurnRow.of(values[width:-2])
        return turn, bool(values[-2])

    async def session(self, session_id: str, account_id: str | None = None) -> SessionRow:
        if session_id not in self._sessions:
            row = await self.connection.fetchrow(_LOCK_SESSION, session_id, account_id)
            if row is None or (account_id and row["delete_time"]):
                raise NotFound("session", session_id)
            self._sessions[session_id] = SessionRow.of(tuple(row)[:-1])
            self.now = row[-1]
        return self._sessions[session_id]

    def insert(self, turn: TurnRow, agent: bytes, plan: str) -> None:
        self._turns[turn.id], self._frozen[turn.id] = turn, (agent, plan)

    def session_of(self, turn: TurnRow) -> SessionRow:
        return self._sessions[turn.session_id]

    def emit(self, turn: TurnRow, event: pb.Event, *, of_turn: bool = True) -> int:
        session = self.session_of(turn)
        session.last_sequence += 1
        is_delta = event.WhichOneof("kind") in ("text_delta", "reasoning_delta")
        source = (turn.id, turn.generation) if of_turn else ("", 0)
        values = (session.last_sequence, *source, is_delta, event.SerializeToString())
        self._events[session.id].append(values)
        return session.last_sequence

    def reserve(self, turn: TurnRow) -> int:
        """The next position in history."""
        session = self.session_of(turn)
        session.last_position += 1
        return session.last_position

    def append(self, turn: TurnRow, item: Item, reserved: int | None = None) -> int:
        position = reserved or self.reserve(turn)
        self.appended[turn.session_id].append(Entry(position, turn.id, item))
        return position

    def move(self, turn: TurnRow, state: State) -> None:
        if state not in TRANSITIONS[turn.state]:
            raise AssertionError(f"{turn.id} cannot go from {turn.state} to {state}")
        turn.state = state
        turn.wait_reason, turn.wait_detail, turn.wait_until = None, "", None
        self.announce(turn)

    def announce(self, turn: TurnRow) -> None:
        """Publish the turn as it stands at the end of this transaction."""
        self._changed[turn.id] = turn

    def wake(self, turn: TurnRow) -> None:
        """Something that the turn may wait for has changed. A queued turn is left to its time."""
        if turn.wake or self.session_of(turn).active_turn_id == turn.id:
            turn.wake += 1
            turn.check_time = self.now + WAKE_GRACE
            self._woken[turn.id] = turn

    async def notice(self, turn: TurnRow, kind: str, **data: object) -> None:
        """Record something for `turns` sinks."""
        about = {
            "session_id": turn.session_id,
            "turn_id": turn.id,
            "root_turn_id": turn.root_turn_id,
            "workspace": self.session_of(turn).workspace,
            "user": turn.user_name,
        }
        body = json.dumps(about | data)
        await self.change(_NOTICE, new_id("evt"), turn.account_id, self.now, kind, body)

    def after_commit(self, effect: Callable[[], object]) -> None:
        self._effects.append(effect)

    def forget(self) -> None:
        """Write nothing back: the rows were locked only to be read."""
        self._sessions.clear()
        self._turns.clear()

    async def save(self) -> None:
        for turn in self._changed.values():
            event = pb.Event(turn_changed=await turn_message(self.connection, turn))
            if event.ByteSize() > limits.EVENT_BYTES - limits.KIB:
                _drop_arguments(event.turn_changed)
            sequence = self.emit(turn, event)
            if turn.state.is_final:
                turn.end_sequence = sequence
        unsaved = {name: self._next_version(session) for name, session in self._sessions.items()}
        sessions = dict(unsaved)
        # A session's next turn may run only once the last one has ended.
        for turn in sorted(self._turns.values(), key=lambda turn: not turn.state.is_final):
            if unsaved.pop(turn.session_id, None):
                self._add_session(sessions[turn.session_id])
            saving.write_turn(self._statement, values := turn.values(), self._frozen.get(turn.id))
            xmin, clock = await self._send("SELECT xmin, clock_timestamp() FROM turn")
            deltas = self.session_of(turn).delta_count
            self.snapshots[turn.id] = Snapshot(
                sessions[turn.session_id], values, xmin, clock, deltas
            )
        for values in unsaved.values():
            self._add_session(values)
            await self._send("SELECT FROM allowed")

    @staticmethod
    def _next_version(session: SessionRow) -> list[Any]:
        session.version += 1
        return session.values()

    def _add_session(self, values: list[Any]) -> None:
        events, entries = self._events[values[0]], self.appended[values[0]]
        saving.write_session(self._statement, values, events, entries)
        if events:
            self.after_commit(partial(self.database.notifications.send, EVENTS, values[0]))

    async def _send(self, result: str) -> Record:
        statement, self._statement = self._statement, Statement()
        if (row := await statement.run(self.reader, result)) is None:
            raise NeedsLocks
        return row

    def publish(self) -> None:
        """Tell the world, once the commit is known to have happened."""
        # An open attempt needs no signal: it or its successor will find the change under the lock.
        unaware = [t for t in self._woken.values() if t.wake > t.wake_seen and not t.attempt_open]
        self.database.deliver_wakes([Wake.of(turn) for turn in unaware])
        for effect in self._effects:
            effect()


def _drop_arguments(turn: pb.Turn) -> None:
    for action in turn.pending_actions:
        action.call.arguments_json = action.prompt = ""
        action.ClearField("choices")
    while turn.pending_actions and turn.ByteSize() > limits.EVENT_BYTES - limits.KIB:
        turn.pending_actions.pop()


@asynccontextmanager
async def transaction(database: Database) -> AsyncIterator[Transaction]:
    async with database.begin() as connection:
        tx = Transaction(database, connection)
        yield tx
        await tx.save()
    tx.publish()
