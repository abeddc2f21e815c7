"""Tool calls, from their receipts to their results."""

from datetime import timedelta

from ..contracts import messages, pb
from ..contracts.history import Call, Part, Text, ToolOutput
from ..contracts.ids import new_id
from ..contracts.turns import Receipt
from ..rules.tools import record_result
from .rows import TurnRow
from .transaction import Transaction

# The stored state of an action that got no answer, by its outcome.
_STATES = {"expired": "expired", "lapsed": "expired", "closed": "closed"}


def receipt_of(turn: TurnRow, call_id: str) -> Receipt:
    return next(receipt for receipt in turn.progress.receipts if receipt.call_id == call_id)


def finish_call(
    tx: Transaction,
    turn: TurnRow,
    call_id: str,
    result: str | tuple[Part, ...],
    *,
    is_error: bool = False,
) -> None:
    """Give a call its one result, in the place that its step reserved."""
    receipt = receipt_of(turn, call_id)
    output = ToolOutput(call_id, (Text(result),) if isinstance(result, str) else result, is_error)
    record_result(turn.progress, receipt, is_error)
    tx.append(turn, output, receipt.position)
    tx.emit(turn, pb.Event(tool_finished=messages.tool_finished(output)))
    if any(not isinstance(part, Text) and not part.is_image for part in output.parts):
        tx.session_of(turn).context.has_stored_output = True


def finish_unknown(tx: Transaction, turn: TurnRow, call_id: str, explanation: str) -> None:
    """The call may have had its effect, so an identical one will need approval, unless it is safe."""
    if not (receipt := receipt_of(turn, call_id)).idempotent:
        turn.progress.unknown_calls.append(receipt.digest)
    finish_call(tx, turn, call_id, explanation, is_error=True)


async def open_action(
    tx: Transaction, turn: TurnRow, call: Call, action: pb.Action, seconds: float
) -> None:
    """Make a call wait for the caller. `action` has its kind, and any prompt and choices."""
    receipt = receipt_of(turn, call.id)
    receipt.state, receipt.waits_for = "action", new_id("act")
    receipt.deadline = tx.now + timedelta(seconds=seconds)
    action.MergeFrom(
        pb.Action(id=receipt.waits_for, turn_id=turn.id, call=messages.tool_call(call))
    )
    action.expire_time.FromDatetime(receipt.deadline)
    await tx.connection.execute(
        "INSERT INTO actions VALUES ($1, $2, $3, $4, $5, $6)",
        *(action.id, turn.account_id, turn.session_id, turn.id, turn.root_turn_id),
        action.SerializeToString(),
    )
    await tx.notice(
        turn,
        "action_pending",
        action_id=action.id,
        action_kind=_kind_word(action),
        expire_time=action.expire_time.ToJsonString(),
    )
    await _count_actions(tx, turn, +1)


async def close_action(
    tx: Transaction,
    turn: TurnRow,
    receipt: Receipt,
    resolved: pb.ActionResolved,
    answer_digest: bytes | None = None,
) -> bool:
    """`resolved` has the outcome, and who gave it. Returns whether the action had been claimed."""
    [row] = await tx.connection.fetch(
        """UPDATE actions SET state = $2, answer_digest = $3 WHERE id = $1
           RETURNING body, claimant <> '' AS was_claimed""",
        *(receipt.waits_for, _STATES.get(resolved.outcome, "resolved"), answer_digest),
    )
    action = pb.Action.FromString(row["body"])
    resolved.MergeFrom(
        pb.ActionResolved(action_id=action.id, kind=action.kind, call_id=receipt.call_id)
    )
    tx.emit(turn, pb.Event(action_resolved=resolved))
    await tx.notice(
        turn,
        "action_resolved",
        action_id=action.id,
        action_kind=_kind_word(action),
        outcome=resolved.outcome,
        resolved_by=resolved.resolved_by,
        key_id=resolved.key_id,
    )
    receipt.waits_for, receipt.deadline = "", None
    await _count_actions(tx, turn, -1)
    return bool(row["was_claimed"])


def _kind_word(action: pb.Action) -> str:
    return pb.ActionKind.Name(action.kind).removeprefix("ACTION_KIND_").lower()


async def _count_actions(tx: Transaction, turn: TurnRow, change: int) -> None:
    for turn_id in dict.fromkeys((turn.id, turn.root_turn_id)):
        shown_on = await tx.turn(turn_id)
        shown_on.open_actions += change
        tx.announce(shown_on)
