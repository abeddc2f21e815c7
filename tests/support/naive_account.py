"""An account as the manual describes it, with no cleverness: punctual, and one micro at a time."""

import copy
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

FOR_EVER = datetime.max.replace(tzinfo=UTC)
CREDIT_LINE = None


@dataclass
class NaiveGrant:
    source: str
    left: int
    starts: datetime
    ends: datetime = FOR_EVER
    priority: int = 0
    has_started: bool = False

    @property
    def key(self):
        return self.source, self.starts


def month_after(anniversary, time):
    """Found by walking through the calendar."""
    day = time.replace(hour=anniversary.hour, minute=anniversary.minute, second=anniversary.second)
    day = day.replace(microsecond=anniversary.microsecond)
    while True:
        is_last_day = (day + timedelta(days=1)).day == 1
        if day > time and (
            day.day == anniversary.day or (is_last_day and day.day < anniversary.day)
        ):
            return day
        day += timedelta(days=1)


class NaiveAccount:
    def __init__(self, now, credit_line):
        self.now, self.credit_line, self.debt = now, credit_line, 0
        self.grants, self.expired = [], Counter()
        # By id: when it was admitted and what it holds, or once it is settled, who paid each micro.
        self.calls, self.paid = {}, {}
        self.monthly = self.anniversary = self.renews = None
        self.this_period = self.repaid = 0

    @property
    def balance(self):
        return sum(grant.left for grant in self.grants if grant.has_started) - self.debt

    def _live(self):
        live = [g for g in self.grants if g.has_started and g.ends > self.now and g.left]
        return sorted(live, key=lambda g: (g.priority, g.ends, g.starts))

    def _spend(self, micros, admitted=None):
        """Returns who paid each micro."""
        payers = []
        for _ in range(micros):
            ended = [
                g for g in self.grants if admitted and admitted < g.ends <= self.now and g.left
            ]
            grant = next(iter(sorted(ended, key=lambda g: g.ends) + self._live()), CREDIT_LINE)
            if grant:
                grant.left -= 1
            else:
                self.debt += 1
            payers.append(grant)
        return payers

    def _tidy(self):
        for grant in self.grants:
            grant.has_started |= grant.starts <= self.now
        debt, self.debt = self.debt, 0
        self._spend(debt)
        for grant in self.grants:
            is_awaited = any(time < grant.ends and hold for time, hold in self.calls.values())
            if grant.ends <= self.now and grant.left and not is_awaited:
                self.expired[grant.key] += grant.left
                grant.left = 0
        for grant in reversed([grant for grant in self._live() if grant.source == "plan"]):
            while grant.left and self.this_period > (self.monthly or 0) and self.free() > 0:
                grant.left -= 1
                self.this_period -= 1
                self.expired[grant.key] += 1

    def wait_until(self, time):
        while self.now < time:
            times = [t for grant in self.grants for t in (grant.starts, grant.ends)]
            times += [self.renews] * (self.monthly is not None)
            self.now = min(t for t in (*times, time) if t > self.now)
            if self.monthly is not None and self.now == self.renews:
                self.renews, self.this_period = month_after(self.anniversary, self.now), 0
                self.repaid = 0
                self._top_up()
            self._tidy()

    def _top_up(self):
        if self.monthly > self.this_period:
            lacking, self.this_period = self.monthly - self.this_period, self.monthly
            self.grants.append(NaiveGrant("plan", lacking, self.now, self.renews))
            self.repaid += min(lacking, self.debt)

    def free(self, without=None, after_paying=0):
        """What would be left to spend if every call in flight took all that it holds."""
        future = copy.deepcopy(self)
        for call_id, (admitted, hold) in sorted(self.calls.items(), key=lambda call: call[1]):
            future._spend(after_paying if call_id == without else hold, admitted)
        return sum(grant.left for grant in future._live()) + self.credit_line - future.debt

    def grant(self, micros, starts, ends, priority):
        self.grants.append(NaiveGrant("grant", micros, starts, ends or FOR_EVER, priority))
        self._tidy()

    def void(self, grant):
        if grant.ends > self.now:
            grant.ends = self.now
            grant.left *= grant.has_started
            self._tidy()

    def _add_lasting(self, source, micros):
        repaid = min(micros, self.debt)
        self.debt -= repaid
        if micros > repaid:
            self.grants.append(NaiveGrant(source, micros - repaid, self.now))
        self._tidy()

    def adjust(self, micros):
        if micros < 0:
            self._spend(-micros)
        else:
            self._add_lasting("adjustment", micros)

    def settle(self, call_id, price):
        while self.free(call_id, after_paying=price) < 0:
            price -= 1
        admitted, _ = self.calls.pop(call_id)
        self.paid[call_id] = self._spend(price, admitted)
        self._tidy()
        return self.paid[call_id]

    def refund(self, call_id, micros):
        payers = [self.paid[call_id].pop() for _ in range(micros)]
        for grant in filter(None, payers):
            if grant.ends > self.now:
                grant.left += 1
            else:
                self.expired[grant.key] += 1
        self._add_lasting("refund", payers.count(CREDIT_LINE))

    def change_plan(self, monthly):
        """None is no plan."""
        if monthly == self.monthly:
            return
        if not self.renews or self.renews <= self.now:
            self.anniversary, self.this_period, self.repaid = self.now, 0, 0
            self.renews = month_after(self.now, self.now)
        self.monthly = monthly
        if monthly:
            self._top_up()
        self._tidy()
        while self.repaid and self.this_period > (monthly or 0) and self.free() > 0:
            self._spend(1)
            self.this_period -= 1
            self.repaid -= 1
