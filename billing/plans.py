"""Plans, and an account's terms: which plan it is on, and what it has in place of the plan's."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from ..contracts import pb
from ..contracts.errors import Invalid, WrongState
from ..db.changes import Draft
from ..db.effects import WakeLines
from ..db.queries import accounts, limits, plans
from ..rules.credit import Subscription, next_anniversary
from .limits import key_of
from .reckoning import Reckoning, reckoned


def put_plan(draft: Draft, plan: pb.Plan) -> None:
    """A limit that the plan had before keeps its id."""
    draft.write(plans.put(plan))
    owner, dropped = (
        plans.owner_of_limits(plan.name),
        dict(draft.read(plans.lock_limits, plan.name)),
    )
    for limit in plan.limits:
        key = key_of(limit)
        dropped.pop(tuple(key.values()), None)
        draft.write(limits.put(draft.new_id("lim"), owner, limit.amount, **key, set_by_admin=True))
    draft.write(*(limits.delete(id=limit_id) for limit_id in dropped.values()))
    draft.after_commit(*map(WakeLines, draft.read(plans.accounts_in_line, plan.name)))


def set_terms(draft: Draft, account_id: str, terms: Mapping[str, Any]) -> None:
    """By the names of the fields of `AccountTerms`. Those that are not given stay as they are."""
    with reckoned(draft, account_id) as reckoning:
        if (line := terms.get("credit_line_micros")) is not None:
            if reckoning.funds.credit_line_micros - line > max(reckoning.free_micros, 0):
                raise WrongState("the account owes or holds more than that credit line")
            draft.change_funds(account_id, lambda funds: funds._replace(credit_line_micros=line))
        draft.write(*accounts.set_terms(account_id, terms))
        plan = terms.get("plan", reckoning.subscription.plan) or None
        _subscribe(reckoning, plan, terms.get("anniversary"))
    draft.after_commit(WakeLines(account_id))


def _subscribe(reckoning: Reckoning, plan: str | None, anniversary: datetime | None) -> None:
    """The period goes on, with the new plan's credit less what has been spent of the old one's."""
    draft, period = reckoning.draft, reckoning.subscription
    is_running = period.renew_time is not None and period.renew_time > draft.now
    if anniversary and not plan:
        raise Invalid("terms.anniversary", "needs a plan")
    if anniversary and is_running and anniversary != period.anniversary:
        raise WrongState(
            f"the anniversary cannot change in a period, which runs to {period.renew_time}"
        )
    if plan == period.plan:
        return
    if not is_running:
        anniversary = anniversary or draft.now
        renew_time = next_anniversary(anniversary, draft.now)
        period = Subscription(anniversary=anniversary, renew_time=renew_time)
    monthly = draft.read(plans.get_plan, plan).monthly_credit_micros if plan else 0
    reckoning.subscription = period._replace(plan=plan, monthly_credit_micros=monthly)
    _take_back_excess(reckoning)
    reckoning.top_up_period(draft.now)
    reckoning.catch_up()
    draft.write(limits.expect_limits(reckoning.account_id))


def _take_back_excess(reckoning: Reckoning) -> None:
    """As far as it is neither spent nor held."""
    period = reckoning.subscription
    excess = min(period.period_micros - period.monthly_credit_micros, reckoning.free_micros)
    of_plan = [grant for grant in reversed(reckoning.active) if grant.source == "plan"]
    taken = [draw for draw in reckoning.take(of_plan, max(excess, 0)) if draw.grant_id]
    for draw in taken:
        reckoning.expire(draw.grant_id, draw.amount_micros, "plan_changed")
    kept = period.period_micros - sum(draw.amount_micros for draw in taken)
    reckoning.subscription = period._replace(period_micros=kept)
