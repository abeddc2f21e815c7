"""The rows of sessions and turns, as frozen values. Each field is the column of its name.

They are named tuples because a step copies them dozens of times, which is slow for a dataclass.
"""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

import sqlalchemy as sa
from asyncpg import Record

from ..contracts.errors import FailureCode
from ..contracts.progress import ContextState, Progress
from ..contracts.turns import State, StopReason, WaitReason
from . import schema
from .formats import CONTEXT, PROGRESS, Json

Row = TypeVar("Row", bound=NamedTuple)
SCOPES = ("account", "workspace", "user", "session", "turn")


class SessionRow(NamedTuple):
    id: str
    account_id: str
    root_id: str
    workspace: str
    delegate_name: str | None = None
    delete_time: datetime | None = None
    context: ContextState = ContextState()
    # Raised by every commit that changes the session or one of its turns, but not by deltas.
    version: int = 0
    wants_title: bool = False
    # Stays set after a cancel, until the cancelled attempt has stopped.
    active_turn_id: str | None = None
    queue: tuple[str, ...] = ()
    last_sequence: int = 0
    last_position: int = 0
    # The active turn's model call in flight.
    open_call_id: str | None = None
    charged_micros: int = 0
    idle_since: datetime | None = None


class TurnRow(NamedTuple):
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
    progress: Progress
    progress_time: datetime
    agent_version: int = 0
    state: State = State.QUEUED
    generation: int = 0
    # Of the last fenced write, so that an attempt can tell whether one without an answer committed.
    write_id: int = 0
    charged_micros: int = 0
    open_actions: int = 0
    wait_reason: WaitReason | None = None
    wait_detail: str = ""
    wait_until: datetime | None = None
    wait_line: str | None = None
    wait_since: datetime | None = None
    # The newest activity that claimed the turn, and whether that may still be running.
    attempt_time: datetime | None = None
    attempt_number: int = 0
    attempt_open: bool = False
    worker_id: str | None = None
    # How often the turn has been woken, and how many of those wakes an attempt has seen.
    wake: int = 0
    wake_seen: int = 0
    # When the reconciler next looks at the turn's workflow.
    check_time: datetime | None = None
    stop_reason: StopReason | None = None
    failure_code: FailureCode | None = None
    end_message: str = ""
    output: bytes = b""
    end_time: datetime | None = None
    end_sequence: int | None = None


def subjects_of(turn: TurnRow, session: SessionRow) -> dict[str, str]:
    """For each scope of limits, whose limits a turn's calls count against."""
    whose = ("", session.workspace, turn.user_name, session.root_id, turn.root_turn_id)
    return dict(zip(SCOPES, whose, strict=True))


class RowFormat(Generic[Row]):
    """Moves a row to and from the columns of the same names. `types` convert what is read."""

    def __init__(
        self,
        kind: Any,
        table: sa.Table,
        json: Mapping[str, Json[Any]],
        **types: Callable[[Any], object],
    ) -> None:
        self._kind: Callable[..., Row] = kind
        self._json = json
        self._loaders = {name: format.load for name, format in json.items()} | types
        self._labels = {name: f"{table.name}_{name}" for name in kind._fields}
        self.columns = [table.c[name].label(label) for name, label in self._labels.items()]

    def load(self, record: Record) -> Row:
        values = {name: record[label] for name, label in self._labels.items()}
        for name, load in self._loaders.items():
            if values[name] is not None:
                values[name] = load(values[name])
        return self._kind(**values)

    def dump(self, row: Row, before: Row | None = None) -> dict[str, object]:
        """With `before`, only the columns that differ from it."""
        values = row._asdict()
        if before:
            pairs = zip(row._fields, row, before, strict=True)
            values = {name: new for name, new, old in pairs if new is not old and new != old}
        for name in self._json.keys() & values:
            values[name] = self._json[name].dump(values[name])
        return values


SESSION = RowFormat[SessionRow](SessionRow, schema.sessions, {"context": CONTEXT}, queue=tuple)
TURN = RowFormat[TurnRow](
    TurnRow,
    schema.turns,
    {"progress": PROGRESS},
    state=State,
    wait_reason=WaitReason,
    stop_reason=StopReason,
    failure_code=FailureCode,
)
