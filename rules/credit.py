"""Grants: the order in which they are spent, what expired ones still cover, and anniversaries."""

import calendar
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

NEVER = datetime.max.replace(tzinfo=UTC)
GrantState = Literal["scheduled", "active", "spent", "expiring", "expired"]


class Grant(NamedTuple):
    id: str
    account_id: str
    source: str
    request_id: str
    amount_micros: int
    remaining_micros: int
    priority: int
    state: GrantState
    create_time: datetime
    effective_time: datetime
    expire_time: datetime | None = None
    void_time: datetime | None = None

    @property
    def end_time(self) -> datetime:
        return self.void_time or self.expire_time or NEVER


class Subscription(NamedTuple):
    """An account's place in its plan's months. Leaving the plan does not end the period."""

    plan: str | None = None
    monthly_credit_micros: int = 0
    anniversary: datetime | None = None
    renew_time: datetime | None = None
    # The credit that the account should have had in this period, and what it has had and kept. The
    # second is the higher after a downgrade, by what was spent or is held.
    entitled_micros: int = 0
    period_micros: int = 0
    # The part of that which paid back the credit line.
    repaid_micros: int = 0

    @property
    def excess_micros(self) -> int:
        return max(self.period_micros - self.entitled_micros, 0)

    @property
    def owed_again_micros(self) -> int:
        """Of the excess, what went to pay back the credit line."""
        return min(self.excess_micros, self.repaid_micros)


class Credit(NamedTuple):
    """An account's grants that have something left, or will have."""

    grants: tuple[Grant, ...]
    subscription: Subscription
    # Calls that the decision has settled, though a query would still find them open.
    settled: frozenset[str] = frozenset()


class Hold(NamedTuple):
    id: str
    admit_time: datetime
    micros: int


def _spending_order(grant: Grant) -> tuple[int, datetime, datetime, datetime, str]:
    return grant.priority, grant.end_time, grant.effective_time, grant.create_time, grant.id


def active(grants: Iterable[Grant]) -> list[Grant]:
    """In the order in which they are spent."""
    return sorted((grant for grant in grants if grant.state == "active"), key=_spending_order)


def expiring(grants: Iterable[Grant]) -> list[Grant]:
    """The first to end comes first, because the fewest calls can draw on it."""
    found = (grant for grant in grants if grant.state == "expiring")
    return sorted(found, key=lambda grant: (grant.end_time, _spending_order(grant)))


def payers(grants: Sequence[Grant], admit_time: datetime) -> list[Grant]:
    """The grants that a call draws on, in order. The credit line lies beneath them all."""
    return [grant for grant in expiring(grants) if admit_time < grant.end_time] + active(grants)


def held_before(holds: Iterable[Hold], time: datetime) -> int:
    return sum(hold.micros for hold in holds if hold.admit_time < time)


def covered(grants: Iterable[Grant], holds: Sequence[Hold]) -> int:
    """How much of these holds expired credit will pay, and so other credit need not."""
    total = 0
    for grant in expiring(grants):
        total += min(grant.remaining_micros, held_before(holds, grant.end_time) - total)
    return total


def next_anniversary(anniversary: datetime, after: datetime) -> datetime:
    """In a month that lacks its day, it is the last day. Both times are in UTC."""

    def in_month(months: int) -> datetime:
        year, month = months // 12, months % 12 + 1
        day = min(anniversary.day, calendar.monthrange(year, month)[1])
        return anniversary.replace(year=year, month=month, day=day)

    this_month = after.year * 12 + after.month - 1
    return time if (time := in_month(this_month)) > after else in_month(this_month + 1)


def next_credit_time(credit: Credit) -> datetime | None:
    times = [grant.effective_time for grant in credit.grants if grant.state == "scheduled"]
    if credit.subscription.monthly_credit_micros and credit.subscription.renew_time:
        times.append(credit.subscription.renew_time)
    return min(times, default=None)
