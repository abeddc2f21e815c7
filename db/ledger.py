"""Appending to the ledger, which is the only way that a balance changes."""

from dataclasses import dataclass
from datetime import date
from functools import partial

from ..contracts import pb
from ..contracts.errors import NotFound
from ..contracts.ids import new_id
from .limits import ADD_SPEND
from .notifications import EVENTS
from .statement import Statement
from .transaction import Transaction

# One statement, because the account is the hot row.
_POST = f"""
    account AS (
        UPDATE accounts SET balance_micros = balance_micros + $2, held_micros = held_micros - $3,
            open_calls = open_calls - $4, last_sequence = last_sequence + 1
        FROM allowed WHERE id = $1 RETURNING *
    ), entry AS (
        INSERT INTO ledger (account_id, sequence, time, amount_micros, balance_after_micros, id,
            kind, body, model_call_id, model, workspace, user_name, session_id, cost_micros, tokens)
        SELECT id, last_sequence, clock_timestamp(), $2, balance_micros,
            $5, $6, $7, $8, $9, $10, $11, $12, $13, $14 FROM account
    ), spent AS ({
    ADD_SPEND.format(workspace="$10", user="$11", day="$15", amounts="-$2, $16, 0", when="$4 = 1")
})"""
_AFTERWARDS = "SELECT balance_micros, low_balance_micros, contended_until > now() FROM account"
# Nobody waits for the account's holds, and this amount does not take it past its threshold.
_NOTHING_FOLLOWS = """
    SELECT FROM accounts WHERE id = $1 AND contended_until <= now()
        AND NOT (balance_micros + $2 <= low_balance_micros AND low_balance_micros < balance_micros)
    FOR NO KEY UPDATE"""

ALL_ACCOUNTS = "*"


@dataclass(frozen=True, slots=True)
class Release:
    """The hold that a usage record gives back, and what the call counts against limits."""

    hold_micros: int
    day: date
    tokens: int


async def post(
    tx: Transaction,
    account_id: str,
    event: pb.BillingEvent,
    amount_micros: int = 0,
    release: Release | None = None,
) -> bool:
    """Append an event and move the balance. Returns whether turns may be waiting for holds."""
    kind = event.WhichOneof("kind")
    assert kind
    totals: tuple[object, ...] = (None,) * 6
    if kind == "usage_recorded":
        record, used = event.usage_recorded, event.usage_recorded.usage
        tokens = [getattr(used, field.name) for field in used.DESCRIPTOR.fields]
        who = (record.model, record.workspace, record.user, record.session_id)
        totals = (*who, record.cost_micros, tokens)
    values = (
        *(account_id, amount_micros, release.hold_micros if release else 0, int(bool(release))),
        *(new_id("evt"), kind, event.SerializeToString()),
        getattr(getattr(event, kind), "model_call_id", None),
        *totals,
        *((release.day, release.tokens) if release else (None, 0)),
    )
    for key in (account_id, ALL_ACCOUNTS):
        tx.after_commit(partial(tx.database.notifications.send, EVENTS, key))
    if tx.assumes(_NOTHING_FOLLOWS, account_id, amount_micros):
        await tx.change(_POST, *values)
        return False
    row = await Statement().add(_POST, *values).run(tx.connection, _AFTERWARDS)
    if row is None:
        raise NotFound("account", account_id)
    balance, threshold, is_contended = row
    if balance <= threshold < balance - amount_micros:
        low = pb.BillingEvent(low_balance=pb.LowBalance(threshold_micros=threshold))
        await post(tx, account_id, low)
    return bool(is_contended)


async def note_shortage(tx: Transaction, account_id: str) -> None:
    """The locked account's balance has stopped a turn, which can happen above its threshold."""
    [row] = await tx.connection.fetch(
        """SELECT low_balance_micros, kind FROM accounts a
           LEFT JOIN ledger ON account_id = a.id AND sequence = last_sequence WHERE a.id = $1""",
        account_id,
    )
    if row["kind"] != "low_balance":
        low = pb.LowBalance(threshold_micros=row["low_balance_micros"])
        await post(tx, account_id, pb.BillingEvent(low_balance=low))
