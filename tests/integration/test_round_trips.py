"""What a turn asks of Postgres. Counted, not timed."""

import pytest

from support.deployment import DOLLAR, uncommitted
from support.waiting import seen, until
from turngate.billing.limits import set_ceiling
from turngate.client import pb
from turngate.db.database import Database
from turngate.db.queries import history
from turngate.db.queries.limits import add_spend
from turngate.testing import Call, Gate, Reply

LOOKUP = [Call("lookup", {"key": "a"})]


@pytest.fixture
def count(monkeypatch):
    def calls_of(owner, name):
        calls, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
        return calls

    return calls_of


@pytest.fixture
async def without_upkeep(deploy, monkeypatch):
    """The reconciler and the feed's stamps make transactions of their own."""

    async def nothing(*_):
        pass

    monkeypatch.setattr("turngate.activities.upkeep.Upkeep.start", nothing)
    return await deploy()


@pytest.mark.parametrize("has_limits", [False, True])
async def test_only_the_claim_holds_locks_and_no_step_reads_history(
    without_upkeep, count, has_limits
):
    app = without_upkeep
    if has_limits:
        # Another session's ceiling is none of this one's business.
        await app.client.create_session(max_cost_micros=1)
        for meter, amount in (("COST", DOLLAR), ("TOKENS", 10**6), ("TURNS", 1)):
            limit = pb.Limit(
                scope=pb.LIMIT_SCOPE_ACCOUNT, period=pb.LIMIT_PERIOD_DAY, amount=amount
            )
            limit.meter = pb.LimitMeter.Value(f"LIMIT_METER_{meter}")
            await app.call("SetLimit", limit=limit)
        # The user's own limit replaces the one for each.
        for subject, amount in (("*", 1), ("ada", DOLLAR)):
            limit = {
                "scope": pb.LIMIT_SCOPE_USER,
                "meter": pb.LIMIT_METER_COST,
                "period": pb.LIMIT_PERIOD_DAY,
            }
            await app.call("SetLimit", limit=limit | {"subject": subject, "amount": amount})
        await app.admin.put_plan(pb.Plan(name="pro", monthly_credit_micros=DOLLAR))
        await app.as_admin("UpdateAccount", account_id="acme", terms={"plan": "pro"})
    transactions, items_read = count(Database, "begin"), count(history, "_entry")
    gates = [Gate(1) for _ in range(4)]
    streamed = [Reply(["Looking."], LOOKUP, gate=gate) for gate in gates[:-1]]
    app.sim.script(*[Reply(calls=LOOKUP)] * 10, *streamed, Reply(["Done"], gate=gates[-1]))
    run = await (await app.session("lookup")).start("go", user="ada")
    for gate in gates:
        await seen(run, "text_delta")
        gate.open()
    assert ((await run.result()).output, len(transactions), len(items_read)) == ("Done", 1, 1)


async def test_an_attempt_sees_what_others_wrote_between_its_writes(app):
    app.sim.script(Reply("One two three", LOOKUP, gate=(gate := Gate(2))), "Done")
    session = await app.session("lookup")
    first = await session.start("go")
    await seen(first, "text_delta")
    second = await session.start("next")
    gate.open()
    assert [(await run.result()).output for run in (first, second)] == ["Done", "You said: next"]
    events = await app.events(session.id)
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))


@pytest.mark.parametrize("meanwhile", ["the first limit", "another limit", "spending", "a turn"])
async def test_an_admission_that_waits_for_the_account_sees_what_happened_meanwhile(app, meanwhile):
    session = await app.session()
    if meanwhile != "the first limit":
        for meter, amount in ((pb.LIMIT_METER_COST, DOLLAR), (pb.LIMIT_METER_TURNS, 1)):
            limit = {"scope": pb.LIMIT_SCOPE_USER, "subject": "*", "period": pb.LIMIT_PERIOD_DAY}
            await app.call("SetLimit", limit=limit | {"meter": meter, "amount": amount})
    app.allows_breaches = meanwhile == "spending"

    def interfere(draft):
        draft.lock_account("acme")
        if "limit" in meanwhile:
            set_ceiling(draft, "acme", "session", session.id, 1)
        else:
            spent = {"cost": DOLLAR} if meanwhile == "spending" else {"turns": 1}
            whose = {"account": "", "workspace": "", "user": "ada"}
            draft.write(add_spend("acme", whose, draft.now.date(), **spent))

    async with uncommitted(app.node.database, interfere):
        run = await session.start("go", user="ada")
        await until(
            lambda: app.sql(
                """SELECT FROM pg_stat_activity WHERE datname = current_database()
                   AND wait_event_type = 'Lock'"""
            )
        )
    await app.waiting(run, pb.WAIT_REASON_BUDGET)
    assert app.sim.requests == []
