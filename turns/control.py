"""What callers do to turns: start, steer, compact, pause and resume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from ..billing.limits import set_ceiling
from ..contracts import limits, pb
from ..contracts.errors import OverLimit, WrongState
from ..contracts.history import UserMessage
from ..contracts.progress import Admission, Inbox, Needs, PendingInput, Progress
from ..contracts.turns import (
    End,
    Priority,
    State,
    StopReason,
    TurnSetup,
    TurnTerms,
    Wait,
    WaitReason,
)
from ..db.queries import sessions, turns
from ..db.queries.requests import Result
from ..rules.sizes import text_bytes
from .advance import park
from .drafts import SessionDraft, TurnDraft
from .endings import cancel, supersede
from .queue import add_turn, start_next, unfinished_turn

# Given the session's agent, and whether a title is wanted. It may refuse the request.
TermsFor = Callable[[pb.Agent, bool], TurnTerms]


@dataclass(frozen=True, slots=True)
class NewInput:
    message: UserMessage
    if_busy: pb.IfBusy.ValueType = pb.IF_BUSY_UNSPECIFIED
    priority: Priority = "next"
    max_cost_micros: int | None = None
    fails_if_over_budget: bool = False


def start_turn(
    session: SessionDraft, new: NewInput, terms_for: TermsFor, max_waiting: int
) -> Result:
    """`max_waiting` bounds both the session's queue and a turn's waiting input."""
    require_root(session)
    after_sequence, busy = session.row.last_sequence, unfinished_turn(session)
    if busy and new.if_busy == pb.IF_BUSY_REJECT:
        raise WrongState(f"session {session.id} is busy with turn {busy.id}")
    setup = _setup(session, terms_for)
    if busy and new.if_busy == pb.IF_BUSY_STEER:
        turn = _steer(busy, new, setup, max_waiting)
    elif len(session.row.queue) >= max_waiting:
        raise OverLimit(f"session {session.id} already has {max_waiting} turns queued")
    else:
        turn = enqueue(session, new, setup, busy)
    return {
        "session_id": session.id,
        "turn_id": turn.id,
        "input_id": new.message.input_id,
        "after_sequence": after_sequence,
    }


def require_root(session: SessionDraft) -> None:
    if session.row.root_id != session.id:
        raise WrongState(f"session {session.id} is a delegate's: only its parent gives it turns")


def _setup(session: SessionDraft, terms_for: TermsFor) -> TurnSetup:
    stored = session.draft.read(sessions.read_agent, session.id)
    agent = pb.Agent.FromString(stored.agent)
    terms = terms_for(agent, session.row.wants_title)
    return TurnSetup(agent, replace(terms, agent_name=stored.name, agent_version=stored.version))


def enqueue(
    session: SessionDraft, new: NewInput, setup: TurnSetup, busy: TurnDraft | None = None
) -> TurnDraft:
    message, interrupts = new.message, new.if_busy == pb.IF_BUSY_INTERRUPT
    carried = _interrupt(busy) if busy and interrupts else ()
    if busy and not interrupts and (due := busy.row.check_time):
        # If that turn's workflow has been terminated, someone now waits for it to be noticed.
        busy.row = busy.row._replace(check_time=min(due, busy.now + timedelta(seconds=1)))
    inbox = with_own_input(session, Inbox(carried), [message])
    progress = Progress(inbox, needs=Needs(fails_if_over_budget=new.fails_if_over_budget))
    turn = add_turn(session, setup, progress, message.user, goes_first=interrupts)
    start_next(session)
    if new.max_cost_micros is not None:
        set_ceiling(session.draft, turn.row.account_id, "turn", turn.id, new.max_cost_micros)
    return turn


def with_own_input(session: SessionDraft, inbox: Inbox, messages: Sequence[UserMessage]) -> Inbox:
    """Store input that is for this inbox's turn alone, and is dropped if the turn ends first."""
    own = (PendingInput(m.input_id, m.user, "next", True, text_bytes(m)) for m in messages)
    session.draft.write(*(turns.insert_input(session.id, message) for message in messages))
    return _checked(replace(inbox, pending=(*inbox.pending, *own)))


