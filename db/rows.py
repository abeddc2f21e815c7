"""Sessions and turns as transactions see them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from ..contracts.errors import FailureCode
from ..contracts.history import Item
from ..contracts.turns import ContextState, Plan, Progress, State, StopReason, WaitReason

T = TypeVar("T")


class Json(Generic[T]):
    """Reads and writes one type in a `json` column."""

    def __init__(self, stored: Any) -> None:
        self._adapter: TypeAdapter[T] = TypeAdapter(stored)

    def load(self, text: str) -> T:
        return self._adapter.validate_json(text)

    def dump(self, value: T) -> str:
        return self._adapter.dump_json(value).decode()


ITEM = Json[Item](Item)
PLAN = Json[Plan](Plan)
PROGRESS = Json[Progress](Progress)
CONTEXT = Json[ContextState](ContextState)


@dataclass(slots=True)
class SessionRow:
    id: str
    account_id: str
    root_id: str
    workspace: str
    delegate_name: str | None
    delete_time: datetime | None
    # From here on, a transaction writes the fields back.
    context: ContextState
    version: int
    wants_title: bool
    active_turn_id: str | None
    queue: list[str]
    last_sequence: int
    last_position: int
    open_call_id: str | None
    delta_count: int
    charged_micros: int
    idle_since: datetime | None

    @classmethod
    def of(cls, values: Sequence[Any]) -> "SessionRow":
        session = cls(*values)
        session.context, session.queue = CONTEXT.load(values[_CONTEXT]), list(session.queue)
        return session

    def values(self) -> list[Any]:
        values = list(_session_values(self))
        values[_CONTEXT] = CONTEXT.dump(self.context)
        return values


@dataclass(slots=True)
class TurnRow:
    id: str
    account_id: str
    session_id: str
    root_turn_id: str
    parent_turn_id: str | None
    user_name: str
    model: str
    traceparent: str
    create_time: datetime
    first_sequence: int
    # From here on, a transaction writes the fields back.
    progress: Progress
    progress_time: datetime
    state: State = State.QUEUED
    generation: int = 0
    write_id: int = 0
    charged_micros: int = 0
    open_actions: int = 0
    wait_reason: WaitReason | None = None
    wait_detail: str = ""
    wait_until: datetime | None = None
    wait_line: str | None = None
    wait_since: datetime | None = None
    attempt_time: datetime | None = None
    attempt_number: int = 0
    attempt_open: bool = False
    worker_id: str | None = None
    wake: int = 0
    wake_seen: int = 0
    check_time: datetime | None = None
    stop_reason: StopReason | None = None
    failure_code: FailureCode | None = None
    end_message: str = ""
    output: bytes = b""
    end_time: datetime | None = None
    end_sequence: int | None = None

    @classmethod
    def of(cls, values: Sequence[Any]) -> "TurnRow":
        turn = cls(*values)
        turn.progress = PROGRESS.load(values[_PROGRESS])
        turn.state = State(turn.state)
        turn.wait_reason = turn.wait_reason and WaitReason(turn.wait_reason)
        turn.stop_reason = turn.stop_reason and StopReason(turn.stop_reason)
        turn.failure_code = turn.failure_code and FailureCode(turn.failure_code)
        return turn

    def values(self) -> list[Any]:
        values = list(_turn_values(self))
        values[_PROGRESS] = PROGRESS.dump(self.progress)
        return values


@dataclass(slots=True)
class Snapshot:
    """A turn's row and its session's as they were written, and the database's clock then."""

    session: Sequence[Any]
    turn: Sequence[Any]
    xmin: int
    clock: datetime
    # Deltas are the only change that a snapshot keeps up with.
    delta_count: int
    monotonic: float = field(default_factory=time.monotonic)

    def now(self) -> datetime:
        return self.clock + timedelta(seconds=time.monotonic() - self.monotonic)

    def rows(self) -> tuple[SessionRow, TurnRow]:
        session = SessionRow.of(self.session)
        session.last_sequence += self.delta_count - session.delta_count
        session.delta_count = self.delta_count
        return session, TurnRow.of(self.turn)


@dataclass(frozen=True, slots=True)
class Wake:
    """What is needed to start or signal a turn's workflow."""

    id: str
    account_id: str
    session_id: str
    root_turn_id: str
    parent_turn_id: str | None
    model: str
    traceparent: str
    wake: int

    @classmethod
    def of(cls, turn: TurnRow) -> "Wake":
        return cls(*(getattr(turn, name) for name in WAKE_FIELDS))


SESSION_FIELDS = [column.name for column in fields(SessionRow)]
TURN_FIELDS = [column.name for column in fields(TurnRow)]
WAKE_FIELDS = [column.name for column in fields(Wake)]
SESSION_COLUMNS = ", ".join(f"s.{name}" for name in SESSION_FIELDS)
TURN_COLUMNS = ", ".join(f"t.{name}" for name in TURN_FIELDS)
WAKE_COLUMNS = ", ".join(f"t.{name}" for name in WAKE_FIELDS)
_CONTEXT, _PROGRESS = SESSION_FIELDS.index("context"), TURN_FIELDS.index("progress")
_session_values, _turn_values = attrgetter(*SESSION_FIELDS), attrgetter(*TURN_FIELDS)
