"""A session's queue: making turns, and passing the session from one to the next."""

from dataclasses import dataclass

from ..contracts import pb, telemetry
from ..contracts.ids import new_id
from ..contracts.turns import Plan, Progress
from .database import Reader
from .rows import PLAN, SessionRow, TurnRow
from .transaction import Transaction
from .turn_view import turn_message


@dataclass(frozen=True, slots=True)
class Frozen:
    """What a turn runs with, whatever becomes of its session's agent or the configuration."""

    agent: pb.Agent
    plan: Plan


async def read_frozen(reader: Reader, turn_id: str) -> Frozen:
    [row] = await reader.fetch("SELECT agent, plan FROM turns WHERE id = $1", turn_id)
    return Frozen(pb.Agent.FromString(row["agent"]), PLAN.load(row["plan"]))


async def freeze_with_input(
    tx: Transaction, session_id: str, input_id: str, frozen: Frozen
) -> None:
    await tx.connection.execute(
        "UPDATE inputs SET agent = $3, plan = $4 WHERE (session_id, id) = ($1, $2)",
        *(session_id, input_id, frozen.agent.SerializeToString(), PLAN.dump(frozen.plan)),
    )


async def frozen_for_input(tx: Transaction, turn: TurnRow, input_id: str) -> Frozen:
    """What was frozen with an input that this turn did not take, or else with the turn."""
    [row] = await tx.connection.fetch(
        """SELECT coalesce(i.agent, t.agent), coalesce(i.plan, t.plan)
           FROM turns t JOIN inputs i USING (session_id) WHERE t.id = $1 AND i.id = $2""",
        *(turn.id, input_id),
    )
    return Frozen(pb.Agent.FromString(row[0]), PLAN.load(row[1]))


async def add_turn(
    tx: Transaction,
    session: SessionRow,
    frozen: Frozen,
    progress: Progress,
    user: str,
    *,
    parent: TurnRow | None = None,
    first_in_line: bool = False,
) -> TurnRow:
    """Queue a turn. `start_next` starts it, if the session is free."""
    turn_id = new_id("turn")
    turn = TurnRow(
        id=turn_id,
        account_id=session.account_id,
        session_id=session.id,
        root_turn_id=parent.root_turn_id if parent else turn_id,
        parent_turn_id=parent.id if parent else None,
        user_name=user,
        model=frozen.plan.models[0].name,
        traceparent=telemetry.traceparent(),
        create_time=tx.now,
        first_sequence=session.last_sequence + 1,
        progress=progress,
        progress_time=tx.now,
    )
    tx.insert(turn, frozen.agent.SerializeToString(), PLAN.dump(frozen.plan))
    tx.emit(turn, pb.Event(turn_changed=await turn_message(tx.connection, turn)))
    session.queue.insert(0 if first_in_line else len(session.queue), turn.id)
    return turn


async def start_next(tx: Transaction, session: SessionRow) -> None:
    """Give a free session to the first turn in its queue."""
    if session.active_turn_id:
        return
    session.idle_since = None if session.queue else tx.now
    if session.queue:
        session.active_turn_id = session.queue.pop(0)
        turn = await tx.turn(session.active_turn_id)
        turn.progress_time = tx.now
        tx.wake(turn)


async def unfinished_turn(tx: Transaction, session: SessionRow) -> TurnRow | None:
    """The turn that is running, or the one that will as soon as a cancelled attempt has stopped."""
    if session.active_turn_id:
        active = await tx.turn(session.active_turn_id)
        if not active.state.is_final:
            return active
    return await tx.turn(session.queue[0]) if session.queue else None
