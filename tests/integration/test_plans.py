"""Plans: their prices, limits, access and monthly credit, and failing at once when money runs out."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from support.deployment import DOLLAR, model
from support.waiting import refused, seen, until
from turngate.client import TurngateError, pb
from turngate.rules.credit import next_anniversary
from turngate.testing import Call, Gate, Reply, Tokens

EACH_USER = {
    "scope": pb.LIMIT_SCOPE_USER,
    "subject": "*",
    "meter": pb.LIMIT_METER_COST,
    "period": pb.LIMIT_PERIOD_DAY,
}
OWN_RATES = {"sim": {"rates": {"input_tokens": "3", "output_tokens": "7"}}}


async def put(app, name="pro", **fields):
    return await app.admin.put_plan(pb.Plan(name=name, **fields))


async def change(app, account_id="cus", **terms):
    return (await app.as_admin("UpdateAccount", account_id=account_id, terms=terms)).account


async def charge(app, client, **agent):
    app.sim.script(Reply("ok", usage=Tokens(100, 10)))
    return (await (await client.create_session(**agent)).run("go")).charged_micros


async def test_an_account_pays_its_plans_rates_or_markup_and_sees_no_cost(deploy):
    app = await deploy(models={"other": model()})
    await put(app, monthly_credit_micros=DOLLAR, markup_percent="100", rates=OWN_RATES)
    client = await app.new_account("cus", 0, plan="pro")
    assert (await charge(app, client), await charge(app, client, model="other")) == (370, 300)
    assert [(r.cost_micros, [i.rate for i in r.line_items]) for r in await app.usage()] == [
        (150, ["3", "7"]),
        (150, ["2", "10"]),
    ]
    rates = {m.name: m.rates for m in (await app.call("ListModels", client)).models}
    assert (set(rates["sim"].values()), rates["other"]["cache_read_tokens"]) == ({"3", "7"}, "0.2")
    with refused("PERMISSION_DENIED"):
        await client.get_plan("pro")

    for own, expected in (("0", 150), ("20", 180), ("", 300)):
        await change(app, markup_percent=own)
        assert (await charge(app, client), await charge(app, client, model="other")) == (
            370,
            expected,
        )


async def test_a_turn_and_its_delegates_keep_the_prices_that_it_was_accepted_with(app):
    await put(app, monthly_credit_micros=DOLLAR, rates=OWN_RATES, tool_prices={"lookup": "0.002"})
    client = await app.new_account("cus", 0, plan="pro")
    helper = pb.SubAgent(name="helper", agent=pb.Agent(tools=[pb.ToolRef(name="lookup")]))
    await client.put_agent("boss", pb.Agent(sub_agents=[helper]))
    delegate, used = Call("delegate", {"agent": "helper", "task": "Look."}), Tokens(10)
    app.sim.script(
        Reply(["Asking."], [delegate], usage=used, gate=(gate := Gate(1))),
        Reply(calls=[Call("lookup", {"key": "a"})], usage=used),
        *[Reply("Done", usage=used)] * 2,
    )
    run = await (await client.create_session(agent_name="boss@1")).start("go")
    await seen(run, "text_delta")
    await put(app, markup_percent="900", tool_prices={"lookup": "0.5"})
    gate.open()
    assert (await run.result()).charged_micros == 4 * 30 + 2000
    assert await charge(app, client) == 1500
    totals = (await app.call("GetUsage", client, group_by=["agent", "purpose", "tool"])).totals
    assert [
        (*map(t.group.get, ("agent", "purpose", "tool")), t.charged_micros) for t in totals
    ] == [
        ("", "step", "", 1500),
        ("boss", "step", "", 120),
        ("boss", "tool", "lookup", 2000),
    ]


async def test_a_plans_access_holds_until_the_account_has_its_own(deploy):
    app = await deploy(models={"best": model(restricted=True)})
    await put(app, access={"models": ["best"], "tools": ["echo"]})
    client = await app.new_account("cus", DOLLAR, plan="pro")
    await client.create_session(model="best", tools=["echo"])
    with refused("PERMISSION_DENIED"):
        await client.create_session(model="sim")
    await change(app, access={"models": ["sim"]})
    await client.create_session(model="sim")
    with refused("PERMISSION_DENIED", "lookup"):
        await client.create_session(tools=["lookup"])


async def test_a_plans_limit_binds_each_account_until_the_admin_replaces_it(app):
    await put(app, limits=[EACH_USER | {"amount": 5}])
    clients = [await app.new_account(name, DOLLAR, plan="pro") for name in ("cus", "other")]
    runs = [await (await client.create_session()).start("go", user="ada") for client in clients]
    for run, client in zip(runs, clients, strict=True):
        await app.waiting(run, pb.WAIT_REASON_BUDGET, client)
    assert [reached.limit.plan for reached in await app.billing("limit_reached")] == ["pro"] * 2
    [limit] = (await app.call("ListLimits", clients[0])).limits
    with refused("FAILED_PRECONDITION", "plan"):
        await app.as_admin("DeleteLimit", account_id="cus", limit_id=limit.id)

    for subject in ("*", "ada"):
        await app.call(
            "SetLimit", clients[1], limit=EACH_USER | {"amount": DOLLAR, "subject": subject}
        )
    turn = await (
        await (await clients[1].create_session()).start("go", user="ada", fail_if_over_budget=True)
    ).wait()
    assert turn.failure.shortfall.limit_id == limit.id

    await app.as_admin("SetLimit", account_id="cus", limit=EACH_USER | {"amount": DOLLAR})
    await runs[0].result()
    assert [each.plan for each in (await app.call("ListLimits", clients[0])).limits] == [""]
    await put(app)
    await runs[1].result()


async def test_switching_plans_back_and_forth_gains_nothing(app):
    await put(app, "basic", monthly_credit_micros=5 * DOLLAR)
    await put(app, monthly_credit_micros=20 * DOLLAR)
    client = await app.new_account("cus", DOLLAR, plan="basic")
    renews, spent = (await app.account("cus")).renew_time, await charge(app, client)
    for plan, dollars in [("pro", 21), ("basic", 6), ("pro", 21), ("pro", 21), ("basic", 6)]:
        account = await change(app, plan=plan)
        assert (account.balance_micros, account.renew_time) == (dollars * DOLLAR - spent, renews)
    assert (await change(app, plan="")).balance_micros == DOLLAR
    assert (await change(app, plan="basic")).balance_micros == 6 * DOLLAR - spent
    with refused("FAILED_PRECONDITION", "anniversary"):
        await change(app, anniversary=datetime.now(UTC))
    with refused("NOT_FOUND", "plan 'gold'"):
        await app.new_account("new", 0, plan="gold")
    with refused("NOT_FOUND"):
        await app.account("new")


def test_the_31st_comes_back_after_shorter_months():
    time = anniversary = datetime(2027, 12, 31, 9, tzinfo=UTC)
    days = [f"{(time := next_anniversary(anniversary, time)):%m-%d %H}" for _ in range(4)]
    assert days == ["01-31 09", "02-29 09", "03-31 09", "04-30 09"]


async def test_after_an_outage_each_month_renews_once_whoever_notices(app):
    await put(app, monthly_credit_micros=20 * DOLLAR)
    anniversary = datetime(2020, 1, 31, tzinfo=UTC)
    client = await app.new_account("cus", DOLLAR, plan="pro", anniversary=anniversary)
    await app.start_node("worker")
    # As if nothing had run since this renewal was due.
    missed = [next_anniversary(anniversary, datetime.now(UTC) - timedelta(days=200))]
    while (time := next_anniversary(anniversary, missed[-1])) < datetime.now(UTC):
        missed.append(time)
    await app.sql(
        """WITH ended AS (UPDATE grants SET expire_time = $1 WHERE source = 'plan')
           UPDATE account_credit SET renew_time = $1, due_time = $1 WHERE account_id = 'cus'""",
        missed[0],
    )
    await asyncio.gather(*(client.list_grants() for _ in range(8)))
    renewals = (await app.billing("credit_granted", "cus"))[2:]
    assert [granted.effective_time.ToDatetime(UTC) for granted in renewals] == missed
    assert len(await app.billing("credit_expired")) == len(missed)
    assert (await app.account("cus")).balance_micros == 21 * DOLLAR
    assert await app.billing("low_balance") == []


async def test_a_turn_that_fails_at_once_says_which_limit_how_short_and_until_when(app):
    await app.call("SetLimit", limit=EACH_USER | {"amount": 100})
    session = await app.session()
    turn = await (await session.start("go", user="ada", fail_if_over_budget=True)).wait()
    lacking = turn.failure.shortfall
    assert (turn.failure.code, app.sim.requests) == ("budget_exhausted", [])
    assert {name: getattr(lacking, name) for name in EACH_USER} == EACH_USER | {"subject": "ada"}
    midnight = turn.end_time.ToDatetime(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    assert lacking.reset_time.ToDatetime(UTC) == midnight + timedelta(days=1)

    page = app.connect(await session.create_token(user="ada"))
    shown = (await app.turn(turn.id, page)).failure.shortfall
    assert (shown.short_by, shown.limit_id, shown.reset_time) == (0, "", lacking.reset_time)

    session = await app.session()
    await app.call("SetLimit", limit=EACH_USER | {"amount": 100 + lacking.short_by})
    await session.run("go", user="ada", fail_if_over_budget=True)
    with refused("INVALID_ARGUMENT", "fail_if_over_budget"):
        await session.start("go", if_busy=pb.IF_BUSY_STEER, fail_if_over_budget=True)


async def test_an_empty_balance_says_when_the_plan_renews(app):
    await put(app, monthly_credit_micros=10)
    client = await app.new_account("cus", 0, plan="pro")
    renews, session = (await app.account("cus")).renew_time, await client.create_session()
    lacking = (await (await session.start("go", fail_if_over_budget=True)).wait()).failure.shortfall
    assert (lacking.limit_id, lacking.short_by > 1000, lacking.reset_time) == ("", True, renews)
    await app.as_admin("AdjustBalance", account_id="cus", amount_micros=-10, reason="spent")
    with pytest.raises(TurngateError) as caught:
        await session.start("go", fail_if_over_budget=True)
    assert (caught.value.shortfall.short_by, caught.value.shortfall.reset_time) == (1, renews)


async def test_an_answer_that_the_budget_cuts_off_fails_with_the_detail_too(app):
    app.sim.script(Reply("word " * 2000))
    options = {"max_cost_micros": 3000, "fail_if_over_budget": True}
    failure = (await (await (await app.session()).start("go", **options)).wait()).failure
    assert (failure.shortfall.scope, len(app.sim.requests)) == (pb.LIMIT_SCOPE_TURN, 1)
    assert failure.shortfall.short_by and not failure.shortfall.HasField("reset_time")


async def test_a_turn_that_must_fail_at_once_still_waits_for_another_calls_hold(app):
    client = await app.new_account("cus", 8000)
    app.sim.script(Reply("One two", gate=(gate := Gate(1))))
    await seen(await (await client.create_session()).start("go"), "text_delta")
    run = await (await client.create_session()).start("go", fail_if_over_budget=True)
    await app.waiting(run, pb.WAIT_REASON_BUDGET, client)
    gate.open()
    await run.result()


@pytest.mark.parametrize(
    ("fields", "naming"),
    [
        ({"name": "two words"}, "plan.name"),
        ({"monthly_credit_micros": -1}, "monthly_credit_micros"),
        ({"markup_percent": "1e3"}, "markup_percent"),
        ({"rates": {"smi": {}}}, "unknown model 'smi'; use sim"),
        ({"rates": {"sim": {"rates": {"input": "1"}}}}, "unknown meter 'input'"),
        ({"rates": {"sim": {"rates": {"input_tokens": "NaN"}}}}, "input_tokens"),
        ({"tool_prices": {"lookpu": "1"}}, "unknown tool"),
        ({"tool_prices": {"lookup": "-1"}}, "tool_prices[lookup]"),
        ({"limits": [EACH_USER, EACH_USER]}, "limits[1]"),
        ({"limits": [{"scope": pb.LIMIT_SCOPE_TURN, "subject": "*"}]}, "limits[0].scope"),
    ],
)
async def test_a_bad_plan_is_refused_by_field(tenant, fields, naming):
    with refused("INVALID_ARGUMENT", naming):
        await put(tenant, **fields)


async def test_a_plans_file_is_read_as_people_write_it_and_as_it_is_shown(deploy):
    app = await deploy(models={"gpt-5.5": model()})
    text = """name = "pro"
        monthly_credit = 19.99
        markup_percent = 12.5
        access.models = ["gpt-5.5"]
        limits = [{ scope = "user", subject = "*", meter = "cost", period = "day", dollars = 2 }]
        tool_prices.lookup = 1e-7
        [rates.gpt-5.5]
        input_tokens = 0.1"""
    expected = pb.Plan(
        name="pro",
        monthly_credit_micros=19_990_000,
        markup_percent="12.5",
        access={"models": ["gpt-5.5"]},
        limits=[EACH_USER | {"amount": 2 * DOLLAR}],
        tool_prices={"lookup": "0.0000001"},
        rates={"gpt-5.5": {"rates": {"input_tokens": "0.1"}}},
    )
    for _ in range(2):
        assert (await app.cli("plans", "put", "-", stdin=text.encode("utf-16")))[0] == 0
        assert await app.admin.list_plans() == [expected]
        text = (await app.cli("plans", "show", "pro"))[1]
    await app.cli("accounts", "update", "acme", "--plan", "pro")
    [shown] = json.loads((await app.cli("accounts", "list", "--format", "json"))[1])
    assert (shown["plan"], shown["balance_micros"]) == ("pro", 119_990_000)
    for bad, naming in (
        ("monthly = 20", '"monthly"'),
        ('limits = [{meter = "cost", amount = 2}]', "`dollars`"),
    ):
        status, _, error = await app.cli("plans", "put", "-", stdin=bad.encode())
        assert (status, naming in error, "Traceback" in error) == (1, True, False), error


async def test_a_moment_on_a_larger_plan_wipes_out_no_debt(app):
    await put(app, "free")
    await put(app, monthly_credit_micros=20 * DOLLAR)
    await app.new_account("cus", 0, plan="free", credit_line_micros=50 * DOLLAR)
    await app.as_admin("AdjustBalance", account_id="cus", amount_micros=-15 * DOLLAR, reason="use")
    balances = [(await change(app, plan=plan)).balance_micros for plan in ("pro", "free") * 2]
    assert balances == [5 * DOLLAR, -15 * DOLLAR] * 2


async def test_debt_that_is_held_in_a_downgrade_is_owed_again_once_it_is_released(app):
    await put(app, "free")
    await put(app, monthly_credit_micros=20 * DOLLAR, tool_prices={"effect": "24"})
    client = await app.new_account("cus", 0, plan="free", credit_line_micros=20 * DOLLAR)
    await app.as_admin("AdjustBalance", account_id="cus", amount_micros=-15 * DOLLAR, reason="use")
    await change(app, plan="pro")
    call = Call("effect", {"log": str(log := app.folder / "log"), "wait_for": "/never"})
    app.sim.script(Reply(calls=[call], usage=Tokens(1)))
    run = await (await client.create_session(tools=["effect"])).start("go")
    await until(log.exists)
    await change(app, plan="free")
    await run.cancel()
    assert (await app.account("cus")).balance_micros == -15 * DOLLAR


async def test_credit_that_is_held_in_a_downgrade_goes_once_it_is_released(app):
    await put(app, "basic", monthly_credit_micros=DOLLAR)
    await put(app, monthly_credit_micros=20 * DOLLAR, tool_prices={"effect": "15"})
    client, log = await app.new_account("cus", 0, plan="pro"), app.folder / "log"
    call = Call("effect", {"log": str(log), "wait_for": "/never"})
    app.sim.script(Reply(calls=[call], usage=Tokens(1)))
    run = await (await client.create_session(tools=["effect"])).start("go")
    await until(log.exists)
    assert (await change(app, plan="basic")).balance_micros == 15 * DOLLAR
    await run.cancel()
    assert (await app.account("cus")).balance_micros == DOLLAR - 1


async def test_terms_that_are_read_and_sent_back_with_a_plan_do_not_sell_at_cost(app):
    await put(app, markup_percent="100")
    terms = (await app.account()).terms
    terms.plan = "pro"
    await app.as_admin("UpdateAccount", account_id="acme", terms=terms)
    assert await charge(app, app.client) == 300


async def test_a_late_renewal_is_of_the_credit_that_the_plan_had_when_it_was_due(deploy):
    app = await deploy(worker=False)
    await put(app, monthly_credit_micros=20 * DOLLAR)
    await app.new_account("cus", 0, plan="pro")
    await app.sql(
        """WITH ended AS (UPDATE grants SET expire_time = now() WHERE source = 'plan')
           UPDATE account_credit SET renew_time = now(), due_time = now() WHERE plan = 'pro'"""
    )
    await put(app, monthly_credit_micros=5 * DOLLAR)
    assert (await app.account("cus")).balance_micros == 20 * DOLLAR
