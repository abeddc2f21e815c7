"""Plans, and an account's terms: which plan it is on, and what it has in place of the plan's."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from ..contracts import pb
from ..contracts.errors import Invalid, WrongState
from ..db.changes import Draft
from ..db.effects import WakeLines
from ..db.queries import accounts, limits, plans
from ..rules.credit import Subscription, next_anniversary
from .limits import key_of
from .reckoning import Reckoning, reckoned

_CLOCK_SKEW = timedelta(minutes=5)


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


def set_terms(
    draft: Draft, account_id: str, terms: Mapping[str, Any], *, is_new: bool = False
) -> None:
    """By the names of the fields of `AccountTerms`. Those that are not given stay as they are."""
    with reckoned(draft, account_id) as reckoning:
        if (line := terms.get("credit_line_micros")) is not None:
            if reckoning.funds.credit_line_micros - line > max(reckoning.free_micros, 0):
                raise WrongState("the account owes or holds more than that credit line")
            draft.change_funds(account_id, lambda funds: funds._replace(credit_line_micros=line))
        has_plan = terms.get("plan") if is_new else reckoning.subscription.plan
        if terms.get("markup_percent") == 0 and not has_plan:
            # An account without a plan shows a zero, which must not become its own when it is sent back.
            terms = {**terms, "markup_percent": None}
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
    if anniversary and anniversary > draft.now + _CLOCK_SKEW:
        raise Invalid(
            "terms.anniversary", "may not be in the future; give that day of an earlier month"
        )
    if anniversary and is_running and anniversary != period.anniversary:
        raise WrongState(
            f"the anniversary cannot change in a period, which runs to {period.renew_time}"
        )
    if plan == period.plan:
        return
    if not is_running:
        anniversary = anniversary or draft.now
        renew_time = next_anniversary(anniversary, max(anniversary, draft.now))
        period = Subscription(anniversary=anniversary, renew_time=renew_time)
    monthly = draft.read(plans.get_plan, plan).monthly_credit_micros if plan else 0
    reckoning.subscription = period._replace(plan=plan, monthly_credit_micros=monthly)
    reckoning.entitle(draft.now)
    reckoning.catch_up()
    reckoning.take_back_excess()
    draft.write(limits.expect_limits(reckoning.account_id))
