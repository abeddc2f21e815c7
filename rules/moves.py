"""A turn's state machine: its legal transitions, and what it does next."""

from dataclasses import dataclass
from datetime import datetime

from ..contracts.turns import (
    End,
    PendingInput,
    Progress,
    Receipt,
    State,
    StopReason,
    Trigger,
    Wait,
    WaitReason,
)

_ENDED = {State.FAILED, State.CANCELLED}
TRANSITIONS: dict[State, set[State]] = {
    State.QUEUED: {State.RUNNING, State.WAITING, *_ENDED},
    State.RUNNING: {State.RUNNING, State.WAITING, State.COMPLETED, *_ENDED},
    State.WAITING: {State.RUNNING, State.WAITING, *_ENDED},
    State.COMPLETED: set(),
    State.FAILED: set(),
    State.CANCELLED: set(),
}

# In the order in which they explain a wait.
_WAITS = {"action": WaitReason.ACTION, "delegate": WaitReason.DELEGATE, "sleep": WaitReason.TIMER}


@dataclass(frozen=True, slots=True)
class RunTools:
    receipts: list[Receipt]


@dataclass(frozen=True, slots=True)
class EndWaits:
    """Calls whose deadline has passed, and sleeps that input has cut short."""

    receipts: list[Receipt]


@dataclass(frozen=True, slots=True)
class TakeInput:
    pass


@dataclass(frozen=True, slots=True)
class Compact:
    trigger: Trigger


@dataclass(frozen=True, slots=True)
class CallModel:
    pass


# Work needs the outside world. The other moves are made in the transaction that leads to them.
Work = RunTools | Compact | CallModel
Move = Work | EndWaits | TakeInput | Wait | End


def takeable(progress: Progress) -> list[PendingInput]:
    """The input that joins the turn at this step boundary."""
    ending = progress.ending
    if progress.receipts or progress.wrapping_up or progress.compaction == "overflow":
        return []
    if ending and ending.stop_reason is StopReason.MAINTENANCE:
        return []
    return [p for p in progress.inbox if p.priority != "later" or progress.just_slept]


def overdue(progress: Progress, now: datetime) -> list[Receipt]:
    return [
        receipt
        for receipt in progress.receipts
        if (receipt.deadline and receipt.deadline <= now)
        or (receipt.state == "sleep" and progress.is_steered)
    ]


def next_move(progress: Progress, now: datetime) -> Move:
    """This reads only what is stored, so an attempt after a crash takes a live one's path."""
    if progress.ending and progress.ending.state is not State.COMPLETED:
        return progress.ending
    if runnable := [receipt for receipt in progress.receipts if receipt.state not in _WAITS]:
        return RunTools(runnable)
    if late := overdue(progress, now):
        return EndWaits(late)
    if progress.receipts:
        return _wait_for(progress.receipts)
    if takeable(progress):
        return TakeInput()
    if progress.backoff and progress.backoff.until > now:
        return progress.backoff
    if progress.compaction:
        return Compact(progress.compaction)
    return progress.ending or CallModel()


def _wait_for(receipts: list[Receipt]) -> Wait:
    states = [receipt.state for receipt in receipts]
    present = [state for state in _WAITS if state in states]
    detail = ", ".join(
        f"{states.count(s)} {s}{'s' * (states.count(s) > 1)} pending" for s in present
    )
    until = min(receipt.deadline for receipt in receipts if receipt.deadline)
    return Wait(_WAITS[present[0]], until, detail)
