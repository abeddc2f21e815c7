"""A turn's state machine: its legal transitions, and what it does next.

A turn is queued until an attempt claims it. While it runs, `next_move` picks one move at a time
from its stored progress. It waits whenever it can do nothing by itself, and it ends exactly once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from ..contracts.progress import PendingCall, PendingInput, Progress
from ..contracts.turns import End, State, StopReason, Trigger, Wait, WaitReason

_ENDED = {State.FAILED, State.CANCELLED}
TRANSITIONS: dict[State, set[State]] = {
    State.QUEUED: {State.RUNNING, State.WAITING, *_ENDED},
    State.RUNNING: {State.RUNNING, State.WAITING, State.COMPLETED, *_ENDED},
    State.WAITING: {State.RUNNING, State.WAITING, *_ENDED},
    State.COMPLETED: set(),
    State.FAILED: set(),
    State.CANCELLED: set(),
}

# The states in which a tool call makes its turn wait. The first that is present names the wait.
_WAITS = {
    "action": WaitReason.ACTION,
    "delegate": WaitReason.DELEGATE,
    "job": WaitReason.JOB,
    "sleep": WaitReason.TIMER,
}


@dataclass(frozen=True, slots=True)
class RunTools:
    calls: Sequence[PendingCall]


@dataclass(frozen=True, slots=True)
class EndWaits:
    """Calls whose deadline has passed, and sleeps that input has cut short."""

    calls: Sequence[PendingCall]


@dataclass(frozen=True, slots=True)
class EndAsking:
    """Actions for MCP servers' credentials whose deadline has passed."""

    action_ids: Sequence[str]


@dataclass(frozen=True, slots=True)
class TakeInput:
    inputs: Sequence[PendingInput]


@dataclass(frozen=True, slots=True)
class CheckInput:
    """Input that the `before_turn` hooks must see before it is taken."""

    input_id: str


@dataclass(frozen=True, slots=True)
class Compact:
    trigger: Trigger


@dataclass(frozen=True, slots=True)
class CallModel:
    pass


# Work needs the outside world. The other moves are made in the commit that leads to them.
Work = CheckInput | RunTools | Compact | CallModel
Move = Work | EndWaits | EndAsking | TakeInput | Wait | End


def next_move(progress: Progress, now: datetime) -> Move:
    """This reads only what is stored, so an attempt after a crash takes a live one's path."""
    calls = progress.tools.pending
    if progress.ending and progress.ending.state is not State.COMPLETED:
        return _finish_paid_calls(progress, now) or progress.ending
    if progress.credentials.asked:
        return _wait_for_credentials(progress, now)
    if runnable := [call for call in calls if call.state not in (*_WAITS, "deferred")]:
        return RunTools(runnable)
    # Before waits end, so that input which is refused wakes no sleep.
    if unchecked := [
        p for p in progress.inbox.pending if progress.inbox.is_screened and not p.is_checked
    ]:
        return CheckInput(unchecked[0].id)
    if late := _overdue(progress, now):
        return EndWaits(late)
    if waiting := [call for call in calls if call.state in _WAITS]:
        return _wait_for(waiting)
    if calls:
        # One at a time, so that if it still cannot be afforded, the turn has nothing else to do.
        return RunTools(calls[:1])
    if inputs := _takeable(progress):
        return TakeInput(inputs)
    if progress.backoff and progress.backoff.until > now:
        return progress.backoff
    if trigger := progress.compacting.trigger:
        return Compact(trigger)
    return progress.ending or CallModel()


def _finish_paid_calls(progress: Progress, now: datetime) -> Move | None:
    """Lack of money is no reason to cut off a call, or its job, that has been paid for."""
    if not (progress.ending and progress.ending.shortfall):
        return None
    paid = [call for call in progress.tools.pending if call.state == "started" or call.job]
    if runnable := [call for call in paid if call.state not in _WAITS]:
        return RunTools(runnable)
    if late := [call for call in _overdue(progress, now) if call in paid]:
        return EndWaits(late)
    return _wait_for(paid) if paid else None


def _wait_for_credentials(progress: Progress, now: datetime) -> Move:
    asked = progress.credentials.asked
    if expired := [action_id for action_id, deadline in asked.items() if deadline <= now]:
        return EndAsking(expired)
    if late := [call for call in progress.tools.pending if call.deadline and call.deadline <= now]:
        return EndWaits(late)
    deadlines = [call.deadline for call in progress.tools.pending if call.deadline]
    detail = f"{len(asked)} credential{'s' * (len(asked) > 1)} pending"
    return Wait(WaitReason.ACTION, min([*asked.values(), *deadlines]), detail)


def _takeable(progress: Progress) -> list[PendingInput]:
    """The input that joins the turn at this step boundary."""
    ending, inbox = progress.ending, progress.inbox
    if progress.steps.wrapping_up or progress.compacting.trigger == "overflow":
        return []
    if ending and ending.stop_reason is StopReason.MAINTENANCE:
        return []
    return [p for p in inbox.pending if p.priority != "later" or inbox.just_slept]


def _overdue(progress: Progress, now: datetime) -> list[PendingCall]:
    return [
        call
        for call in progress.tools.pending
        if (call.deadline and call.deadline <= now)
        or (call.state == "sleep" and progress.inbox.is_steered)
    ]


def _wait_for(calls: Sequence[PendingCall]) -> Wait:
    states = [call.state for call in calls]
    present = [state for state in _WAITS if state in states]
    detail = ", ".join(
        f"{states.count(s)} {s}{'s' * (states.count(s) > 1)} pending" for s in present
    )
    until = min(call.deadline for call in calls if call.deadline)
    return Wait(_WAITS[present[0]], until, detail)
