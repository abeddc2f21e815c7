"""The moves that need nothing but the database."""

from datetime import timedelta

from ..contracts import pb
from ..contracts.turns import End, Receipt, State, Wait, WaitReason
from ..rules.moves import EndWaits, TakeInput, Work, next_move
from ..rules.tools import OUTCOME_UNKNOWN
from .endings import cancel, end_turn, release
from .history import take_input
from .lines import leave_line
from .receipts import close_action, finish_call, finish_unknown
from .rows import TurnRow
from .transaction import Transaction

# How soon the reconciler first asks whether a running or waiting turn still has a workflow.
FIRST_CHECK = timedelta(seconds=20)


async def advance(tx: Transaction, turn: TurnRow) -> Work | None:
    """Go on until there is work for the attempt, or the turn waits or has ended.

    This ends each write of an attempt, under its lock. So input or an answer that arrives at any
    instant is either seen here, or finds the turn parked or ended and wakes or follows it.
    """
    while turn.state is State.RUNNING and not turn.progress.calling:
        match next_move(turn.progress, tx.now):
            case TakeInput():
                await take_input(tx, turn)
            case EndWaits(receipts):
                for receipt in receipts:
                    await _end_wait(tx, turn, receipt)
            case Wait() | End() as outcome:
                await settle(tx, turn, outcome)
            case work:
                return work
    return None


async def settle(tx: Transaction, turn: TurnRow, outcome: Wait | End) -> None:
    """The attempt is over, and its workflow will hear why."""
    turn.attempt_open = False
    if isinstance(outcome, End):
        await end_turn(tx, turn, outcome)
        await release(tx, turn)
    else:
        park(tx, turn, outcome)
        turn.wake_seen = turn.wake
        turn.check_time = tx.now + FIRST_CHECK
        turn.progress_time = tx.now


def park(tx: Transaction, turn: TurnRow, wait: Wait) -> None:
    tx.move(turn, State.WAITING)
    turn.wait_reason, turn.wait_until, turn.wait_detail = wait.reason, wait.until, wait.detail
    if wait.reason not in (WaitReason.BUDGET, WaitReason.CAPACITY):
        leave_line(tx, turn)


async def _end_wait(tx: Transaction, turn: TurnRow, receipt: Receipt) -> None:
    if receipt.state == "delegate":
        await cancel(tx, await tx.turn(receipt.waits_for), "it did not end in time")
    elif receipt.state == "action":
        if await close_action(tx, turn, receipt, pb.ActionResolved(outcome="expired")):
            finish_unknown(tx, turn, receipt.call_id, f"It timed out. {OUTCOME_UNKNOWN}")
        else:
            result = "This expired before anyone answered it. Nothing was done."
            finish_call(tx, turn, receipt.call_id, result, is_error=True)
    else:
        is_early = receipt.deadline and receipt.deadline > tx.now
        finish_call(tx, turn, receipt.call_id, "Woken by new input." if is_early else "Slept.")
        turn.progress.just_slept = True
