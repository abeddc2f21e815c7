"""An attempt takes a turn."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from ..contracts import telemetry
from ..contracts.errors import FailureCode
from ..contracts.temporal import AttemptArgs
from ..contracts.turns import End, State, Wait, WaitReason
from ..rules.moves import Work
from ..rules.retries import MAX_LOST_ATTEMPTS
from .advance import FIRST_CHECK, advance, settle
from .database import Database
from .endings import release, supersede
from .fence import Committed, Superseded
from .rows import TurnRow
from .transaction import Transaction, transaction


@dataclass(frozen=True, slots=True)
class Claimant:
    worker_id: str
    args: AttemptArgs
    # When Temporal scheduled the activity: this still rises after a workflow has been reset.
    scheduled_time: datetime
    # A worker that has not been seen for this long is taken for lost.
    silence: timedelta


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
    if fault == "error" or (fault == "timeout" and await _is_lost(tx, turn, claimant.silence)):
        turn.progress.lost_attempts += 1
    await supersede(tx, turn, "attempt_lost", "lost", keep_text=False)
    tx.move(turn, State.RUNNING)
    turn.attempt_open, turn.worker_id = True, claimant.worker_id
    turn.wake_seen, turn.check_time, turn.progress_time = turn.wake, tx.now + FIRST_CHECK, tx.now
    if turn.progress.lost_attempts >= MAX_LOST_ATTEMPTS:
        code = FailureCode.INTERNAL_ERROR if fault == "error" else FailureCode.WORKERS_LOST
        what = "crashed; the workers' logs say why" if fault == "error" else "lost their workers"
        await settle(tx, turn, End.failed(code, f"{MAX_LOST_ATTEMPTS} attempts in a row {what}"))
    return await advance(tx, turn)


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
        """INSERT INTO workers VALUES ($1, now())
           ON CONFLICT (id) DO UPDATE SET seen_time = now()""",
        worker_id,
    )
