"""Random lives of an account's credit, in Postgres and in a naive model, on the test's own clock."""

import random
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from itertools import groupby

import pytest

from support.deployment import Deployment
from support.naive_account import NaiveAccount
from turngate.billing import admission, credit, settlement
from turngate.billing.plans import set_terms
from turngate.client import pb
from turngate.contracts.errors import WrongState
from turngate.contracts.money import TOOL_CALLS, Bound, Price, Report, Tariff, Usage
from turngate.db.queries import grants
from turngate.db.snapshots import lock_turn
from turngate.turns.tool_charges import terms_of_call

# In the future, so that Postgres's own clock finds nothing due.
START = datetime(datetime.now(UTC).year + 2, 1, 31, 9, tzinfo=UTC)
PLANS = {"": None, "free": 0, "small": 15, "large": 60}
ONE_MICRO_A_USE = terms_of_call("", "tool", Tariff({"": Price({TOOL_CALLS: Decimal(1)})}), "")


@pytest.fixture(scope="module")
async def without_workers(stack, tmp_path_factory):
    deployment = Deployment(stack, tmp_path_factory.mktemp("credit"))
    app = await deployment.start(worker=False)
    for name, micros in list(PLANS.items())[1:]:
        await app.as_admin("PutPlan", plan=pb.Plan(name=name, monthly_credit_micros=micros))
    yield app
    await deployment.close()


class Life:
    def __init__(self, app, seed):
        self.app, self.random, self.id = app, random.Random(seed), f"life-{seed}"
        self.model = NaiveAccount(START, self.random.choice([0, 25]))
        self.open, self.cached = {}, None

    async def begin(self):
        client = await self.app.new_account(self.id, 0, credit_line_micros=1)
        self.turn_id = (await (await client.create_session()).start("go")).turn.id
        await self.app.sql("UPDATE turns SET worker_id = 'the test'")
        terms = {"credit_line_micros": self.model.credit_line}
        await self.decide(partial(set_terms, account_id=self.id, terms=terms))

    async def decide(self, decision):
        """Like a worker, it tries first with the funds that it last saw, however stale."""
        now = self.model.now

        async def lock(connection):
            return replace(await lock_turn(connection, self.turn_id), now=now)

        cached = self.cached and replace(self.cached, now=now, seed=self.random.randbytes(16))
        written = await self.app.node.writer.apply(decision, lock, cached)
        if self.random.random() < 0.6:
            self.cached = written.after
        return written.result

    def later(self):
        return self.model.now + timedelta(hours=self.random.uniform(0, 24 * 40))

    async def stored(self):
        found = await grants.list_grants(self.app.node.pool, self.id, "", 1000)
        return {grant.id: grant for grant in found}

    async def wait(self):
        self.model.wait_until(self.later())

    async def outage(self):
        self.model.wait_until(self.model.now + timedelta(days=self.random.uniform(60, 400)))

    async def grant(self):
        micros, priority = self.random.randint(1, 50), self.random.choice([0, 0, 1, -1])
        starts = self.random.choice([self.model.now, self.model.now, self.later()])
        ends = self.random.choice([None, starts + timedelta(days=self.random.uniform(1, 30))])
        self.model.grant(micros, starts, ends, priority)
        await self.decide(lambda d: credit.grant(d, self.id, micros, "", starts, ends, priority))

    async def void(self):
        if stored := list((await self.stored()).values()):
            chosen = self.random.choice(sorted(stored, key=key_of))
            self.model.void(*[grant for grant in self.model.grants if grant.key == key_of(chosen)])
            await self.decide(partial(credit.void, account_id=self.id, grant_id=chosen.id))

    async def adjust(self):
        adjusted = pb.BalanceAdjusted(amount_micros=(micros := self.random.randint(-30, 15) or 1))
        adjusting = self.decide(partial(credit.adjust, account_id=self.id, adjusted=adjusted))
        if -micros > self.model.free():
            with pytest.raises(WrongState):
                await adjusting
        else:
            self.model.adjust(micros)
            await adjusting

    async def change_plan(self):
        name = self.random.choice(list(PLANS))
        self.model.change_plan(PLANS[name])
        await self.decide(partial(set_terms, account_id=self.id, terms={"plan": name}))

    async def hold(self):
        free = self.model.free()
        micros = max(self.random.choice([free, free + 1, *self.random.choices(range(12), k=5)]), 1)

        def admit(draft):
            turn, bound = draft.turn(self.turn_id), Bound(0, {TOOL_CALLS: micros})
            return admission.admit_tool(draft, turn.row, turn.session.row, ONE_MICRO_A_USE, bound)

        call = await self.decide(admit)
        assert isinstance(call, admission.Refused) == (micros > free)
        if micros <= free:
            self.open[call.id], self.model.calls[call.id] = call, (self.model.now, micros)

    async def settle(self):
        if self.open:
            call = self.open.pop(self.random.choice(list(self.open)))
            price = self.random.randint(0, call.hold_micros + 4)
            report = Report(Usage(), uses={TOOL_CALLS: price})
            payers = self.model.settle(call.id, price)
            await self.decide(lambda draft: settlement.settle(draft, call, "completed", report))
            record, stored = (await self.events("usage_recorded"))[-1], await self.stored()
            assert [
                (key_of(stored[draw.grant_id]) if draw.grant_id else None, draw.amount_micros)
                for draw in record.draws
            ] == [(key, len([*run])) for key, run in groupby(payers, lambda g: g and g.key)]

    async def refund(self):
        if charged := [call_id for call_id, payers in self.model.paid.items() if payers]:
            call_id = self.random.choice(charged)
            micros = self.random.randint(1, len(self.model.paid[call_id]))
            self.model.refund(call_id, micros)
            request = pb.RefundChargeRequest(
                account_id=self.id, model_call_id=call_id, amount_micros=micros
            )
            await self.decide(partial(credit.refund, request=request))

    async def events(self, kind):
        rows = await self.app.sql(
            "SELECT body FROM ledger WHERE (account_id, kind) = ($1, $2) ORDER BY sequence",
            *(self.id, kind),
        )
        return [getattr(pb.BillingEvent.FromString(row[0]), kind) for row in rows]

    async def compare(self):
        await self.decide(partial(credit.reckon, account_id=self.id))
        stored, expired, expiries = await self.stored(), Counter(), Counter()
        assert sorted((key_of(g), g.remaining_micros) for g in stored.values()) == sorted(
            (grant.key, grant.left) for grant in self.model.grants
        )
        for event in await self.events("credit_expired"):
            expired[key_of(stored[event.grant_id])] += event.amount_micros
            expiries[event.grant_id] += event.reason in ("expired", "voided")
        assert expired == self.model.expired and max(expiries.values(), default=0) <= 1
        assert (await self.app.account(self.id)).balance_micros == self.model.balance


def key_of(grant):
    return grant.source, grant.effective_time


WEIGHTS = {
    Life.hold: 12,
    Life.settle: 9,
    Life.wait: 6,
    Life.grant: 5,
    Life.change_plan: 3,
    Life.refund: 3,
    Life.adjust: 2,
    Life.void: 2,
    Life.compare: 2,
    Life.outage: 0.5,
}


@pytest.mark.parametrize("seed", [*range(10), 28, 65])
async def test_credit_behaves_like_a_naive_punctual_account(without_workers, seed):
    life = Life(without_workers, seed)
    await life.begin()
    for step in life.random.choices(list(WEIGHTS), WEIGHTS.values(), k=120):
        life.model.wait_until(life.model.now + timedelta(seconds=1))
        await step(life)
    await life.compare()
    assert await without_workers.breaches() == []
