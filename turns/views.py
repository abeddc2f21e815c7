"""Turns as the API shows them."""

from collections.abc import Iterable

from ..contracts import limits, pb
from ..contracts.temporal import workflow_id
from ..contracts.turns import State
from ..db.pool import Reader
from ..db.queries import actions, turns
from ..db.rows import TurnRow

_LARGEST_TURN_BYTES = limits.EVENT_BYTES - limits.KIB


def turn_message(turn: TurnRow, pending_actions: Iterable[pb.Action] = ()) -> pb.Turn:
    message = pb.Turn(
        id=turn.id,
        session_id=turn.session_id,
        state=pb.TurnState.Value(f"TURN_STATE_{turn.state.name}"),
        output=turn.output.decode(),
        usage=turn.progress.usage.message(),
        charged_micros=turn.charged_micros,
        execution_generation=turn.generation,
        workflow_id=workflow_id(turn.id),
        wait_detail=turn.wait_detail,
        user=turn.user_name,
        model=turn.model,
        parent_turn_id=turn.parent_turn_id or "",
        root_turn_id=turn.root_turn_id,
        agent_version=turn.agent_version,
        pending_actions=pending_actions,
    )
    message.create_time.FromDatetime(turn.create_time)
    if turn.end_time:
        message.end_time.FromDatetime(turn.end_time)
    if turn.wait_reason:
        message.wait_reason = pb.WaitReason.Value(f"WAIT_REASON_{turn.wait_reason.name}")
    if turn.stop_reason:
        message.stop_reason = pb.StopReason.Value(f"STOP_REASON_{turn.stop_reason.name}")
    if code := turn.failure_code:
        failure = pb.Failure(code=code, message=turn.end_message, retryable=code.retryable)
        if shortfall := turn.progress.shortfall:
            failure.shortfall.CopyFrom(shortfall.message())
        message.failure.CopyFrom(failure)
    if turn.state is State.CANCELLED:
        message.cancel_reason = turn.end_message
    return message


def turn_changed(turn: pb.Turn) -> pb.Event:
    """If the turn is too large for an event, its actions lose their contents, and then go."""
    event = pb.Event(turn_changed=turn)
    if event.ByteSize() > _LARGEST_TURN_BYTES:
        pending = event.turn_changed.pending_actions
        for action in pending:
            action.call.arguments_json = action.prompt = ""
            action.ClearField("choices")
        while pending and event.turn_changed.ByteSize() > _LARGEST_TURN_BYTES:
            pending.pop()
    return event


async def with_actions(reader: Reader, turn: TurnRow) -> pb.Turn:
    count = turn.open_actions
    pending = await actions.pending(reader, turn.root_turn_id, turn.id, count) if count else []
    return turn_message(turn, pending)


async def get_turn(reader: Reader, account_id: str, turn_id: str) -> pb.Turn:
    return await with_actions(reader, await turns.find_turn(reader, account_id, turn_id))
