"""What calls and operators do to an account's credit."""

from collections import Counter
from datetime import datetime, timedelta

from ..contracts import limits, pb
from ..contracts.errors import Invalid, NotFound, WrongState
from ..db.changes import Draft
from ..db.queries import grants
from ..db.queries.ledger import charge_and_refunds
from ..db.queries.model_calls import ModelCall
from ..rules import credit
from ..rules.admission import BALANCE, Budget
from ..rules.credit import Grant
from ..rules.funds import Funds, Released
from . import ledger
from .reckoning import Reckoning, reckoned

_MOST_MICROS = 10 * limits.MICROS


def reckon(draft: Draft, account_id: str) -> None:
    with reckoned(draft, account_id):
        pass


def current_funds(draft: Draft, account_id: str) -> Funds:
    """With every grant and expiry whose time has come, whether or not the sweep has seen to it."""
    if (due_time := draft.funds(account_id).due_time) and due_time <= draft.now:
        reckon(draft, account_id)
    return draft.funds(account_id)


def balance_budget(draft: Draft, account_id: str, overrun: tuple[str, int] = ("", 0)) -> Budget:
    """`overrun` is a call's id and its price, where that has turned out higher than its hold."""
    funds = current_funds(draft, account_id)
    held = funds.held_micros
    # Without a lock, all holds count against the credit that has not expired, which is safe.
    if funds.expiring_micros and draft.is_locked:
        reckoning, (call_id, price) = Reckoning(draft, account_id), overrun
        holds = [h._replace(micros=price) if h.id == call_id else h for h in reckoning.holds]
        held -= credit.covered(reckoning.grants.values(), holds)
    return Budget(BALANCE, "cost", funds.room_micros, held)


def next_credit_time(draft: Draft, account_id: str) -> datetime | None:
    draft.lock_account(account_id)
    known = draft.credit.get(account_id) or draft.read(grants.read_credit, account_id)
    return credit.next_credit_time(known)


def charge(draft: Draft, call: ModelCall, record: pb.UsageRecorded) -> None:
    """Post a usage record with the grants that it draws on, and release its call's hold."""
    account_id, micros = call.account_id, record.charged_micros

    def post(draws: list[pb.Draw]) -> None:
        record.draws.extend(draws)
        released = Released(call.hold_micros, call.terms.slots)
        ledger.post(draft, account_id, pb.BillingEvent(usage_recorded=record), -micros, released)

    funds = current_funds(draft, account_id)
    if funds.has_one_payer_for(micros):
        post([pb.Draw(grant_id=funds.first_grant_id or "", amount_micros=micros)] * bool(micros))
        return
    with reckoned(draft, account_id) as reckoning:
        payers = credit.payers(list(reckoning.grants.values()), call.admit_time)
        post(reckoning.take(payers, micros))
        reckoning.settled.add(call.id)


def _require_room_for(reckoning: Reckoning, amount_micros: int) -> None:
    to_come = sum(g.amount_micros for g in reckoning.grants.values() if g.state == "scheduled")
    if reckoning.funds.balance_micros + to_come + amount_micros > _MOST_MICROS:
        raise Invalid("amount_micros", f"would take the balance past {_MOST_MICROS}")


def grant(
    draft: Draft,
    account_id: str,
    amount_micros: int,
    request_id: str,
    effective_time: datetime | None = None,
    expire_time: datetime | None = None,
    priority: int = 0,
) -> str:
    """Returns the grant's id."""
    with reckoned(draft, account_id) as reckoning:
        effective_time = effective_time or draft.now
        if expire_time and expire_time <= max(effective_time, draft.now):
            raise Invalid("expire_time", "must be in the future, and after `effective_time`")
        _require_room_for(reckoning, amount_micros)
        terms = {"effective_time": effective_time, "expire_time": expire_time, "priority": priority}
        new = reckoning.new_grant("grant", amount_micros, request_id=request_id, **terms)
        reckoning.catch_up()
    return new.id


def void(draft: Draft, account_id: str, grant_id: str) -> None:
    """It expires now, so the calls in flight can still draw on it."""
    with reckoned(draft, account_id) as reckoning:
        found = reckoning.find(grant_id)
        if found.state in ("expiring", "expired") or found.void_time or found.end_time <= draft.now:
            return
        # Their workers' clocks may be ahead of this one.
        admissions = (hold.admit_time + timedelta(microseconds=1) for hold in reckoning.holds)
        found = reckoning.change(found, void_time=max([draft.now, *admissions]))
        if found.state == "active":
            reckoning.change(found, state="expiring")
        else:
            reckoning.change(found, state="expired", remaining_micros=0)


def adjust(draft: Draft, account_id: str, adjusted: pb.BalanceAdjusted) -> None:
    with reckoned(draft, account_id) as reckoning:
        if adjusted.amount_micros < min(-reckoning.free_micros, 0):
            raise WrongState(f"the account has only {reckoning.free_micros} micros free")
        _require_room_for(reckoning, adjusted.amount_micros)
        reckoning.post(adjusted.amount_micros, balance_adjusted=adjusted)
        reckoning.match_balance("adjustment")


def refund(draft: Draft, request: pb.RefundChargeRequest) -> None:
    """Without an amount, all that is left of the call's charge."""
    account_id, call_id = request.account_id, request.model_call_id
    with reckoned(draft, account_id) as reckoning:
        if not (events := draft.read(charge_and_refunds, account_id, call_id)):
            raise NotFound("model call", call_id)
        left = _unrefunded(events)
        if not 0 < (amount := request.amount_micros or left.total()) <= left.total():
            raise WrongState(f"{left.total()} micros of that call are left to refund")
        _require_room_for(reckoning, amount)
        refunded = pb.ChargeRefunded(
            amount_micros=amount,
            request_id=request.request_id,
            reason=request.reason,
            model_call_id=call_id,
        )
        # What was drawn last goes back first, as if the charge had been smaller.
        for grant_id, drawn in reversed(left.items()):
            if part := min(amount, drawn):
                refunded.draws.add(grant_id=grant_id, amount_micros=part)
                amount -= part
        reckoning.post(refunded.amount_micros, charge_refunded=refunded)
        for draw in refunded.draws:
            if draw.grant_id:
                _give_back(reckoning, reckoning.find(draw.grant_id), draw.amount_micros)
        reckoning.match_balance("refund")


def _unrefunded(events: list[pb.BillingEvent]) -> Counter[str]:
    """By grant, in the order of the draws. What names no grant counts as the credit line's."""
    record, left = events[0].usage_recorded, Counter[str]()
    for draw in record.draws or [pb.Draw(amount_micros=record.charged_micros)]:
        left[draw.grant_id] += draw.amount_micros
    for refunded in (event.charge_refunded for event in events[1:]):
        for draw in refunded.draws or [pb.Draw(amount_micros=refunded.amount_micros)]:
            left[draw.grant_id] -= draw.amount_micros
    return left


def _give_back(reckoning: Reckoning, to: Grant, micros: int) -> None:
    if to.void_time or to.end_time <= reckoning.draft.now or to.state not in ("active", "spent"):
        reckoning.expire(to.id, micros, "refunded")
    else:
        remaining = min(to.remaining_micros + micros, to.amount_micros)
        reckoning.change(to, remaining_micros=remaining, state="active")


def grant_message(shown: Grant) -> pb.Grant:
    fields = shown._asdict()
    return pb.Grant(**{field.name: fields[field.name] for field in pb.Grant.DESCRIPTOR.fields})
