"""Superseding an attempt, and ending a turn. Every ending goes through `end_turn`."""

from collections.abc import Sequence
from dataclasses import replace

from ..billing.settlement import CallOutcome, estimate
from ..contracts import pb, telemetry
from ..contracts.history import Message, Step
from ..contracts.progress import Inbox, Progress, SummaryTries
from ..contracts.text import one_line
from ..contracts.turns import End, State, StopReason
from ..db.effects import Measure, Notify
from ..db.notifications import ATTEMPTS
from ..db.queries import events, turns
from ..rules.steps import delegate_reply
from ..rules.tools import NOT_COMPLETED, OUTCOME_UNKNOWN
from .actions import close_action
from .drafts import TreeDraft, TurnDraft
from .history import discard_output, last_text, record_step
from .model_calls import close_call, find_open_call, leave_line
from .notices import add_notice
from .queue import add_turn, start_next
from .tool_calls import finish_call


def supersede(turn: TurnDraft, reason: str, outcome: CallOutcome, *, keep_text: bool) -> None:
    """Fence the turn's attempt out, and settle the model call that it had open by estimate."""
    turn.row = turn.row._replace(generation=turn.row.generation + 1)
    if turn.row.attempt_open:
        turn.draft.after_commit(Notify(ATTEMPTS, turn.id))
    purpose, call_id = turn.admission.calling, turn.session.row.open_call_id
    if not (purpose and call_id and (call := find_open_call(turn, call_id))):
        return
    # A session has one streaming call at a time, so every delta since its admission is this one's.
    texts, size = turn.draft.read(events.streamed_since, call.session_id, call.after_sequence)
    close_call(turn, call, outcome, estimate(call, size))
    if keep_text and texts:
        said = tuple(Message(message_id, text) for message_id, text in texts.items())
        record_step(turn, Step(call.id, call.terms.model, said, interrupted=True))
    elif purpose == "step":
        discard_output(turn, call, reason)


def cancel(turn: TurnDraft, reason: str, *, then_start_next: bool = True) -> None:
    if not turn.row.state.is_final:
        supersede(turn, "cancelled", "cut", keep_text=True)
        turn.wake()
        end_turn(turn, End.cancelled(reason), then_start_next=then_start_next)


def end_turn(turn: TurnDraft, ending: End, *, then_start_next: bool = True) -> None:
    _answer_pending_calls(turn)
    ends_early = ending.state is State.CANCELLED or ending.stop_reason is StopReason.AWAITING_INPUT
    output = ending.output or (last_text(turn) if ends_early else "")
    turn.move(ending.state)
    turn.row = turn.row._replace(
        stop_reason=ending.stop_reason,
        failure_code=ending.code,
        end_message=one_line(ending.message, 1024),
        output=output.encode(),
        end_time=turn.now,
        progress=replace(
            turn.progress, ending=None, summary=SummaryTries(), shortfall=ending.shortfall
        ),
    )
    leave_line(turn)
    labels = {"state": ending.state, "reason": ending.stop_reason or ending.code or ""}
    add_notice(turn, "turn_ended", **labels)
    turn.draft.after_commit(Measure(telemetry.endings.add, labels))
    if parent_id := turn.row.parent_turn_id:
        _reply_to_parent(turn.draft.turn(parent_id), turn.id, ending, output or last_text(turn))
    _pass_input_on(turn)
    session, row = turn.session, turn.session.row
    # A cancelled attempt keeps the session until it has stopped or timed out.
    is_free = row.active_turn_id == turn.id and not turn.row.attempt_open
    queue = tuple(queued for queued in row.queue if queued != turn.id)
    session.row = row._replace(queue=queue, active_turn_id=None if is_free else row.active_turn_id)
    if then_start_next:
        start_next(session)


def release(turn: TurnDraft) -> None:
    """No attempt of this ended turn runs any more, and its workflow needs nothing."""
    turn.row = turn.row._replace(attempt_open=False, wake_seen=turn.row.wake, check_time=None)
    if (session := turn.session).row.active_turn_id == turn.id:
        session.row = session.row._replace(active_turn_id=None)
        start_next(session)


def cancel_all(draft: TreeDraft, turn_ids: Sequence[str], reason: str) -> None:
    """Give the turns oldest first. The last goes first, so none is started by the end of another."""
    draft.for_each(reversed(turn_ids), lambda turn_id: cancel(draft.turn(turn_id), reason))


def _answer_pending_calls(turn: TurnDraft) -> None:
    delegates = [call.waits_for for call in turn.tools.pending if call.state == "delegate"]
    cancel_all(turn.draft, delegates, "its parent turn ended")
    for action_id in turn.credentials.asked:
        close_action(turn, action_id, pb.ActionResolved(outcome="closed"))
    for call in turn.tools.pending:
        has_begun = call.state == "started" or call.job is not None
        if call.state == "action":
            has_begun |= close_action(turn, call.waits_for, pb.ActionResolved(outcome="closed"))
        result = OUTCOME_UNKNOWN if has_begun else NOT_COMPLETED
        finish_call(turn, call.call_id, result, is_error=True, is_unknown=has_begun)


def _reply_to_parent(parent: TurnDraft, child_id: str, ending: End, output: str) -> None:
    [call] = [call for call in parent.tools.pending if call.waits_for == child_id]
    reply, is_error = delegate_reply(ending, output)
    finish_call(parent, call.call_id, reply, is_error=is_error)
    if ending.shortfall and parent.progress.needs.fails_if_over_budget:
        parent.progress = replace(parent.progress, ending=parent.progress.ending or ending)
    parent.wake()


def _pass_input_on(turn: TurnDraft) -> None:
    """Steering that the turn did not take becomes the next turn."""
    session, left = turn.session, turn.inbox.pending
    turn.inbox = replace(turn.inbox, pending=())
    passed = [pending for pending in left if not pending.own and not session.row.delete_time]
    if dropped := [pending.id for pending in left if pending not in passed]:
        turn.draft.write(turns.delete_inputs(session.id, dropped))
    if passed:
        setup = turn.draft.read(turns.read_setup_of_input, turn.id, passed[-1].id)
        inbox = Inbox(tuple(replace(pending, priority="next") for pending in passed))
        add_turn(session, setup, Progress(inbox), passed[0].user, goes_first=True)
