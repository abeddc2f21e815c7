"""A caller's answers to pending actions."""

from dataclasses import dataclass
from datetime import UTC
from functools import partial

from ..contracts import pb
from ..contracts.errors import AlreadyExists, NotFound, WrongState
from ..contracts.history import Part
from .database import Database, Reader
from .notifications import ATTEMPTS
from .receipts import close_action, finish_call, receipt_of
from .transaction import transaction
from .turn_view import turn_message


@dataclass(frozen=True, slots=True)
class StoredAction:
    action: pb.Action
    state: str
    answer_digest: bytes | None
    root_session_id: str

    def is_answered(self, digest: bytes) -> bool:
        """Whether it already has this answer. Refuses if it can take none."""
        if self.state == "resolved" and self.answer_digest != digest:
            raise AlreadyExists(f"action {self.action.id} already has a different answer")
        if self.state in ("expired", "closed"):
            why = "has expired" if self.state == "expired" else "was closed when its turn ended"
            raise WrongState(f"action {self.action.id} {why}")
        return self.state == "resolved"


@dataclass(frozen=True, slots=True)
class Answer:
    # None lets the call run.
    result: tuple[Part, ...] | None
    is_error: bool = False


def approvals_key(turn_id: str) -> str:
    """The notification that tells a running attempt of an approval."""
    return f"{turn_id}/approved"


async def find_action(reader: Reader, account_id: str, action_id: str) -> StoredAction:
    row = await reader.fetchrow(
        """SELECT body, state, answer_digest, s.root_id
           FROM actions a JOIN sessions s ON s.id = a.session_id
           WHERE a.id = $1 AND a.account_id = $2 AND s.delete_time IS NULL""",
        *(action_id, account_id),
    )
    if row is None:
        raise NotFound("action", action_id)
    return StoredAction(pb.Action.FromString(row["body"]), *tuple(row)[1:])


async def resolve_action(
    database: Database, account_id: str, action: pb.Action, digest: bytes, answer: Answer
) -> pb.Turn:
    async with transaction(database) as tx:
        turn = await tx.turn(action.turn_id, account_id)
        if not (await find_action(tx.connection, account_id, action.id)).is_answered(digest):
            if action.expire_time.ToDatetime(UTC) <= tx.now:
                raise WrongState(f"action {action.id} has expired")
            receipt = receipt_of(turn, action.call.id)
            await close_action(tx, turn, receipt, "resolved", digest)
            if answer.result is None:
                receipt.state = "approved"
                tx.after_commit(
                    partial(database.notifications.send, ATTEMPTS, approvals_key(turn.id))
                )
            else:
                finish_call(tx, turn, receipt.call_id, answer.result, is_error=answer.is_error)
            tx.wake(turn)
        return await turn_message(tx.connection, turn)
