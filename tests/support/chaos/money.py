"""The scenario of credit that expires and renews while it is being spent."""

import itertools
from collections import Counter
from datetime import UTC, datetime, timedelta

from turngate.client import TurngateError, pb

from ..release import use
from ..waiting import until
from .scenario import MODEL, Scenario

MONTHLY_MICROS, TOOL_MICROS = 50_000, 700


class Plans(Scenario):
    """Each round's account has a plan that renews, and a grant that expires, within a few seconds."""

    expected = ("renewed", "grants spent from and then expired")

    async def prepare(self):
        self.admin = self.app.connect(self.app.admin.key, self.address, retry_seconds=300)
        plan = pb.Plan(name="monthly", monthly_credit_micros=MONTHLY_MICROS)
        plan.tool_prices["lookup"] = str(TOOL_MICROS / 10**6)
        await self.admin.put_plan(plan)
        self.clients = {}

    async def _persist(self, rpc, **fields):
        """For the two calls that the client does not repeat by itself."""

        async def call():
            try:
                return await self.app.call(rpc, self.admin, **fields)
            except TurngateError as error:
                assert error.may_pass or error.code.name == "ALREADY_EXISTS", error
                return not error.may_pass

        return await until(call)

    async def play(self, number):
        account_id, soon = f"plans-{number}", datetime.now(UTC) + timedelta(seconds=6)
        terms = {"plan": "monthly", "anniversary": soon.replace(year=soon.year - 4)}
        await self._persist("CreateAccount", account_id=account_id, terms=terms)
        key = (await self._persist("CreateApiKey", account_id=account_id)).secret
        self.clients[account_id] = client = self.app.connect(key, self.address, retry_seconds=300)
        expires = datetime.now(UTC) + timedelta(seconds=self.chance.uniform(3, 9))
        grant = {"account_id": account_id, "amount_micros": 20_000, "expire_time": expires}
        try:
            await self.app.call("GrantCredit", self.admin, **grant)
        except TurngateError as error:
            # An outage has outlasted the grant.
            assert "expire_time" in str(error), error
        for _ in range(20):
            session = await client.create_session(model=MODEL, tools=["lookup"])
            await session.run(use("lookup", key="a"))
            if datetime.now(UTC) > max(soon, expires):
                break
        grants = await client.list_grants()
        self.seen["renewed"] += sum(grant.source == "plan" for grant in grants) > 1
        expired = await client.call(client.billing.ListBillingEvents, pb.ListBillingEventsRequest())
        self.seen["grants spent from and then expired"] += sum(
            0 < event.credit_expired.amount_micros < 20_000 for event in expired.events
        )

    async def judge(self):
        admitted = dict(await self.sql("SELECT id, admit_time FROM model_calls"))
        for account_id, client in self.clients.items():
            grants = {grant.id: grant for grant in await client.list_grants()}
            gone = Counter()
            for event in await self.app.billing(account_id=account_id):
                gone[event.credit_expired.grant_id] += event.credit_expired.amount_micros
                record = event.usage_recorded
                assert sum(draw.amount_micros for draw in record.draws) == record.charged_micros
                assert record.charged_micros == TOOL_MICROS * (record.outcome == "completed") or (
                    record.purpose != "tool"
                )
                for draw in record.draws:
                    gone[draw.grant_id] += draw.amount_micros
                    expires = grants[draw.grant_id].expire_time.ToDatetime(UTC)
                    assert admitted[record.model_call_id] <= expires
            for grant in grants.values():
                assert grant.amount_micros == gone[grant.id] + grant.remaining_micros
            periods = [grant for grant in grants.values() if grant.source == "plan"]
            assert {grant.amount_micros for grant in periods} == {MONTHLY_MICROS}
            for earlier, later in itertools.pairwise(periods):
                assert earlier.expire_time == later.effective_time
            statement = await client.get_statement()
            moved = sum(line.amount_micros for line in statement.lines)
            assert statement.opening_balance_micros + moved == statement.closing_balance_micros
