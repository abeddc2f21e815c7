"""Recording what the model and its users said."""

from collections.abc import Sequence
from dataclasses import replace

from ..contracts import limits, messages, pb
from ..contracts.errors import FailureCode
from ..contracts.history import Step, UserMessage
from ..contracts.progress import PendingCall, PendingInput
from ..contracts.turns import End
from ..db.queries import events, history, turns
from ..db.queries.model_calls import ModelCall
from ..rules.sizes import text_bytes
from ..rules.steps import is_shown_live
from ..rules.tools import digest
from .drafts import TurnDraft


def last_text(turn: TurnDraft) -> str:
    """The newest thing that the model said in this turn."""
    position = turn.steps.last_text
    entries = [entry for entry in turn.session.entries if entry.position == position]
    if position and not entries:
        entries, _ = turn.draft.read(history.read_history, turn.session.id, position - 1, 1)
    return entries[0].item.text if entries and isinstance(entries[0].item, Step) else ""


def record_step(turn: TurnDraft, step: Step) -> None:
    """Append a step and emit its events. Each of its tool calls gets a place for its result."""
    position, session = turn.append(step), turn.session
    session.context = replace(session.context, unanswered=(0, 0), unanswered_users=())
    if step.text.strip():
        turn.steps = replace(turn.steps, last_text=position)
    pending = tuple(PendingCall(call.id, session.reserve(), digest(call)) for call in step.calls)
    turn.tools = replace(turn.tools, pending=pending)
    shown = messages.model_step(step)
    for used in shown.provider_tools:
        turn.emit(pb.Event(provider_tool_used=used))
    for message in shown.messages:
        turn.emit(pb.Event(message_completed=message))
    for call in shown.tool_calls:
        turn.emit(pb.Event(tool_called=call))


def discard_output(turn: TurnDraft, call: ModelCall, reason: str) -> None:
    """The call's deltas are void. If the caller has shown some for good, the turn fails."""
    turn.emit(pb.Event(output_discarded=pb.OutputDiscarded(model_call_id=call.id, reason=reason)))
    if kind := turn.progress.needs.live_answer:
        texts, _ = turn.draft.read(events.streamed_since, call.session_id, call.after_sequence)
        if any(is_shown_live(text, kind == "json") for text in texts.values()):
            problem = f"the answer broke off while it was streaming ({reason})"
            ending = End.failed(FailureCode.STREAM_INTERRUPTED, problem)
            turn.progress = replace(turn.progress, ending=ending)


def take_input(turn: TurnDraft, taken: Sequence[PendingInput]) -> None:
    session, ids = turn.session, tuple(pending.id for pending in taken)
    stored = turn.draft.read(turns.read_inputs, session.id, ids)
    turn.draft.write(turns.delete_inputs(session.id, ids))
    if not turn.inbox.has_taken:
        session.contexts[session.row.last_position + 1] = session.context
    _skip_unanswerable_input(turn)
    for message in map(stored.get, ids):
        assert isinstance(message, UserMessage)
        position, (first, size) = turn.append(message), session.context.unanswered
        unanswered = (first or position, size + text_bytes(message))
        users = tuple(
            filter(None, dict.fromkeys((*session.context.unanswered_users, message.user)))
        )
        session.context = replace(
            session.context, unanswered=unanswered, unanswered_users=users[:2]
        )
        # Input that an earlier turn left unanswered is a request to this one too.
        if set(users) - {turn.row.user_name}:
            turn.inbox = replace(turn.inbox, has_other_user=True)
        turn.emit(pb.Event(input_taken=messages.input_taken(message)))
    left = tuple(pending for pending in turn.inbox.pending if pending not in taken)
    turn.progress = replace(
        turn.progress,
        inbox=replace(turn.inbox, pending=left, has_taken=True),
        compacting=replace(turn.compacting, just_compacted=False),
        ending=None,
    )


def _skip_unanswerable_input(turn: TurnDraft) -> None:
    """Input of turns that fail or are cancelled piles up, and every attempt would load all of it."""
    session, last = turn.session, turn.session.row.last_position
    first, size = session.context.unanswered
    if size > limits.UNANSWERED_BYTES:
        skipped = list(session.context.skipped)
        adjoins = bool(skipped) and skipped[-1][1] == first - 1
        skipped.append((skipped.pop()[0] if adjoins else first, last))
        session.context = replace(session.context, skipped=tuple(skipped), unanswered=(0, 0))
        withheld = pb.HistoryWithheld(positions=range(first, last + 1), reason="too_large")
        turn.emit(pb.Event(history_withheld=withheld))
