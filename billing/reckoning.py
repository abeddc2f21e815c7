"""Reckoning an account's grants: bringing them up to date with its balance and with the clock.

Most charges fit in the grant that is spent first. They only move the balance, and the next reckoning
takes the difference from that grant. Whatever else touches credit happens inside a reckoning, under
the account's lock. Grants take effect, expire and renew in the order of their times, so a reckoning
that comes late ends where punctual ones would have.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from ..contracts import pb
from ..contracts.money import timestamp
from ..db.changes import Draft
from ..db.effects import WakeLines
from ..db.queries import grants
from ..rules import credit
from ..rules.credit import NEVER, Credit, Grant, Hold
from ..rules.funds import Funds
from . import ledger

# A grant that waits for calls ends with the last of them. This stands behind that.
_RECHECK = timedelta(minutes=1)
_ALWAYS = datetime.fromtimestamp(0, UTC)


@contextmanager
def reckoned(draft: Draft, account_id: str) -> Iterator["Reckoning"]:
    reckoning = Reckoning(draft, account_id)
    reckoning.match_balance("balance")
    reckoning.catch_up()
    reckoning.take_back_excess()
    yield reckoning
    reckoning.end_expiring()
    reckoning.take_back_excess()
    reckoning.save()


class Reckoning:
    def __init__(self, draft: Draft, account_id: str) -> None:
        self.draft, self.account_id = draft, account_id
        self._funds_before = draft.lock_account(account_id)
        self._before = draft.credit.get(account_id) or draft.read(grants.read_credit, account_id)
        self.grants = {grant.id: grant for grant in self._before.grants}
        self.subscription = self._before.subscription
        self.settled = set(self._before.settled)

    @property
    def funds(self) -> Funds:
        return self.draft.funds(self.account_id)

    @property
    def active(self) -> list[Grant]:
        return credit.active(self.grants.values())

    @property
    def expiring_micros(self) -> int:
        return sum(grant.remaining_micros for grant in credit.expiring(self.grants.values()))

    @property
    def holds(self) -> list[Hold]:
        stored = self.draft.read(grants.open_holds, self.account_id)
        return [hold for hold in stored if hold.id not in self.settled]

    @property
    def free_micros(self) -> int:
        """What can be taken from the account without leaving a hold unpaid."""
        funds, expiring = self.funds, self.expiring_micros
        covered = credit.covered(self.grants.values(), self.holds) if expiring else 0
        room = funds.balance_micros + funds.credit_line_micros - expiring
        return room - (funds.held_micros - covered)

    def find(self, grant_id: str) -> Grant:
        return self.grants.get(grant_id) or self.draft.read(grants.find_grant, grant_id)

    def change(self, grant: Grant, **fields: Any) -> Grant:
        self.grants[grant.id] = changed = grant._replace(**fields)
        return changed

    def post(self, amount_micros: int, **kind: Any) -> None:
        ledger.post(self.draft, self.account_id, pb.BillingEvent(**kind), amount_micros)
        if amount_micros > 0:
            self.draft.after_commit(WakeLines(self.account_id))

    def new_grant(self, source: str, amount_micros: int, **fields: Any) -> Grant:
        """It is scheduled, and by default for now."""
        now = self.draft.now
        ids = (self.draft.new_id("grant"), self.account_id)
        usual = Grant(*ids, source, "", amount_micros, amount_micros, 0, "scheduled", now, now)
        return self.change(usual, **fields)

    def take(self, payers: Iterable[Grant], micros: int) -> list[pb.Draw]:
        """From these grants in order, and then from the credit line. It leaves the balance as it is."""
        draws = []
        for grant in payers:
            if part := min(micros, grant.remaining_micros):
                left = grant.remaining_micros - part
                self.change(grant, remaining_micros=left, state=grant.state if left else "spent")
                draws.append(pb.Draw(grant_id=grant.id, amount_micros=part))
                micros -= part
        return draws + [pb.Draw(amount_micros=micros)] * bool(micros)

    def match_balance(self, source: str) -> None:
        """Grants pay what has been charged or is owed. A surplus becomes a grant that never expires."""
        active = self.active
        total = sum(grant.remaining_micros for grant in active) + self.expiring_micros
        if (surplus := self.funds.balance_micros - total) > 0:
            self.new_grant(source, surplus, state="active")
        else:
            self.take(active, -surplus)

    def catch_up(self) -> None:
        while (time := self._next_time()) <= self.draft.now:
            if self.subscription.plan and self.subscription.renew_time == time:
                self._renew(time)
            # New credit comes first, so that a renewal does not look like a low balance.
            for grant in list(self.grants.values()):
                if grant.state == "scheduled" and grant.effective_time == time:
                    self._take_effect(grant)
            for grant in self.active:
                if grant.end_time == time:
                    self.change(grant, state="expiring")
            self.end_expiring()

    def _next_time(self) -> datetime:
        times = [grant.end_time for grant in self.grants.values() if grant.state == "active"]
        times += [g.effective_time for g in self.grants.values() if g.state == "scheduled"]
        if self.subscription.plan and self.subscription.renew_time:
            times.append(self.subscription.renew_time)
        return min(times, default=NEVER)

    def _renew(self, time: datetime) -> None:
        assert self.subscription.anniversary
        renew_time = credit.next_anniversary(self.subscription.anniversary, time)
        owed = self.subscription.owed_again_micros
        self.subscription = self.subscription._replace(
            renew_time=renew_time, period_micros=owed, repaid_micros=owed
        )
        self.entitle(time)

    def entitle(self, time: datetime) -> None:
        """To the plan's credit for this period. What the account lacks of that is scheduled."""
        period = self.subscription._replace(entitled_micros=self.subscription.monthly_credit_micros)
        if (lacking := period.entitled_micros - period.period_micros) > 0:
            self.new_grant("plan", lacking, effective_time=time, expire_time=period.renew_time)
            period = period._replace(period_micros=period.entitled_micros)
        self.subscription = period

    @property
    def _excess_grants(self) -> list[Grant]:
        """The plan's credit, the newest first, if the account has had more than it is entitled to."""
        has_excess = self.subscription.excess_micros
        return (
            [grant for grant in reversed(self.active) if grant.source == "plan"]
            if has_excess
            else []
        )

    def take_back_excess(self) -> None:
        """After a downgrade. What calls hold is taken once they have released it."""
        period = self.subscription
        if of_plan := self._excess_grants:
            draws = self.take(of_plan, max(min(period.excess_micros, self.free_micros), 0))
            for draw in (draw for draw in draws if draw.grant_id):
                self.expire(draw.grant_id, draw.amount_micros, "plan_changed")
                period = period._replace(period_micros=period.period_micros - draw.amount_micros)
            self.subscription = period
        if period.owed_again_micros:
            self._undo_repayment()

    def _undo_repayment(self) -> None:
        """Otherwise a moment on a larger plan would wipe out what the account owes."""
        period = self.subscription
        if micros := max(min(period.owed_again_micros, self.free_micros), 0):
            adjusted = pb.BalanceAdjusted(amount_micros=-micros, reason="plan_changed")
            self.post(-micros, balance_adjusted=adjusted)
            self.match_balance("adjustment")
        # What is neither free nor held has been spent, and spent credit is not taken back.
        settled = micros if self.funds.held_micros else period.owed_again_micros
        self.subscription = period._replace(
            period_micros=period.period_micros - micros,
            repaid_micros=period.repaid_micros - settled,
        )

    def _take_effect(self, grant: Grant) -> None:
        granted = pb.CreditGranted(
            grant_id=grant.id,
            amount_micros=grant.amount_micros,
            request_id=grant.request_id,
            effective_time=timestamp(grant.effective_time),
            expire_time=timestamp(grant.expire_time),
            priority=grant.priority,
            plan=(self.subscription.plan or "") if grant.source == "plan" else "",
        )
        self.post(grant.amount_micros, credit_granted=granted)
        self.change(grant, state="active")
        self.match_balance(grant.source)
        if grant.source == "plan" and grant.expire_time == (period := self.subscription).renew_time:
            repaid = grant.amount_micros - self.grants[grant.id].remaining_micros
            self.subscription = period._replace(repaid_micros=period.repaid_micros + repaid)

    def end_expiring(self) -> None:
        """What is left of an expired grant goes once no call from before its expiry is open."""
        for grant in credit.expiring(self.grants.values()):
            if not credit.held_before(self.holds, grant.end_time):
                self.change(grant, state="expired", remaining_micros=0)
                reason = "voided" if grant.void_time else "expired"
                self.expire(grant.id, grant.remaining_micros, reason)

    def expire(self, grant_id: str, micros: int, reason: str) -> None:
        expired = pb.CreditExpired(grant_id=grant_id, amount_micros=micros, reason=reason)
        self.post(-micros, credit_expired=expired)

    def save(self) -> None:
        active, expiring = self.active, self.expiring_micros
        due_time = min(self._next_time(), self.draft.now + _RECHECK if expiring else NEVER)
        if self._excess_grants or self.subscription.owed_again_micros:
            # No new call may hold it, so every admission must reckon first.
            due_time = _ALWAYS
        summary: dict[str, Any] = {
            "first_grant_id": active[0].id if active else None,
            "floor_micros": sum(grant.remaining_micros for grant in active[1:]) + expiring,
            "expiring_micros": expiring,
            "due_time": None if due_time == NEVER else due_time,
        }
        funds = self.draft.change_funds(self.account_id, lambda old: old._replace(**summary))
        after = Credit(tuple(self.grants.values()), self.subscription, frozenset(self.settled))
        self.draft.credit[self.account_id] = after
        if (after, funds) != (self._before, self._funds_before):
            unchanged = set(self._before.grants)
            self.draft.write(
                *(grants.put(grant) for grant in after.grants if grant not in unchanged)
            )
            self.draft.write(grants.put_summary(funds, self.subscription))
