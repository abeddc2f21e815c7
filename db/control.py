"""What callers do to turns: start, steer, compact, cancel, pause and resume."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import timedelta

from ..contracts import limits, pb
from ..contracts.errors import OverLimit, WrongState
from ..contracts.history import UserMessage
from ..contracts.turns import (
    End,
    PendingInput,
    Plan,
    Priority,
    Progress,
    State,
    StopReason,
    Wait,
    WaitReason,
)
from ..rules.sizes import text_bytes
from . import endings
from .advance import park
from .database import Database
from .history import store_input
from .limits import set_ceiling
from .queue import Frozen, add_turn, freeze_with_input, start_next, unfinished_turn
from .requests import Result
from .rows import SessionRow, TurnRow
from .transaction import Transaction, transaction
from .turn_view import turn_message


@dataclass(frozen=True, slots=True)
class Order:
    """Who asks for a turn, in which session."""

    account_id: str
    session_id: str
    max_waiting: int
    # Freezes a plan for the session's agent, given whether a title is wanted. It may refuse.
    plan: Callable[[pb.Agent, bool], Plan]


async def start_turn(
    tx: Transaction,
    order: Order,
    message: UserMessage,
    if_busy: pb.IfBusy.ValueType,
    priority: Priority,
    max_cost_micros: int | None,
) -> Result:
    session = await _callers_session(tx, order)
    after_sequence = session.last_sequence
    busy = await unfinished_turn(tx, session)
    if busy and if_busy == pb.IF_BUSY_REJECT:
        raise WrongState(f"session {session.id} is busy with turn {busy.id}")
    await store_input(tx, session.id, message)
    frozen = await _freeze(tx, session, order)
    if busy and if_busy == pb.IF_BUSY_STEER:
        turn = busy
        await freeze_with_input(tx, session.id, message.input_id, frozen)
        pending = PendingInput(message.input_id, message.user, priority, False, text_bytes(message))
        await _steer(tx, turn, pending, order)
    else:
        if len(session.queue) >= order.max_waiting:
            raise OverLimit(f"session {session.id} already has {order.max_waiting} turns queued")
        interrupts = if_busy == pb.IF_BUSY_INTERRUPT
        carried = await _interrupt(tx, busy) if busy and interrupts else []
        if busy and not interrupts and not busy.attempt_open:
            _check_soon(tx, busy)
        progress = Progress(
            inbox=[
                *carried,
                PendingInput(message.input_id, message.user, "next", True, text_bytes(message)),
            ]
        )
        _check_waiting_text(progress)
        turn = await add_turn(tx, session, frozen, progress, message.user, first_in_line=interrupts)
        await start_next(tx, session)
        if max_cost_micros is not None:
            await set_ceiling(tx.connection, order.account_id, "turn", turn.id, max_cost_micros)
    return {
        "session_id": session.id,
        "turn_id": turn.id,
        "input_id": message.input_id,
        "after_sequence": after_sequence,
    }


async def _interrupt(tx: Transaction, turn: TurnRow) -> list[PendingInput]:
    """Cancel the turn. What it had yet to take goes to the new one, in the order of sending."""
    carried = [pending for pending in turn.progress.inbox if pending.priority != "later"]
    turn.progress.inbox = [pending for pending in turn.progress.inbox if pending not in carried]
    await endings.cancel(tx, turn, "interrupted by new input", start_next=False)
    return carried


def _check_soon(tx: Transaction, turn: TurnRow) -> None:
    """If the turn's workflow has been terminated, someone is now waiting for that to be noticed."""
    if turn.check_time:
        turn.check_time = min(turn.check_time, tx.now + timedelta(seconds=1))


async def _callers_session(tx: Transaction, order: Order) -> SessionRow:
    session = await tx.session(order.session_id, order.account_id)
    if session.root_id != session.id:
        raise WrongState(f"session {session.id} is a delegate's: only its parent gives it turns")
    return session


async def _freeze(tx: Transaction, session: SessionRow, order: Order) -> Frozen:
    stored = await tx.reader.fetchval("SELECT agent FROM sessions WHERE id = $1", session.id)
    agent = pb.Agent.FromString(stored)
    return Frozen(agent, order.plan(agent, session.wants_title))


async def _steer(tx: Transaction, turn: TurnRow, pending: PendingInput, order: Order) -> None:
    if len(turn.progress.inbox) >= order.max_waiting:
        raise OverLimit(f"turn {turn.id} already has {order.max_waiting} inputs waiting")
    turn.progress.inbox.append(pending)
    _check_waiting_text(turn.progress)
    if (
        pending.priority == "now"
        and turn.progress.calling == "step"
        and not turn.progress.wrapping_up
    ):
        await endings.supersede(tx, turn, "steered", "cut", keep_text=True)
    if pending.priority != "later":
        tx.wake(turn)


def _check_waiting_text(progress: Progress) -> None:
    """A turn takes all of its waiting input at once."""
    if sum(pending.text_bytes for pending in progress.inbox) > limits.STEERING_BYTES:
        raise OverLimit(f"more than {limits.STEERING_BYTES} bytes of input would wait for one turn")


async def request_compaction(tx: Transaction, order: Order) -> Result:
    session = await _callers_session(tx, order)
    if not (turn := await unfinished_turn(tx, session)):
        progress = Progress(ending=End.completed(StopReason.MAINTENANCE), admitted=True)
        turn = await add_turn(tx, session, await _freeze(tx, session, order), progress, "")
        await start_next(tx, session)
    turn.progress.compaction = turn.progress.compaction or "request"
    return {"session_id": session.id, "turn_id": turn.id}


async def cancel_turn(
    database: Database, account_id: str | None, turn_id: str, reason: str
) -> pb.Turn:
    async with transaction(database) as tx:
        turn = await tx.turn(turn_id, account_id)
        await endings.cancel(tx, turn, reason)
        return await turn_message(tx.connection, turn)


async def _active_tree(tx: Transaction, turn: TurnRow) -> AsyncIterator[TurnRow]:
    if tx.session_of(turn).active_turn_id == turn.id:
        yield turn
    for receipt in turn.progress.receipts:
        if receipt.state == "delegate":
            async for descendant in _active_tree(tx, await tx.turn(receipt.waits_for)):
                yield descendant


async def pause_turn(database: Database, account_id: str, turn_id: str, seconds: float) -> pb.Turn:
    async with transaction(database) as tx:
        turn = await tx.turn(turn_id, account_id)
        if turn.state.is_final or tx.session_of(turn).active_turn_id != turn.id:
            raise WrongState(f"turn {turn.id} is {turn.state}, and cannot be paused")
        wait = Wait(WaitReason.PAUSED, tx.now + timedelta(seconds=seconds), "until ResumeTurn")
        async for member in _active_tree(tx, turn):
            if member.wait_reason is not WaitReason.PAUSED:
                await endings.supersede(tx, member, "paused", "cut", keep_text=False)
                member.progress.refused = None
                park(tx, member, wait)
                tx.wake(member)
        return await turn_message(tx.connection, turn)


async def resume_turn(database: Database, account_id: str, turn_id: str) -> pb.Turn:
    async with transaction(database) as tx:
        turn = await tx.turn(turn_id, account_id)
        if turn.state.is_final:
            raise WrongState(f"turn {turn.id} is {turn.state}, and cannot be resumed")
        async for member in _active_tree(tx, turn):
            if member.wait_reason is WaitReason.PAUSED:
                tx.move(member, State.RUNNING)
                member.progress_time = tx.now
                tx.wake(member)
        return await turn_message(tx.connection, turn)
