"""Deciding: a pure function from a frozen snapshot to the changes that should be committed.

A decision is a plain function that edits drafts of turns and sessions. It cannot do I/O, and it
takes its time, ids and random numbers from the snapshot. `decide` runs it, and compares the drafts
with the snapshot. So a decision can be run again at any time, and tested without a database.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Generic, NamedTuple, TypeVar

from ..contracts import pb
from ..contracts.history import Entry, Item
from ..contracts.progress import (
    Admission,
    Compacting,
    ContextState,
    Credentials,
    Inbox,
    Losses,
    Progress,
    Retries,
    Steps,
    SummaryTries,
    Tools,
)
from ..contracts.turns import State, TurnSetup
from ..db.changes import Changes, Draft, Unread
from ..db.effects import Notify, Wake
from ..db.notifications import EVENTS
from ..db.queries import actions, artifacts, events, history, sessions, turns
from ..db.rows import SessionRow, TurnRow
from ..db.snapshots import Read, Snapshot, lock_session, lock_turn
from ..rules.funds import Funds
from ..rules.moves import TRANSITIONS
from ..rules.sizes import artifacts_in
from .views import turn_changed, turn_message

T = TypeVar("T")
# How long a wake may take to arrive before the reconciler repeats it.
WAKE_GRACE = timedelta(seconds=3)


class _Field(Generic[T]):
    """A field of the frozen value in `holder`. Assigning to it replaces that value."""

    def __init__(self, holder: str) -> None:
        self._holder = holder

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, draft: object, _owner: type) -> T:
        value: T = getattr(getattr(draft, self._holder), self._name)
        return value

    def __set__(self, draft: object, value: T) -> None:
        old, changes = getattr(draft, self._holder), {self._name: value}
        new = old._replace(**changes) if self._holder == "row" else replace(old, **changes)
        setattr(draft, self._holder, new)


class SessionDraft:
    """A session as the decision has changed it so far. `before` is None for a new one."""

    context = _Field[ContextState]("row")

    def __init__(self, draft: "TreeDraft", row: SessionRow, before: SessionRow | None) -> None:
        self.draft, self.id, self.row, self.before = draft, row.id, row, before
        self.events: list[events.NewEvent] = []
        self.entries: list[Entry] = []
        # For the first item of a turn, by its position: the context as it was before.
        self.contexts: dict[int, ContextState] = {}
        # New values for columns that the row leaves out, such as the agent.
        self.columns: dict[str, object] = {}
        # Who has a part in it, and so has it erased. A trigger adds those who send input.
        self.users: set[str] = set()

    def emit(self, event: pb.Event, turn_id: str = "", generation: int = 0) -> None:
        self.row = self.row._replace(last_sequence=(sequence := self.row.last_sequence + 1))
        is_delta = event.WhichOneof("kind") in ("text_delta", "reasoning_delta")
        body = event.SerializeToString()
        self.events.append(events.NewEvent(sequence, turn_id, generation, is_delta, body))

    def reserve(self) -> int:
        """The next position in history."""
        self.row = self.row._replace(last_position=self.row.last_position + 1)
        return self.row.last_position


class TurnDraft:
    """A turn as the decision has changed it so far. Change it by assigning new frozen values."""

    progress = _Field[Progress]("row")
    inbox = _Field[Inbox]("progress")
    tools = _Field[Tools]("progress")
    credentials = _Field[Credentials]("progress")
    steps = _Field[Steps]("progress")
    compacting = _Field[Compacting]("progress")
    admission = _Field[Admission]("progress")
    losses = _Field[Losses]("progress")
    retries = _Field[Retries]("progress")
    summary = _Field[SummaryTries]("progress")

    def __init__(self, session: SessionDraft, row: TurnRow, before: TurnRow | TurnSetup) -> None:
        """`before` is the stored row, or for a new turn, what it will run with."""
        self.draft, self.session, self.id, self.row = session.draft, session, row.id, row
        self.before, self.now = before, session.draft.now

    def emit(self, event: pb.Event) -> None:
        self.session.emit(event, self.id, self.row.generation)

    def append(self, item: Item, reserved: int | None = None) -> int:
        """Add an item to history, and return its position."""
        position = reserved or self.session.reserve()
        self.session.entries.append(Entry(position, self.id, item))
        if any(artifact.can_be_paged for artifact in artifacts_in(item)):
            self.session.context = replace(self.session.context, has_stored_output=True)
        return position

    def move(self, state: State) -> None:
        if state not in TRANSITIONS[self.row.state]:
            raise AssertionError(f"{self.id} cannot go from {self.row.state} to {state}")
        self.row = self.row._replace(state=state, wait_reason=None, wait_detail="", wait_until=None)
        self.announce()

    def announce(self) -> None:
        """Emit `turn_changed` once the decision is complete, with the turn as it is then."""
        self.draft.announced[self.id] = self

    def wake(self) -> None:
        """Something that the turn may wait for has changed. A turn that is still queued ignores it."""
        if self.row.wake or self.session.row.active_turn_id == self.id:
            self.row = self.row._replace(wake=self.row.wake + 1, check_time=self.now + WAKE_GRACE)
            self.draft.woken[self.id] = self

    def message(self) -> pb.Turn:
        """The turn as the API would show it after this commit."""
        row, edited = self.row, self.draft.actions
        shown = [a for a in edited.values() if a and self.id in (a.turn_id, row.root_turn_id)]
        if unedited := row.open_actions - len(shown):
            shown += self.draft.read(
                actions.pending, row.root_turn_id, self.id, unedited, (*edited,)
            )
        return turn_message(row, sorted(shown, key=lambda action: action.id))


class TreeDraft(Draft):
    """The sessions and turns that a decision has looked at. All belong to one root session."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self.sessions: dict[str, SessionDraft] = {}
        self.turns: dict[str, TurnDraft] = {}
        self.announced: dict[str, TurnDraft] = {}
        self.woken: dict[str, TurnDraft] = {}
        # The actions that the decision has opened or changed, with None for those it has closed.
        self.actions: dict[str, pb.Action | None] = {}
        self._include(snapshot)

    def _include(self, snapshot: Snapshot) -> None:
        if (session := snapshot.session) and session.id not in self.sessions:
            self.sessions[session.id] = SessionDraft(self, session, session)
        if turn := snapshot.turn:
            self.turns[turn.id] = TurnDraft(self.sessions[turn.session_id], turn, turn)

    def session(self, session_id: str) -> SessionDraft:
        if session_id not in self.sessions:
            self._include(self.read(lock_session, session_id))
        return self.sessions[session_id]

    def turn(self, turn_id: str) -> TurnDraft:
        if turn_id not in self.turns:
            self._include(self.read(lock_turn, turn_id))
        return self.turns[turn_id]

    def add_session(self, row: SessionRow) -> SessionDraft:
        return self.sessions.setdefault(row.id, SessionDraft(self, row, None))

    def add_turn(self, row: TurnRow, setup: TurnSetup) -> TurnDraft:
        return self.turns.setdefault(row.id, TurnDraft(self.session(row.session_id), row, setup))

    def changes(self) -> Changes:
        self.for_each(self.announced.values(), _emit_turn_changed)
        changed = [turn for turn in self.turns.values() if turn.row != turn.before]
        with_changed_turns = {turn.session.id for turn in changed}
        for session in self.sessions.values():
            if session.row != session.before or session.columns or session.id in with_changed_turns:
                self._write_session(session)
        # A session has one turn that runs or waits, so the one that ends is written first.
        for turn in sorted(changed, key=lambda turn: not turn.row.state.is_final):
            if isinstance(turn.before, TurnRow):
                self.write(turns.update(turn.row, turn.before))
            else:
                self.write(turns.insert(turn.row, turn.before))
        for row in (turn.row for turn in self.woken.values()):
            # An open attempt needs no signal: it or its successor will find the change.
            if row.wake > row.wake_seen and not row.attempt_open:
                self.after_commit(Wake(**{name: getattr(row, name) for name in Wake._fields}))
        return super().changes()

    def _write_session(self, session: SessionDraft) -> None:
        row = session.row = session.row._replace(version=session.row.version + 1)
        if session.before:
            self.write(sessions.update(row, session.before, **session.columns))
        else:
            self.write_first(sessions.insert(row, **session.columns))
        if users := session.users - {""}:
            self.write(sessions.add_users(row, users))
        if session.entries:
            self.write(history.append(row.id, session.entries, self.now, session.contexts))
            # Input and results can name an artifact of another session.
            shown = [each for entry in session.entries for each in artifacts_in(entry.item)]
            if ids := {artifact_id for each in shown for artifact_id in (each.id, each.text_id)}:
                self.write(artifacts.share(row.account_id, row.root_id, ids))
        if session.events:
            self.write(events.append(row.id, session.events))
            self.after_commit(Notify(EVENTS, row.id))


