"""Limits: which of them apply to a turn, what is left of them, and who may change them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta

from ..contracts import pb
from ..contracts.errors import Denied, Invalid, NotFound, WrongState
from ..contracts.money import limit_enums
from ..db.changes import Draft
from ..db.effects import WakeLines
from ..db.queries import limits
from ..db.queries.limits import Limit
from ..rules.admission import Budget
from ..rules.funds import Funds
from . import ledger

_PERIODS = {"day": "daily ", "month": "monthly ", "": ""}


def limit_message(limit: Limit) -> pb.Limit:
    return pb.Limit(
        id=limit.id,
        plan=limit.plan,
        subject=limit.subject,
        amount=limit.amount,
        used=limit.used,
        held=limit.held,
        set_by_admin=limit.set_by_admin,
        **limit_enums(limit.scope, limit.meter, limit.period),
    )


def key_of(limit: pb.Limit) -> dict[str, str]:
    """What tells it from its owner's other limits, as it is stored."""
    period = pb.LimitPeriod.Name(limit.period) if limit.period else ""
    return {
        "scope": pb.LimitScope.Name(limit.scope).removeprefix("LIMIT_SCOPE_").lower(),
        "subject": limit.subject,
        "meter": pb.LimitMeter.Name(limit.meter).removeprefix("LIMIT_METER_").lower(),
        "period": period.removeprefix("LIMIT_PERIOD_").lower(),
    }


def in_force(matching: Sequence[Limit]) -> list[Limit]:
    """A subject's own limit replaces the one for each, but an account cannot so lift the admin's."""

    def replaces(own: Limit, general: Limit) -> bool:
        is_alike = (own.scope, own.meter, own.period) == (
            general.scope,
            general.meter,
            general.period,
        )
        return is_alike and not own.is_for_each and own.set_by_admin >= general.set_by_admin

    return [
        limit
        for limit in matching
        if not (limit.is_for_each and any(replaces(own, limit) for own in matching))
    ]


def applying(draft: Draft, funds: Funds, subjects: Mapping[str, str], day: date) -> list[Limit]:
    if not funds.has_limits:
        return []
    return in_force(draft.read(limits.matching, funds.account_id, day, tuple(subjects.items())))


def budget(limit: Limit) -> Budget:
    next_start = {
        "day": limit.period_start + timedelta(days=1),
        "month": (limit.period_start + timedelta(days=31)).replace(day=1),
    }.get(limit.period)
    return Budget(
        name=f"the {limit.scope}'s {_PERIODS[limit.period]}{limit.meter} limit ({limit.id})",
        meter=limit.meter,
        room=limit.amount - limit.used,
        held=limit.held,
        limit_id=limit.id,
        resets=datetime.combine(next_start, time(), UTC) if next_start else None,
        scope=limit.scope,
        subject=limit.subject,
        period=limit.period,
    )


def report_reached(draft: Draft, account_id: str, limit: Limit, turn_id: str) -> None:
    """Once for each subject in each period, and again if the limit's amount has changed."""
    last = draft.read(limits.last_reached, account_id, limit)
    if last and last != (limit.period_start, limit.amount):
        draft.write(limits.mark_reached(account_id, limit))
        reached = pb.LimitReached(limit=limit_message(limit), turn_id=turn_id)
        ledger.post(draft, account_id, pb.BillingEvent(limit_reached=reached))


def set_ceiling(draft: Draft, account_id: str, scope: str, subject: str, micros: int) -> None:
    """On a turn or a session that is being created."""
    key = {"scope": scope, "subject": subject, "meter": "cost", "period": "", "set_by_admin": False}
    draft.write(limits.expect_limits(account_id))
    draft.write(limits.put(draft.new_id("lim"), account_id, micros, **key))


def set_limit(draft: Draft, account_id: str, amount: int, key: Mapping[str, object]) -> Limit:
    """`key` has a value for each name in `limits.KEY`."""
    scope, subject = str(key["scope"]), str(key["subject"])
    if is_ceiling := scope in ("turn", "session"):
        if (root_id := draft.read(limits.root_of, account_id, scope, subject)) is None:
            raise NotFound(scope, subject)
        if root_id != subject:
            raise Invalid("limit.subject", f"is a delegate's {scope}; set the ceiling on {root_id}")
    draft.lock_account(account_id)
    if is_ceiling and key["set_by_admin"]:
        # A ceiling has one amount, so the admin's replaces the one that the caller gave.
        draft.write(limits.delete(account_id=account_id, **{**key, "set_by_admin": False}))
    limit_id, today = draft.new_id("lim"), draft.now.astimezone(UTC).date()
    draft.write(limits.expect_limits(account_id), limits.put(limit_id, account_id, amount, **key))
    draft.after_commit(WakeLines(account_id))
    return draft.read(limits.once_put, account_id, today, limit_id, amount, tuple(key.items()))


def delete_limit(draft: Draft, account_id: str, limit_id: str, *, by_admin: bool) -> None:
    draft.lock_account(account_id)
    if not (found := draft.read(limits.set_by, account_id, limit_id)):
        raise NotFound("limit", limit_id)
    is_admins, plan = found
    if is_admins and not by_admin:
        raise Denied(f"limit {limit_id} was set with the admin key")
    if plan:
        raise WrongState(
            f"limit {limit_id} is plan {plan!r}'s; change the plan, or set one over it"
        )
    draft.write(limits.delete(id=limit_id))
    draft.after_commit(WakeLines(account_id))
