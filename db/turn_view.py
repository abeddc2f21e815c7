"""Reading turns as the API shows them."""

from ..contracts import pb
from ..contracts.errors import NotFound
from ..contracts.temporal import workflow_id
from ..contracts.turns import State
from .database import Reader
from .rows import TURN_COLUMNS, TurnRow

_VISIBLE = f"""
    SELECT {TURN_COLUMNS} FROM turns t JOIN sessions s ON s.id = t.session_id
    WHERE t.account_id = $1 AND s.delete_time IS NULL"""


async def turn_message(reader: Reader, turn: TurnRow) -> pb.Turn:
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
        message.failure.CopyFrom(failure)
    if turn.state is State.CANCELLED:
        message.cancel_reason = turn.end_message
    if turn.open_actions:
        rows = await reader.fetch(
            """SELECT body FROM actions WHERE root_turn_id = $1 AND state = 'open'
               AND $2 IN (turn_id, root_turn_id) ORDER BY id""",
            turn.root_turn_id,
            turn.id,
        )
        message.pending_actions.extend(pb.Action.FromString(row["body"]) for row in rows)
    return message


async def find_turn(reader: Reader, account_id: str, turn_id: str) -> TurnRow:
    row = await reader.fetchrow(f"{_VISIBLE} AND t.id = $2", account_id, turn_id)
    if row is None:
        raise NotFound("turn", turn_id)
    return TurnRow.of(tuple(row))


async def get_turn(reader: Reader, account_id: str, turn_id: str) -> pb.Turn:
    return await turn_message(reader, await find_turn(reader, account_id, turn_id))


async def list_turns(
    reader: Reader, account_id: str, session_id: str, after: int, count: int
) -> list[tuple[int, pb.Turn]]:
    rows = await reader.fetch(
        f"""{_VISIBLE} AND t.session_id = $2 AND t.first_sequence > $3
            ORDER BY t.first_sequence LIMIT $4""",
        *(account_id, session_id, after, count),
    )
    turns = [TurnRow.of(tuple(row)) for row in rows]
    return [(turn.first_sequence, await turn_message(reader, turn)) for turn in turns]
