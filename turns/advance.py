"""The moves that need nothing but the database."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

from ..contracts import pb
from ..contracts.progress import PendingCall
from ..contracts.turns import End, State, Wait, WaitReason
from ..rules.moves import EndAsking, EndWaits, TakeInput, Work, next_move
from ..rules.tools import OUTCOME_UNKNOWN
from .actions import close_action
from .drafts import TurnDraft
from .endings import cancel, end_turn, release
from .history import take_input
from .model_calls import leave_line
from .tool_calls import finish_call, finish_unknown, mark

# How soon the reconciler first asks whether a running or waiting turn still has a workflow.
FIRST_CHECK = timedelta(seconds=20)
# An attempt hears by itself if its workflow closes, and its worker's peers hear if that is lost.
FIRST_CHECK_IN_ATTEMPT = timedelta(minutes=5)


def advance(turn: TurnDraft) -> Work | None:
    """Go on until there is work for the attempt, or the turn waits or has ended.

    This ends each write of an attempt, in the same commit. So input or an answer that arrives at
    any instant is either seen here, or finds the turn parked or ended and wakes or follows it.
    """
    while turn.row.state is State.RUNNING and not turn.admission.calling:
        match next_move(turn.progress, turn.now):
            case TakeInput(inputs):
                take_input(turn, inputs)
            case EndWaits(calls):
                turn.draft.for_each(calls, partial(_end_wait, turn))
            case EndAsking(action_ids):
                for action_id in action_ids:
                    close_action(turn, action_id, pb.ActionResolved(outcome="expired"))
            case Wait() | End() as outcome:
                end_attempt(turn, outcome)
            case work:
                return work
    return None


def end_attempt(turn: TurnDraft, outcome: Wait | End) -> None:
    """The attempt is over, and its workflow will hear why."""
    turn.row = turn.row._replace(attempt_open=False)
    if isinstance(outcome, End):
        end_turn(turn, outcome)
        release(turn)
    else:
        park(turn, outcome)
        mark_seen(turn)


def mark_seen(turn: TurnDraft) -> None:
    """An attempt has looked at the turn, so its wakes so far need no delivery."""
    check_time = turn.now + (FIRST_CHECK_IN_ATTEMPT if turn.row.attempt_open else FIRST_CHECK)
    turn.row = turn.row._replace(
        wake_seen=turn.row.wake, check_time=check_time, progress_time=turn.now
    )


def park(turn: TurnDraft, wait: Wait) -> None:
    turn.move(State.WAITING)
    turn.row = turn.row._replace(
        wait_reason=wait.reason, wait_until=wait.until, wait_detail=wait.detail
    )
    if wait.reason not in (WaitReason.BUDGET, WaitReason.CAPACITY):
        leave_line(turn)


def _end_wait(turn: TurnDraft, call: PendingCall) -> None:
    if call.state == "delegate":
        cancel(turn.draft.turn(call.waits_for), "it did not end in time")
    elif call.state == "job":
        mark(turn, call.call_id, "approved")
    elif call.state == "sleep":
        is_early = call.deadline and call.deadline > turn.now
        finish_call(turn, call.call_id, "Woken by new input." if is_early else "Slept.")
        turn.inbox = replace(turn.inbox, just_slept=True)
    elif close_action(turn, call.waits_for, pb.ActionResolved(outcome="expired")):
        finish_unknown(turn, call.call_id, f"It timed out. {OUTCOME_UNKNOWN}")
    else:
        result = "This expired before anyone answered it. Nothing was done."
        finish_call(turn, call.call_id, result, is_error=True)
    if call.state == "action" and turn.progress.needs.is_response and not turn.row.parent_turn_id:
        # Its caller has gone, and would not see another model call.
        turn.progress = replace(
            turn.progress, ending=End.cancelled("its caller did not answer in time")
        )
