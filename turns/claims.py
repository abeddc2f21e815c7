"""An attempt takes a turn, or gives it up."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from ..contracts import telemetry
from ..contracts.errors import FailureCode
from ..contracts.progress import Losses
from ..contracts.temporal import AttemptArgs
from ..contracts.turns import End, State, Wait, WaitReason
from ..db.effects import Measure
from ..db.fence import Fence
from ..db.pool import Connection
from ..db.queries import workers
from ..rules import losses
from ..rules.moves import Work
from .advance import advance, end_attempt, mark_seen
from .claimed import Superseded
from .drafts import TurnDraft
from .endings import release, supersede


@dataclass(frozen=True, slots=True)
class Claimant:
    worker_id: str
    args: AttemptArgs
    # When Temporal scheduled the activity: this still rises after a workflow has been reset.
    scheduled_time: datetime
    # Takes a place on the worker for the account's attempt, if there is one. A decision reads it
    # like a query, so it runs at most once, and only if the turn has work.
    has_room: Callable[[Connection, str], Awaitable[bool]]
    # Its worker has `before_turn` hooks.
    screens_input: bool = False


def claim(turn: TurnDraft, claimant: Claimant) -> Work | None:
    """Take the turn, repair what the last attempt left, and advance to its next work."""
    row, time, number = turn.row, claimant.scheduled_time, claimant.args.number
    if row.attempt_time and (time, number) <= (row.attempt_time, row.attempt_number):
        raise Superseded
    turn.row = row._replace(attempt_time=time, attempt_number=number)
    if row.state.is_final:
        release(turn)
    elif pause := _pause(turn):
        end_attempt(turn, pause)
    else:
        return _take(turn, claimant)
    return None


def _pause(turn: TurnDraft) -> Wait | End | None:
    """A delegate that was still queued when its parent was paused is paused as it starts."""
    row = turn.row
    if row.state is State.QUEUED and row.parent_turn_id:
        row = turn.draft.turn(row.parent_turn_id).row
    if row.wait_reason is not WaitReason.PAUSED or not row.wait_until:
        return None
    if row.wait_until <= turn.now:
        return End.failed(FailureCode.PAUSE_EXPIRED, "the turn was not resumed in time")
    return Wait(WaitReason.PAUSED, row.wait_until, row.wait_detail)


def _take(turn: TurnDraft, claimant: Claimant) -> Work | None:
    row, draft = turn.row, turn.draft
    fault, delay = claimant.args.fault if row.attempt_open else "", None
    if row.state is State.QUEUED:
        queued = turn.now - row.create_time
        draft.after_commit(Measure(telemetry.queue_time.record, amount=queued.total_seconds()))
    is_lost = row.attempt_open and draft.read(workers.is_gone, row.worker_id or "")
    if fault or is_lost:
        draft.after_commit(Measure(telemetry.recoveries.add, {"fault": fault or "timeout"}))
    if fault == "error":
        turn.losses = replace(turn.losses, lost_attempts=turn.losses.lost_attempts + 1)
    # A long outage of Temporal times attempts out too, which is nobody's doing.
    elif is_lost:
        delay = _count_loss(turn, row.worker_id or "")
    supersede(turn, "attempt_lost", "lost", keep_text=False)
    turn.move(State.RUNNING)
    turn.row = turn.row._replace(attempt_open=True, worker_id=claimant.worker_id)
    # A delegate's task is no caller's input. It has passed `before_tool`.
    turn.inbox = replace(turn.inbox, is_screened=claimant.screens_input and not row.parent_turn_id)
    mark_seen(turn)
    if ending := losses.ending(turn.losses, fault):
        end_attempt(turn, ending)
    elif delay:
        end_attempt(turn, Wait(WaitReason.RETRY, turn.now + delay, "it keeps losing workers"))
    elif (work := advance(turn)) and not draft.read(claimant.has_room, row.account_id):
        end_attempt(turn, _wait_for_room(turn))
    else:
        return work
    return None


def _wait_for_room(turn: TurnDraft) -> Wait:
    """Nothing wakes it, so it looks again less often the longer it has been at it."""
    seconds = min(max((turn.now - turn.row.create_time).total_seconds() / 2, 2), 60)
    until = turn.now + timedelta(seconds=seconds * (1 + turn.draft.jitter()) / 2)
    return Wait(WaitReason.CAPACITY, until, "the account's share of a worker")


def _count_loss(turn: TurnDraft, worker_id: str) -> timedelta | None:
    """Returns how long the turn should wait before it runs again, if at all."""
    draft, account_id = turn.draft, turn.row.account_id
    if (suspects := draft.read(workers.lock_suspects, worker_id)) is None:
        # The first to take a turn over from a lost worker still finds all of its turns, and judges.
        suspects = losses.suspects(draft.read(workers.running_on, worker_id))
        draft.write(workers.set_suspects(worker_id, suspects))
    is_to_blame = suspects == [account_id]
    turn.losses = Losses(turn.losses.lost_attempts + is_to_blame, turn.losses.interruptions + 1)
    if account_id in suspects and not is_to_blame:
        return losses.delay(turn.losses.interruptions, draft.jitter())
    return None


def hand_over(turn: TurnDraft, fence: Fence) -> None:
    """A stopping worker gives a turn up, so that its loss is not held against the turn."""
    if fence.admits(turn.row):
        turn.row = turn.row._replace(attempt_open=False)
        supersede(turn, "handover", "lost", keep_text=False)
