"""Posting to the ledger, and the money that an operator moves."""

from ..contracts import limits, pb
from ..contracts.errors import Invalid, NotFound, WrongState
from ..db.changes import Draft
from ..db.effects import Notify, WakeLines
from ..db.notifications import EVENTS
from ..db.queries import ledger
from ..db.queries.feed import ALL_ACCOUNTS
from ..rules import funds


def post(
    draft: Draft,
    account_id: str,
    event: pb.BillingEvent,
    amount_micros: int = 0,
    hold_micros: int | None = None,
) -> None:
    """Append an event and move the balance. A usage record also releases its call's hold."""
    before = draft.funds(account_id)
    calls = 0 if hold_micros is None else -1
    after = draft.move_funds(account_id, amount_micros, -(hold_micros or 0), calls)
    draft.write(ledger.append(account_id, draft.new_id("evt"), event, amount_micros, hold_micros))
    draft.after_commit(Notify(EVENTS, account_id), Notify(EVENTS, ALL_ACCOUNTS))
    if funds.falls_low(before, after):
        draft.require_locks()
        _post_low_balance(draft, account_id)


def _post_low_balance(draft: Draft, account_id: str) -> None:
    low = pb.LowBalance(threshold_micros=draft.funds(account_id).low_balance_micros)
    post(draft, account_id, pb.BillingEvent(low_balance=low))


def report_shortage(draft: Draft, account_id: str) -> None:
    """The balance has stopped a turn, which can happen above the account's threshold too."""
    if draft.read(ledger.last_kind, account_id) != "low_balance":
        _post_low_balance(draft, account_id)


def move_money(draft: Draft, account_id: str, event: pb.BillingEvent, amount_micros: int) -> None:
    """A grant, an adjustment or a refund."""
    account = draft.lock_account(account_id)
    if account.free_micros + amount_micros < 0:
        raise WrongState(f"the account has only {account.free_micros} micros free")
    if account.balance_micros + amount_micros > 10 * limits.MICROS:
        raise Invalid("amount_micros", f"would take the balance past {10 * limits.MICROS}")
    post(draft, account_id, event, amount_micros)
    if amount_micros > 0:
        draft.after_commit(WakeLines(account_id))


def grant(draft: Draft, account_id: str, amount_micros: int, request_id: str) -> None:
    granted = pb.CreditGranted(amount_micros=amount_micros, request_id=request_id)
    move_money(draft, account_id, pb.BillingEvent(credit_granted=granted), amount_micros)


def refund(draft: Draft, request: pb.RefundChargeRequest) -> None:
    """Without an amount, all that is left of the call's charge."""
    draft.lock_account(request.account_id)
    left = draft.read(ledger.refundable, request.account_id, request.model_call_id)
    if left is None:
        raise NotFound("model call", request.model_call_id)
    if not 0 < (amount := request.amount_micros or left) <= left:
        raise WrongState(f"{left} micros of that call are left to refund")
    refunded = pb.ChargeRefunded(
        amount_micros=amount,
        request_id=request.request_id,
        reason=request.reason,
        model_call_id=request.model_call_id,
    )
    move_money(draft, request.account_id, pb.BillingEvent(charge_refunded=refunded), amount)