def _interrupt(turn: TurnDraft) -> tuple[PendingInput, ...]:
    """Cancel the turn. What it had yet to take goes to the new one, in the order of sending."""
    pending = turn.inbox.pending
    turn.inbox = replace(turn.inbox, pending=tuple(p for p in pending if p.priority == "later"))
    cancel(turn, "interrupted by new input", then_start_next=False)
    return tuple(p for p in pending if p.priority != "later")


def _steer(turn: TurnDraft, new: NewInput, setup: TurnSetup, max_waiting: int) -> TurnDraft:
    if len(turn.inbox.pending) >= max_waiting:
        raise OverLimit(f"turn {turn.id} already has {max_waiting} inputs waiting")
    message = new.message
    steering = PendingInput(
        message.input_id, message.user, new.priority, False, text_bytes(message)
    )
    turn.inbox = _checked(replace(turn.inbox, pending=(*turn.inbox.pending, steering)))
    turn.draft.write(turns.insert_input(turn.session.id, message, setup))
    if new.priority == "now" and turn.admission.calling == "step" and not turn.steps.wrapping_up:
        supersede(turn, "steered", "cut", keep_text=True)
    if new.priority != "later":
        turn.wake()
    return turn


def _checked(inbox: Inbox) -> Inbox:
    """A turn takes all of its waiting input at once."""
    if sum(pending.text_bytes for pending in inbox.pending) > limits.STEERING_BYTES:
        raise OverLimit(f"more than {limits.STEERING_BYTES} bytes of input would wait for one turn")
    return inbox


def request_compaction(session: SessionDraft, terms_for: TermsFor) -> Result:
    """An idle session gets a turn that does nothing else."""
    require_root(session)
    if not (turn := unfinished_turn(session)):
        ending = End.completed(StopReason.MAINTENANCE)
        progress = Progress(admission=Admission(is_counted=True), ending=ending)
        turn = add_turn(session, _setup(session, terms_for), progress, "")
        start_next(session)
    turn.compacting = replace(turn.compacting, trigger=turn.compacting.trigger or "request")
    return {"session_id": session.id, "turn_id": turn.id}


def cancel_turn(turn: TurnDraft, reason: str) -> pb.Turn:
    cancel(turn, reason)
    return turn.message()


def _with_delegates(turn: TurnDraft, decide: Callable[[TurnDraft], None]) -> None:
    """Decide on the turn and on its delegates at all levels, leaving out those that are queued."""
    children = [call.waits_for for call in turn.tools.pending if call.state == "delegate"]
    if turn.session.row.active_turn_id == turn.id:
        decide(turn)
    turn.draft.for_each(children, lambda child: _with_delegates(turn.draft.turn(child), decide))


def pause_turn(turn: TurnDraft, seconds: float) -> pb.Turn:
    if turn.row.state.is_final or turn.session.row.active_turn_id != turn.id:
        raise WrongState(f"turn {turn.id} is {turn.row.state}, and cannot be paused")
    wait = Wait(WaitReason.PAUSED, turn.now + timedelta(seconds=seconds), "until ResumeTurn")

    def pause(member: TurnDraft) -> None:
        if member.row.wait_reason is not WaitReason.PAUSED:
            supersede(member, "paused", "cut", keep_text=False)
            member.admission = replace(member.admission, refused=None)
            park(member, wait)
            member.wake()

    _with_delegates(turn, pause)
    return turn.message()


def resume_turn(turn: TurnDraft) -> pb.Turn:
    if turn.row.state.is_final:
        raise WrongState(f"turn {turn.id} is {turn.row.state}, and cannot be resumed")

    def resume(member: TurnDraft) -> None:
        if member.row.wait_reason is WaitReason.PAUSED:
            member.move(State.RUNNING)
            member.row = member.row._replace(progress_time=member.now)
            member.wake()

    _with_delegates(turn, resume)
    return turn.message()
