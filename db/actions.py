"""Callers' claims on pending actions, and their answers."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, timedelta
from functools import partial

from ..contracts import pb
from ..contracts.errors import AlreadyExists, Claimed, NotFound, WrongState
from ..contracts.history import Part
from ..rules.tools import OUTCOME_UNKNOWN
from .database import Database, Reader
from .notifications import ATTEMPTS
from .receipts import close_action, finish_call, finish_unknown, receipt_of
from .rows import TurnRow
from .transaction import Transaction, transaction
from .turn_view import ACTION_COLUMNS, action_message, turn_message

# Nobody can renew a claim while Postgres is away, so none lapses this soon after its start.
_RESTART_GRACE = timedelta(seconds=15)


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
        if self.state != "resolved":
            self.require_open()
        return self.state == "resolved"

    def require_open(self) -> None:
        if self.state != "open":
            why = {
                "resolved": "has been answered",
                "expired": "has expired, or the claim on it has lapsed",
                "closed": "was closed when its turn ended",
            }
            raise WrongState(f"action {self.action.id} {why[self.state]}")


@dataclass(frozen=True, slots=True)
class Answer:
    # Its outcome, and who gave it.
    resolved: pb.ActionResolved
    # None lets the call run.
    result: tuple[Part, ...] | None
    is_error: bool = False


def approvals_key(turn_id: str) -> str:
    """The notification that tells a running attempt of an approval."""
    return f"{turn_id}/approved"


async def find_action(reader: Reader, account_id: str, action_id: str) -> StoredAction:
    row = await reader.fetchrow(
        f"""SELECT {ACTION_COLUMNS}, state, answer_digest, s.root_id
            FROM actions a JOIN sessions s ON s.id = a.session_id
            WHERE a.id = $1 AND a.account_id = $2 AND s.delete_time IS NULL""",
        *(action_id, account_id),
    )
    if row is None:
        raise NotFound("action", action_id)
    return StoredAction(action_message(row), row["state"], row["answer_digest"], row["root_id"])


async def resolve_action(
    database: Database, account_id: str, action: pb.Action, digest: bytes, answer: Answer
) -> pb.Turn:
    async with transaction(database) as tx:
        turn = await tx.turn(action.turn_id, account_id)
        if not (await find_action(tx.connection, account_id, action.id)).is_answered(digest):
            _require_unexpired(tx, action)
            receipt = receipt_of(turn, action.call.id)
            await close_action(tx, turn, receipt, answer.resolved, digest)
            if answer.result is None:
                receipt.state = "approved"
                tx.after_commit(
                    partial(database.notifications.send, ATTEMPTS, approvals_key(turn.id))
                )
            else:
                finish_call(tx, turn, receipt.call_id, answer.result, is_error=answer.is_error)
            tx.wake(turn)
        return await turn_message(tx.connection, turn)


async def claim_action(
    database: Database, account_id: str, found: pb.Action, claimant: str, lease: timedelta
) -> pb.Action:
    """Give the claimant the sole right to run the call, or renew that right."""
    async with transaction(database) as tx:
        turn = await tx.turn(found.turn_id, account_id)
        stored = await find_action(tx.connection, account_id, found.id)
        stored.require_open()
        action = stored.action
        _require_unexpired(tx, action)
        is_anothers = action.claimant not in ("", claimant)
        may_take_over = _has_lapsed(tx, action) and receipt_of(turn, action.call.id).idempotent
        if is_anothers and not may_take_over:
            raise Claimed(f"action {action.id} is claimed by {action.claimant!r}")
        await tx.connection.execute(
            "UPDATE actions SET claimant = $2, claim_expire_time = $3 WHERE id = $1",
            *(action.id, claimant, tx.now + lease),
        )
        action.claimant = claimant
        action.claim_expire_time.FromDatetime(tx.now + lease)
        tx.forget()
    return action


def _require_unexpired(tx: Transaction, action: pb.Action) -> None:
    if action.expire_time.ToDatetime(UTC) <= tx.now:
        raise WrongState(f"action {action.id} has expired")


def _has_lapsed(tx: Transaction, action: pb.Action) -> bool:
    return bool(action.claimant) and action.claim_expire_time.ToDatetime(UTC) <= tx.now


async def end_lapsed_claims(database: Database) -> None:
    """Their claimants are taken to have died while they ran the calls."""
    rows = await database.pool.fetch(
        """SELECT id, account_id, turn_id FROM actions
           WHERE state = 'open' AND claim_expire_time < now()
           AND pg_postmaster_start_time() < now() - $1::interval LIMIT 200""",
        _RESTART_GRACE,
    )
    for action_id, account_id, turn_id in rows:
        with suppress(NotFound):
            async with transaction(database) as tx:
                turn = await tx.turn(turn_id)
                stored = await find_action(tx.connection, account_id, action_id)
                if stored.state == "open" and _has_lapsed(tx, stored.action):
                    await _end_claim(tx, turn, stored.action)


async def _end_claim(tx: Transaction, turn: TurnRow, action: pb.Action) -> None:
    receipt = receipt_of(turn, action.call.id)
    if receipt.idempotent:
        # The last claimant's name stays in the row, to show that the call may have run.
        query = "UPDATE actions SET claim_expire_time = NULL WHERE id = $1"
        await tx.connection.execute(query, action.id)
        # This event tells those who follow the turn to try again.
        for turn_id in {turn.id, turn.root_turn_id}:
            tx.announce(await tx.turn(turn_id))
    else:
        lapsed = pb.ActionResolved(outcome="lapsed", resolved_by=action.claimant)
        await close_action(tx, turn, receipt, lapsed)
        finish_unknown(tx, turn, receipt.call_id, f"Its caller went silent. {OUTCOME_UNKNOWN}")
        tx.wake(turn)
