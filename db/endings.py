"""Superseding an attempt, and ending a turn. Every ending goes through `end_turn`."""

from dataclasses import replace
from functools import partial

from ..contracts import pb, telemetry
from ..contracts.history import Message, Step
from ..contracts.text import byte_size, one_line
from ..contracts.turns import End, Progress, State, StopReason, SummaryTries
from ..rules.steps import delegate_reply
from ..rules.tools import OUTCOME_UNKNOWN
from . import settlement
from .events import deltas_of_call
from .history import last_text, record_step, remove_inputs
from .lines import leave_line
from .notifications import ATTEMPTS
from .queue import add_turn, frozen_for_input, start_next
from .receipts import close_action, finish_call
from .rows import TurnRow
from .transaction import Transaction


async def supersede(
    tx: Transaction, turn: TurnRow, reason: str, outcome: settlement.CallOutcome, *, keep_text: bool
) -> None:
    """Fence the turn's attempt out, and settle the model call that it had open by estimate."""
    turn.generation += 1
    if turn.attempt_open:
        tx.after_commit(partial(tx.database.notifications.send, ATTEMPTS, turn.id))
    session, purpose = tx.session_of(turn), turn.progress.calling
    if not purpose or not session.open_call_id:
        return
    call = await settlement.find_call(tx.connection, session.open_call_id)
    texts: dict[str, list[str]] = {}
    output_bytes = 0
    for event in await deltas_of_call(tx.connection, session.id, call.after_sequence):
        output_bytes += byte_size(event.text_delta.text or event.reasoning_delta.text)
        if event.HasField("text_delta"):
            texts.setdefault(event.text_delta.message_id, []).append(event.text_delta.text)
    await settlement.settle(tx, turn, call, outcome, call.estimate(output_bytes))
    if keep_text and texts:
        said = tuple(Message(name, "".join(pieces)) for name, pieces in texts.items())
        record_step(tx, turn, Step(call.id, call.terms.model, said, interrupted=True))
    elif purpose == "step":
        discarded = pb.OutputDiscarded(model_call_id=call.id, reason=reason)
        tx.emit(turn, pb.Event(output_discarded=discarded))


async def cancel(tx: Transaction, turn: TurnRow, reason: str, *, start_next: bool = True) -> None:
    if not turn.state.is_final:
        await supersede(tx, turn, "cancelled", "cut", keep_text=True)
        tx.wake(turn)
        await end_turn(tx, turn, End.cancelled(reason), then_start_next=start_next)


async def end_turn(
    tx: Transaction, turn: TurnRow, ending: End, *, then_start_next: bool = True
) -> None:
    await _answer_open_calls(tx, turn)
    output = ending.output
    if not output and (
        ending.state is State.CANCELLED or ending.stop_reason is StopReason.AWAITING_INPUT
    ):
        output = await last_text(tx, turn)
    tx.move(turn, ending.state)
    turn.stop_reason, turn.failure_code = ending.stop_reason, ending.code
    turn.end_message, turn.output = one_line(ending.message, 1024), output.encode()
    turn.end_time, turn.progress.ending, turn.progress.summary = tx.now, None, SummaryTries()
    leave_line(tx, turn)
    reason = ending.stop_reason or ending.code or ""
    await tx.notice(turn, "turn_ended", state=turn.state, reason=reason)
    tx.after_commit(partial(telemetry.endings.add, 1, {"state": turn.state, "reason": reason}))
    if turn.parent_turn_id:
        await _reply_to_parent(tx, turn, ending, output or await last_text(tx, turn))
    await _pass_input_on(tx, turn)
    session = tx.session_of(turn)
    if turn.id in session.queue:
        session.queue.remove(turn.id)
    # A cancelled attempt keeps the session until it has stopped or timed out.
    if session.active_turn_id == turn.id and not turn.attempt_open:
        session.active_turn_id = None
    if then_start_next:
        await start_next(tx, session)


async def release(tx: Transaction, turn: TurnRow) -> None:
    """No attempt of this ended turn runs any more, and its workflow needs nothing."""
    turn.attempt_open, turn.wake_seen, turn.check_time = False, turn.wake, None
    session = tx.session_of(turn)
    if session.active_turn_id == turn.id:
        session.active_turn_id = None
        await start_next(tx, session)


async def _answer_open_calls(tx: Transaction, turn: TurnRow) -> None:
    # Last first, so that no queued delegate is started by the end of the one before it.
    for receipt in reversed(list(turn.progress.receipts)):
        if receipt.state == "delegate":
            await cancel(tx, await tx.turn(receipt.waits_for), "its parent turn ended")
    for receipt in list(turn.progress.receipts):
        has_begun = receipt.state == "started"
        if receipt.state == "action":
            has_begun = await close_action(tx, turn, receipt, pb.ActionResolved(outcome="closed"))
        result = OUTCOME_UNKNOWN if has_begun else "Not completed: the turn ended."
        finish_call(tx, turn, receipt.call_id, result, is_error=True)


async def _reply_to_parent(tx: Transaction, child: TurnRow, ending: End, output: str) -> None:
    assert child.parent_turn_id
    parent = await tx.turn(child.parent_turn_id)
    [receipt] = [r for r in parent.progress.receipts if r.waits_for == child.id]
    reply, is_error = delegate_reply(ending, output)
    finish_call(tx, parent, receipt.call_id, reply, is_error=is_error)
    tx.wake(parent)


async def _pass_input_on(tx: Transaction, turn: TurnRow) -> None:
    """Steering that the turn did not take becomes the next turn."""
    inbox, turn.progress.inbox = turn.progress.inbox, []
    session = tx.session_of(turn)
    passed = [pending for pending in inbox if not pending.own and not session.delete_time]
    if dropped := [pending.id for pending in inbox if pending not in passed]:
        await remove_inputs(tx, session.id, dropped)
    if passed:
        frozen = await frozen_for_input(tx, turn, passed[-1].id)
        progress = Progress(inbox=[replace(p, priority="next") for p in passed])
        await add_turn(tx, session, frozen, progress, passed[0].user, first_in_line=True)
