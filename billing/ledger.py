"""Posting to the ledger."""

from functools import partial

from ..contracts import pb
from ..db.changes import Draft
from ..db.effects import Notify
from ..db.notifications import EVENTS
from ..db.queries import ledger
from ..db.queries.feed import ALL_ACCOUNTS
from ..rules import funds
from ..rules.funds import Released

_NOTHING = Released()


def post(
    draft: Draft,
    account_id: str,
    event: pb.BillingEvent,
    amount_micros: int = 0,
    released: Released = _NOTHING,
) -> None:
    """Append an event and move the balance. Money moves through `credit`, which keeps the grants."""
    before = draft.funds(account_id)
    after = draft.change_funds(
        account_id, partial(funds.after_event, amount_micros=amount_micros, released=released)
    )
    draft.write(ledger.append(account_id, draft.new_id("evt"), event, amount_micros, released))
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
