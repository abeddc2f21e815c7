"""Reading turns as the API shows them."""

from asyncpg import Record

from ..contracts import pb
from ..contracts.errors import NotFound
from ..contracts.temporal import workflow_id
from ..contracts.turns import State
from .database import Reader
from .pages import fetch_page
from .rows import TURN_COLUMNS, TurnRow

_VISIBLE = """turns t JOIN sessions s ON s.id = t.session_id
    WHERE t.account_id = $1 AND s.delete_time IS NULL"""
ACTION_COLUMNS = "body, claimant, claim_expire_time"


def action_message(row: Record) -> pb.Action:
    action = pb.Action.FromString(row["body"])
    if row["claim_expire_time"]:
        action.claimant = row["claimant"]
        action.claim_expire_time.FromDatetime(row["claim_expire_time"])
    return action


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
        rows, _ = await fetch_page(
            reader,
            ACTION_COLUMNS,
            "actions WHERE root_turn_id = $1 AND state = 'open' AND $2 IN (turn_id, root_turn_id)",
            *(turn.root_turn_id, turn.id),
            order="id",
            size="octet_length(body)",
            count=turn.open_actions,
        )
        message.pending_actions.extend(map(action_message, rows))
    return message


async def find_turn(reader: Reader, account_id: str, turn_id: str) -> TurnRow:
    query = f"SELECT {TURN_COLUMNS} FROM {_VISIBLE} AND t.id = $2"
    row = await reader.fetchrow(query, account_id, turn_id)
    if row is None:
        raise NotFound("turn", turn_id)
    return TurnRow.of(tuple(row))


async def get_turn(reader: Reader, account_id: str, turn_id: str) -> pb.Turn:
    return await turn_message(reader, await find_turn(reader, account_id, turn_id))


async def list_turns(
    reader: Reader, account_id: str, session_id: str, after: int, count: int
) -> tuple[list[tuple[int, pb.Turn]], bool]:
    """A page of turns, each with its first sequence, and whether more follow."""
    rows, has_next = await fetch_page(
        reader,
        TURN_COLUMNS,
        f"{_VISIBLE} AND t.session_id = $2 AND t.first_sequence > $3",
        *(account_id, session_id, after),
        order="t.first_sequence",
        size="octet_length(t.output) + octet_length(t.progress::text)",
        count=count,
    )
    turns = [TurnRow.of(tuple(row)[:-2]) for row in rows]
    return [(turn.first_sequence, await turn_message(reader, turn)) for turn in turns], has_next