def _emit_turn_changed(turn: TurnDraft) -> None:
    turn.emit(turn_changed(turn.message()))
    if turn.row.state.is_final:
        turn.row = turn.row._replace(end_sequence=turn.session.row.last_sequence)


class Decided(NamedTuple, Generic[T]):
    result: T
    changes: Changes
    # The snapshot's own rows once the changes are committed, and what that session's history gains.
    turn: TurnRow | None
    session: SessionRow | None
    entries: tuple[Entry, ...]
    funds: Funds | None


@dataclass(frozen=True, slots=True)
class Undecided:
    """The decision needs a snapshot that is locked, and that has these facts."""

    reads: tuple[Read, ...]


def decide(snapshot: Snapshot, decision: Callable[[TreeDraft], T]) -> Decided[T] | Undecided:
    draft = TreeDraft(snapshot)
    try:
        result, changes = decision(draft), draft.changes()
        if not snapshot.session:
            return Decided(result, changes, None, None, (), None)
        session, turn = (
            draft.session(snapshot.session.id),
            snapshot.turn and draft.turn(snapshot.turn.id).row,
        )
        return Decided(result, changes, turn, session.row, tuple(session.entries), draft.seen_funds)
    except Unread as unread:
        return Undecided(unread.reads)
    finally:
        # The drafts refer to each other, and would otherwise wait for the garbage collector.
        vars(draft).clear()
