"""An attempt takes a turn."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from ..contracts import telemetry
from ..contracts.errors import FailureCode
from ..contracts.temporal import AttemptArgs, Fault
from ..contracts.turns import End, State, Wait, WaitReason
from ..rules import losses
from ..rules.moves import Work
from .advance import FIRST_CHECK, advance, settle
from .database import Database
from .endings import release, supersede
from .fence import Committed, Superseded
from .rows import PROGRESS, TurnRow
from .transaction import Transaction, transaction


@dataclass(frozen=True, slots=True)
class Claimant:
    worker_id: str
    args: AttemptArgs
    # When Temporal scheduled the activity: this still rises after a workflow has been reset.
    scheduled_time: datetime
    # A worker that has not been seen for this long is taken for lost.
    silence: timedelta
    # Given the turn's account: whether the worker has room for another of its attempts.
    has_room: Callable[[str], bool]


async def claim(database: Database, claimant: Claimant) -> Committed[None]:
    """Take the turn, repair what the last attempt left, and advance to its next work."""
    async with transaction(database) as tx:
        turn = await tx.turn(claimant.args.turn_id)
        order = (claimant.scheduled_time, claimant.args.number)
        if turn.attempt_time and order <= (turn.attempt_time, turn.attempt_number):
            raise Superseded
        turn.attempt_time, turn.attempt_number = order
        work = None
        if turn.state.is_final:
            await release(tx, turn)
        elif paused := await _paused_by(tx, turn):
            await settle(tx, turn, _while_paused(tx, paused))
        else:
            work = await _take(tx, turn, claimant)
    return Committed(tx, turn, work, None)


async def _paused_by(tx: Transaction, turn: TurnRow) -> TurnRow | None:
    """A delegate that was still queued when its parent was paused is paused as it starts."""
    if turn.state is State.QUEUED and turn.parent_turn_id:
        turn = await tx.turn(turn.parent_turn_id)
    return turn if turn.wait_reason is WaitReason.PAUSED else None


def _while_paused(tx: Transaction, turn: TurnRow) -> Wait | End:
    assert turn.wait_until
    if turn.wait_until <= tx.now:
        return End.failed(FailureCode.PAUSE_EXPIRED, "the turn was not resumed in time")
    return Wait(WaitReason.PAUSED, turn.wait_until, turn.wait_detail)


async def _take(tx: Transaction, turn: TurnRow, claimant: Claimant) -> Work | None:
    fault = claimant.args.fault if turn.attempt_open else ""
    if turn.state is State.QUEUED:
        telemetry.queue_time.record((tx.now - turn.create_time).total_seconds())
    if fault:
        tx.after_commit(partial(telemetry.recoveries.add, 1, {"fault": fault}))
    if fault == "error":
        turn.progress.lost_attempts += 1
    is_lost = fault == "timeout" and await _is_lost(tx, turn, claimant.silence)
    delay = await _count_loss(tx, turn) if is_lost else None
    await supersede(tx, turn, "attempt_lost", "lost", keep_text=False)
    tx.move(turn, State.RUNNING)
    turn.attempt_open, turn.worker_id = True, claimant.worker_id
    turn.wake_seen, turn.check_time, turn.progress_time = turn.wake, tx.now + FIRST_CHECK, tx.now
    if ending := _after_too_many_losses(turn, fault):
        await settle(tx, turn, ending)
    elif delay:
        await settle(tx, turn, Wait(WaitReason.RETRY, tx.now + delay, "it keeps losing workers"))
    elif (work := await advance(tx, turn)) and not claimant.has_room(turn.account_id):
        await settle(tx, turn, _wait_for_room(tx, turn))
    else:
        return work
    return None


def _after_too_many_losses(turn: TurnRow, fault: Fault) -> End | None:
    progress = turn.progress
    if progress.lost_attempts >= losses.MAX_LOST_ATTEMPTS:
        count = progress.lost_attempts
    elif progress.interruptions >= losses.MAX_INTERRUPTIONS:
        count = progress.interruptions
    else:
        return None
    code = FailureCode.INTERNAL_ERROR if fault == "error" else FailureCode.WORKERS_LOST
    what = "crashed; the workers' logs say why" if fault == "error" else "lost their workers"
    return End.failed(code, f"{count} attempts in a row {what}")


def _wait_for_room(tx: Transaction, turn: TurnRow) -> Wait:
    """Nothing wakes it, so it looks again less often the longer it has been at it."""
    seconds = min(max((tx.now - turn.create_time).total_seconds() / 2, 2), 60)
    until = tx.now + timedelta(seconds=seconds * random.uniform(0.5, 1))
    return Wait(WaitReason.CAPACITY, until, "the account's share of a worker")


async def _count_loss(tx: Transaction, turn: TurnRow) -> timedelta | None:
    """Returns how long the turn should wait before it runs again, if at all."""
    turn.progress.interruptions += 1
    suspects = await _suspects(tx, turn)
    if suspects == [turn.account_id]:
        turn.progress.lost_attempts += 1
    elif turn.account_id in suspects:
        return losses.delay(turn.progress.interruptions, random.random())
    return None


async def _suspects(tx: Transaction, turn: TurnRow) -> list[str]:
    """The first to take a turn over from a lost worker still finds all of its turns, and judges."""
    judged = "SELECT suspects FROM workers WHERE id = $1 FOR NO KEY UPDATE"
    suspects: list[str] | None = await tx.connection.fetchval(judged, turn.worker_id)
    if suspects is None:
        rows = await tx.connection.fetch(
            """SELECT account_id, progress FROM turns
               WHERE worker_id = $1 AND attempt_open AND check_time IS NOT NULL""",
            turn.worker_id,
        )
        suspects = losses.suspects([(row[0], PROGRESS.load(row[1])) for row in rows])
        query = "UPDATE workers SET suspects = $2 WHERE id = $1"
        await tx.connection.execute(query, turn.worker_id, suspects)
    return suspects


async def _is_lost(tx: Transaction, turn: TurnRow, silence: timedelta) -> bool:
    """An outage of Temporal times attempts out too, but their workers are still seen here."""
    return not await tx.connection.fetchval(
        """SELECT seen_time > now() - $2::interval OR seen_time < pg_postmaster_start_time()
           FROM workers WHERE id = $1""",
        *(turn.worker_id, silence),
    )


async def hand_over(database: Database, turn_id: str, generation: int) -> None:
    """A stopping worker gives a turn up, so that its loss is not held against the turn."""
    async with transaction(database) as tx:
        turn, is_ours = await tx.fenced_turn(turn_id, generation)
        if is_ours:
            turn.attempt_open = False
            await supersede(tx, turn, "handover", "lost", keep_text=False)


async def show_alive(database: Database, worker_id: str) -> None:
    await database.pool.execute(
        """INSERT INTO workers (id, seen_time) VALUES ($1, now())
           ON CONFLICT (id) DO UPDATE SET seen_time = now(), suspects = NULL""",
        worker_id,
    )
