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

from ..contracts import limits, pb
from ..contracts.errors import NotFound
from ..contracts.history import Entry, Item
from ..contracts.ids import new_id
from ..contracts.turns import State
from ..rules.moves import TRANSITIONS
from .database import Connection, Database
from .notifications import EVENTS
from .rows import (
    CONTEXT,
    ITEM,
    PROGRESS,
    SESSION_COLUMNS,
    SESSION_FIELDS,
    TURN_COLUMNS,
    TURN_FIELDS,
    SessionRow,
    TurnRow,
    Wake,
)
from .turn_view import turn_message

# How long a wake may take to arrive before the reconciler repeats it.
WAKE_GRACE = timedelta(seconds=3)

# What every write of an attempt must find true of its turn's locked row.
FENCE = "(t.generation = {generation} AND t.state = 'running')"

_LOCK_TURN = f"""
    SELECT {SESSION_COLUMNS}, {TURN_COLUMNS}, {FENCE.format(generation="$2")}, clock_timestamp()
    FROM turns t JOIN sessions s ON s.id = t.session_id JOIN sessions r ON r.id = s.root_id
    WHERE t.id = $1 AND t.account_id = coalesce($3, t.account_id)
    FOR NO KEY UPDATE OF r, s, t"""
_LOCK_SESSION = f"""
    SELECT {SESSION_COLUMNS}, clock_timestamp()
    FROM sessions s JOIN sessions r ON r.id = s.root_id
    WHERE s.id = $1 AND s.account_id = coalesce($2, s.account_id)
    FOR NO KEY UPDATE OF r, s"""

_SESSION_WRITES = SESSION_FIELDS[SESSION_FIELDS.index("context") :]
_TURN_WRITES = TURN_FIELDS[TURN_FIELDS.index("progress") :]


def _assignments(names: list[str], first: int) -> str:
    return ", ".join(f"{name} = ${number}" for number, name in enumerate(names, first))


_SAVE_SESSION = f"""
    WITH new_events AS (
        INSERT INTO events (session_id, time, sequence, turn_id, generation, is_delta, body)
        SELECT $1, $2, * FROM unnest($3::bigint[], $4::text[], $5::bigint[], $6::bool[], $7::bytea[])
    ), new_items AS (
        INSERT INTO history (session_id, position, turn_id, item)
        SELECT $1, * FROM unnest($8::bigint[], $9::text[], $10::json[])
    ), session AS (UPDATE sessions SET {_assignments(_SESSION_WRITES, 11)} WHERE id = $1)"""
_TURN_ID = 11 + len(_SESSION_WRITES)
_SAVE_BOTH = f"""{_SAVE_SESSION}
    UPDATE turns SET {_assignments(_TURN_WRITES, _TURN_ID + 1)} WHERE id = ${_TURN_ID}"""

_EventValues = tuple[int, str, int, bool, bytes]


class Transaction:
    def __init__(self, database: Database, connection: Connection) -> None:
        self.database = database
        self.connection = connection
        # The database's clock in UTC, once a row is locked.
        self.now = datetime.now(UTC)
        self.appended: defaultdict[str, list[Entry]] = defaultdict(list)
        self._sessions: dict[str, SessionRow] = {}
        self._turns: dict[str, TurnRow] = {}
        self._events: defaultdict[str, list[_EventValues]] = defaultdict(list)
        self._changed: dict[str, TurnRow] = {}
        self._woken: dict[str, TurnRow] = {}
        self._effects: list[Callable[[], object]] = []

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
        return self.adopt(TurnRow.of(values[width:-2])), bool(values[-2])

    async def session(self, session_id: str, account_id: str | None = None) -> SessionRow:
        if session_id not in self._sessions:
            row = await self.connection.fetchrow(_LOCK_SESSION, session_id, account_id)
            if row is None or (account_id and row["delete_time"]):
                raise NotFound("session", session_id)
            self._sessions[session_id] = SessionRow.of(tuple(row)[:-1])
            self.now = row[-1]
        return self._sessions[session_id]

    def adopt(self, turn: TurnRow) -> TurnRow:
        self._turns[turn.id] = turn
        return turn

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
        await self.connection.execute(
            "INSERT INTO notices (id, account_id, time, kind, data) VALUES ($1, $2, $3, $4, $5)",
            *(new_id("evt"), turn.account_id, self.now, kind, json.dumps(about | data)),
        )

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
        unsaved = dict(self._sessions)
        # A session's next turn may run only once the last one has ended.
        for turn in sorted(self._turns.values(), key=lambda turn: not turn.state.is_final):
            values = [getattr(turn, name) for name in _TURN_WRITES]
            values[0] = PROGRESS.dump(turn.progress)
            is_first = unsaved.pop(turn.session_id, None) is not None
            session_values = self._values(self.session_of(turn), with_rows=is_first)
            await self.connection.execute(_SAVE_BOTH, *session_values, turn.id, *values)
        for session in unsaved.values():
            values = self._values(session, with_rows=True)
            await self.connection.execute(f"{_SAVE_SESSION} SELECT", *values)
        for session_id in self._events:
            self.after_commit(partial(self.database.notifications.send, EVENTS, session_id))

    def _values(self, session: SessionRow, *, with_rows: bool) -> list[Any]:
        events = self._events.get(session.id, []) if with_rows else []
        entries = self.appended.get(session.id, []) if with_rows else []
        return [
            session.id,
            self.now,
            *([event[column] for event in events] for column in range(5)),
            [entry.position for entry in entries],
            [entry.turn_id for entry in entries],
            [ITEM.dump(entry.item) for entry in entries],
            CONTEXT.dump(session.context),
            *(getattr(session, name) for name in _SESSION_WRITES[1:]),
        ]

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
