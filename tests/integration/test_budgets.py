"""Balances and limits are hard, and a turn that they stop goes on by itself."""

import asyncio
import random

import pytest

from support.deployment import DOLLAR, model
from support.receiver import SECRET, Receiver
from support.waiting import refused, until
from turngate.client import pb
from turngate.db.queries import limits
from turngate.testing import Call, Gate, Reply, Tokens

BUDGET, CAPACITY = pb.WAIT_REASON_BUDGET, pb.WAIT_REASON_CAPACITY
LOOKUP = [Call("lookup", {"key": "a"})]


async def set_limit(app, scope, meter, amount, subject="", period="DAY", client=None):
    limit = {
        "scope": f"LIMIT_SCOPE_{scope}",
        "meter": f"LIMIT_METER_{meter}",
        "subject": subject,
        "amount": amount,
    }
    limit |= {"period": f"LIMIT_PERIOD_{period}"} if period else {}
    return (await app.call("SetLimit", client, account_id="acme", limit=limit)).limit


async def test_an_account_with_nothing_to_pay_with_is_refused_unless_it_has_a_credit_line(app):
    client = await app.new_account("poor", 0)
    session = await client.create_session()
    with refused("FAILED_PRECONDITION", "no credit"):
        await session.start("go")
    await app.as_admin("UpdateAccount", account_id="poor", terms={"credit_line_micros": DOLLAR})
    turn = await session.run("go")
    assert (await app.account("poor")).balance_micros == -turn.charged_micros < 0
    with refused("FAILED_PRECONDITION", "owes"):
        await app.as_admin("UpdateAccount", account_id="poor", terms={"credit_line_micros": 0})


async def test_a_call_holds_its_worst_case_and_others_wait_for_the_hold(app):
    client = await app.new_account("tight", 8000)
    app.sim.script(Reply("one", gate=(gate := Gate())), "two")
    first = await (await client.create_session()).start("go")
    await gate.reached()
    assert 1000 * 5 < (await app.account("tight")).held_micros < 8000
    second = await (await client.create_session()).start("go")
    assert "calls in flight" in (await app.waiting(second, BUDGET, client)).wait_detail
    gate.open()
    assert [(await run.result()).output for run in (first, second)] == ["one", "two"]
    assert [request.max_output_tokens for request in app.sim.requests] == [1000, 1000]
    assert "EXECUTION_SIGNALED" in (await app.workflow_history(second.turn)).to_json()


async def test_a_short_budget_lowers_the_cap_and_a_cut_answer_waits_for_a_grant(app):
    client = await app.new_account("tight", 2000)
    app.sim.respond = lambda request: "abc " * 600
    run = await (await client.create_session()).start("go")
    waiting = await app.waiting(run, BUDGET, client)
    assert waiting.wait_detail.startswith("the account's balance, which is short by $0.003")
    assert 256 <= app.sim.requests[0].max_output_tokens < 400
    assert len(await app.billing("low_balance")) == 1
    assert (await app.account("tight")).held_micros == 0
    await app.grant(DOLLAR, "tight")
    updates = [update async for update in run]
    assert updates[-1].text == run.turn.output == "abc " * 600
    assert [record.outcome for record in await app.usage()] == ["cut", "completed"]
    assert "EXECUTION_SIGNALED" in (await app.workflow_history(run.turn)).to_json()


async def test_a_turn_that_waits_too_long_for_budget_fails(deploy):
    app = await deploy(turns={"budget_wait_seconds": 0.1})
    session = await (await app.new_account("tight", 100)).create_session()
    turn = await (await session.start("go")).wait()
    assert (turn.failure.code, "balance" in turn.failure.message, app.sim.requests) == (
        "budget_exhausted",
        True,
        [],
    )


async def test_a_database_error_is_never_an_exhausted_budget(deploy, monkeypatch):
    app = await deploy(turns={"budget_wait_seconds": 0.001})
    read = limits.matching
    failures = [
        "DO $$ BEGIN RAISE lock_not_available; END $$",
        "SELECT pg_terminate_backend(pg_backend_pid())",
    ]

    async def flaky(connection, *arguments):
        if failures:
            await connection.execute(failures.pop())
        return await read(connection, *arguments)

    monkeypatch.setattr(limits, "matching", flaky)
    # The ceiling lowers the output cap, so admission has to read it.
    turn = await (await app.session()).run("go", max_cost_micros=4000)
    assert (turn.output, failures) == ("You said: go", [])


@pytest.mark.parametrize(
    ("scope", "subject", "meter", "period", "amount", "used"),
    [
        ("ACCOUNT", "", "COST", "MONTH", 1000, 150),
        ("WORKSPACE", "team", "TOKENS", "DAY", 300, 70),
        ("USER", "ada", "TURNS", "DAY", 1, 1),
    ],
)
async def test_a_limit_counts_the_whole_period_stops_its_subject_and_lets_go_when_raised(
    app, scope, subject, meter, period, amount, used
):
    app.sim.respond = lambda request: Reply("ok", usage=Tokens(50, 20))
    session = await app.client.create_session(workspace="team")
    await session.run("before the limit", user="ada")
    limit = await set_limit(app, scope, meter, amount, subject, period)
    assert limit.used == used
    others = await app.client.create_session(workspace="team")
    runs = [await s.start("stopped", user="ada") for s in (session, others)]
    for run in runs:
        assert f"{meter.lower()} limit ({limit.id})" in (await app.waiting(run, BUDGET)).wait_detail
    if scope != "ACCOUNT":
        await (await app.client.create_session(workspace="other")).run("free", user="bob")
    assert [reached.limit.id for reached in await app.billing("limit_reached")] == [limit.id]
    assert (await set_limit(app, scope, meter, 10**6, subject, period)).id == limit.id
    assert [(await run.result()).output for run in runs] == ["ok"] * 2
    assert [listed.used for listed in (await app.call("ListLimits")).limits] == [3 * used]


async def test_a_new_period_or_a_deleted_limit_frees_a_waiting_turn(app):
    limit = await set_limit(app, "ACCOUNT", "TURNS", 1)
    session = await app.session()
    await session.run("today's one")
    run = await session.start("tomorrow's")
    await app.waiting(run, BUDGET)
    # The timer never runs past the period's end, and the day that the spend is moved to is over.
    [row] = await app.sql(
        "SELECT wait_until <= current_date + 1 FROM turns WHERE state = 'waiting'"
    )
    await app.sql("UPDATE spend SET day = day - 1")
    await app.workflow(run.turn).signal("wake", 99)
    assert (row[0], (await run.result()).output) == (True, "You said: tomorrow's")
    run = await session.start("one too many")
    await app.waiting(run, BUDGET)
    await app.call("DeleteLimit", limit_id=limit.id)
    await run.result()


@pytest.mark.parametrize("scope", ["TURN", "SESSION"])
async def test_a_ceiling_stops_a_turn_with_its_context_intact(app, scope):
    app.sim.script(Reply(calls=LOOKUP, usage=Tokens(100, 900)), "Done")
    ceiling = {"max_cost_micros": 5900}
    session = await app.client.create_session(
        tools=["lookup"], **(ceiling if scope == "SESSION" else {})
    )
    run = await session.start("go", **(ceiling if scope == "TURN" else {}))
    assert f"{scope.lower()}'s cost limit" in (await app.waiting(run, BUDGET)).wait_detail
    await set_limit(
        app,
        scope,
        "COST",
        DOLLAR,
        run.turn.id if scope == "TURN" else session.id,
        None,
        client=app.admin if scope == "TURN" else None,
    )
    assert ((await run.result()).output, app.sim.requests[1].last.text) == ("Done", "value of a")


async def test_an_account_cannot_loosen_the_admins_limit(app):
    admins = await set_limit(app, "ACCOUNT", "TURNS", 0, client=app.admin)
    assert (await set_limit(app, "ACCOUNT", "TURNS", 99)).id != admins.id
    with refused("PERMISSION_DENIED", "admin key"):
        await app.call("DeleteLimit", limit_id=admins.id)
    assert (
        admins.id
        in (await app.waiting(await (await app.session()).start("go"), BUDGET)).wait_detail
    )


async def test_holds_make_a_limit_hard_under_concurrency(app):
    await set_limit(app, "USER", "COST", 12_000, "ada")
    app.sim.respond = lambda request: Reply(
        "ok", usage=Tokens(10, request.max_output_tokens), delay=0.02
    )
    runs = await asyncio.gather(*[(await app.session()).start("go", user="ada") for _ in range(12)])
    await until(app.all_ended_or_short)
    [limit] = (await app.call("ListLimits")).limits
    assert (10_000 < limit.used <= 12_000, limit.held) == (True, 0)
    assert sum([(await app.turn(run.turn.id)).charged_micros for run in runs]) == limit.used
    assert sum(r.usage.input + 5 * r.usage.output for r in app.sim.requests) == limit.used


async def test_a_released_hold_wakes_those_who_wait_for_that_budget(app):
    gates, runs = {"ada": Gate(), "bob": Gate()}, []
    app.sim.respond = lambda request: Reply("ok", gate=gates.get(request.last.text))
    for user, waiters in (("ada", 3), ("bob", 1)):
        await set_limit(app, "USER", "COST", 8000, user)
        await (await app.session()).start(user, user=user)
        await gates[user].reached()
        for _ in range(waiters):
            runs.append(await (await app.session()).start("go", user=user))
            await app.waiting(runs[-1], BUDGET)
    gates["bob"].open()
    history = await app.workflow_history(await runs[-1].result())
    assert "EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED" in history.to_json()


async def test_more_than_was_held_is_charged_as_far_as_budgets_allow(app):
    huge = Reply("ok", usage=Tokens(50_000, 0))
    assert (await app.run(huge)).charged_micros == 50_000
    app.sim.script(huge)
    await (await (await app.new_account("tight", 20_000)).create_session()).run("go")
    await set_limit(app, "ACCOUNT", "COST", 80_000)
    await app.run(huge)
    charges = [(record.charged_micros, record.uncollected_micros) for record in await app.usage()]
    assert charges == [(50_000, 0), (20_000, 30_000), (30_000, 20_000)]


async def test_markup_and_external_billing_set_charge_apart_from_cost(deploy):
    external = {"externally_billed": True, "restricted": False}
    app = await deploy(
        models={
            "own": model(**external),
            "uncounted": model(**external, counts_toward_token_limits=False),
        }
    )
    app.sim.respond = lambda request: Reply("ok", usage=Tokens(10, 10))
    await app.as_admin("UpdateAccount", account_id="acme", terms={"markup_percent": "25"})
    await set_limit(app, "ACCOUNT", "TOKENS", 10**6)
    for name in ("sim", "own", "uncounted"):
        await app.run(model=name)
    records = await app.usage()
    assert [(r.cost_micros, r.charged_micros, r.externally_billed) for r in records] == [
        (60, 75, False),
        (60, 0, True),
        (60, 0, True),
    ]
    assert [(line.meter, line.quantity, line.rate) for line in records[0].line_items] == [
        ("input_tokens", 10, "1.25"),
        ("output_tokens", 10, "6.25"),
    ]
    assert (records[0].provider_response_id, records[0].served_model) == (
        app.sim.requests[0].response_id,
        "sim",
    )
    assert (await app.call("ListLimits")).limits[0].used == 40
    own_view = [
        *(await app.call("ListBillingEvents")).events,
        await app.call("GetUsage"),
        await app.call("GetAccount"),
    ]
    assert "cost_micros" not in str(own_view) and "markup" not in str(own_view)
    await (await (await app.new_account("poor", 0)).create_session(model="own")).run(
        "needs no credit"
    )


async def test_an_accounts_cap_on_calls_holds_across_workers_and_a_cancel_gives_the_slot_back(app):
    await app.start_node("worker")
    await app.as_admin("UpdateAccount", account_id="acme", terms={"max_concurrent_calls": 2})
    gate = Gate()
    app.sim.respond = lambda request: Reply("ok", gate=gate)
    runs = await asyncio.gather(*[(await app.session()).start("go") for _ in range(5)])
    await until(
        lambda: app.sql(
            "SELECT FROM turns HAVING count(*) FILTER (WHERE wait_reason = 'capacity') = 3"
        )
    )
    await until(lambda: len(app.sim.requests) == 2)
    [row, _] = await app.sql("SELECT turn_id FROM model_calls")
    await app.call("CancelTurn", turn_id=row[0])
    await until(lambda: len(app.sim.requests) == 3)
    assert (await app.sql("SELECT open_calls FROM accounts"))[0][0] == 2
    gate.open()
    assert sorted([(await run.wait()).output for run in runs]) == ["", "ok", "ok", "ok", "ok"]


async def test_a_flood_does_not_starve_another_account_of_a_providers_slots(deploy):
    app = await deploy(providers={"sim": {"max_concurrent_calls": 1}})
    app.sim.script(Reply("ok", gate=(gate := Gate())))
    in_flight = []

    def respond(request):
        in_flight.append(sum(earlier.usage is None for earlier in app.sim.requests))
        return Reply("a b", delay=0.01)

    app.sim.respond = respond
    flood = [await (await app.session()).start("flood") for _ in range(10)]
    await until(
        lambda: app.sql(
            "SELECT FROM turns HAVING count(*) FILTER (WHERE wait_reason = 'capacity') = 9"
        )
    )
    quiet = await app.new_account("quiet", DOLLAR)
    run = await (await quiet.create_session()).start("quiet")
    assert "provider sim" in (await app.waiting(run, CAPACITY, quiet)).wait_detail
    gate.open()
    await asyncio.gather(*(each.result() for each in [run, *flood]))
    assert (app.sim.requests[1].last.text, set(in_flight)) == ("quiet", {1})


async def test_two_hundred_turns_on_three_workers_never_overspend_and_all_finish_after_a_grant(
    deploy, monkeypatch
):
    monkeypatch.setenv("SINK_SECRET", SECRET)
    async with Receiver() as receiver:
        chance = random.Random(1)
        receiver.status = lambda event: chance.choice([204, 204, 204, 500, 429])
        app = await deploy(
            worker=False, turns={"attempt_timeout_seconds": 6}, sinks={"books": receiver.sink()}
        )
        workers = await app.workers(3)
        client = await app.new_account("tight", 30_000)
        app.sim.respond = lambda request: Reply(
            "a b c", usage=Tokens(10, request.max_output_tokens), delay=0.01
        )
        sessions = await asyncio.gather(*(client.create_session() for _ in range(200)))
        runs = await asyncio.gather(*(session.start("go") for session in sessions))
        await until(app.all_ended_or_short)
        billed_by_provider = sum(r.usage.input + 5 * r.usage.output for r in app.sim.requests)
        assert (
            25_000
            < billed_by_provider
            == 30_000 - (await app.account("tight")).balance_micros
            <= 30_000
        )
        await app.grant(10 * DOLLAR, "tight")
        for worker, progress in zip(workers, (40, 80), strict=False):
            await until(lambda progress=progress: len(app.sim.requests) > progress)
            await app.kill(worker)
        turns = await asyncio.gather(*(run.result() for run in runs))
        ledger = await app.billing(account_id="tight")
        balance = 30_000 + 10 * DOLLAR - sum(turn.charged_micros for turn in turns)
        assert (
            (await app.account("tight")).balance_micros
            == ledger[-1].balance_after_micros
            == balance
        )
        assert min(event.balance_after_micros for event in ledger) >= 0
        assert [e for e in await app.billing() if e.account_id == "tight"] == ledger
        await until(lambda: len(receiver.events) == len(ledger) + 1)
        assert [event["id"] for event in receiver.events if event["subject"] == "tight"] == [
            e.id for e in ledger
        ]


@pytest.mark.parametrize("scope", ["USER", "WORKSPACE"])
async def test_a_limit_on_each_binds_every_one_apart_unless_it_has_its_own(app, scope):
    async def start(name):
        session = await app.client.create_session(workspace=name if scope == "WORKSPACE" else "")
        return await session.start("go", user=name if scope == "USER" else "")

    each = await set_limit(app, scope, "TURNS", 1, "*")
    await set_limit(app, scope, "TURNS", 2, "vip")
    for name in ("ada", "bob", "vip", "vip", "", ""):
        await (await start(name)).result()
    stopped = [await start(name) for name in ("ada", "ada", "bob", "vip")]
    for run in stopped:
        await app.waiting(run, BUDGET)
    reached = await app.billing("limit_reached")
    assert sorted((r.limit.subject, r.limit.id == each.id) for r in reached) == [
        ("ada", True),
        ("bob", True),
        ("vip", False),
    ]
    await set_limit(app, scope, "TURNS", 3, "*")
    await asyncio.gather(*(run.result() for run in stopped[:3]))
    await app.waiting(stopped[3], BUDGET)


async def test_an_account_cannot_lift_the_admins_limit_on_each_user(app):
    await set_limit(app, "USER", "TURNS", 0, "*", client=app.admin)
    await set_limit(app, "USER", "TURNS", 100, "ada")
    run = await (await app.session()).start("go", user="ada")
    await app.waiting(run, BUDGET)
    await set_limit(app, "USER", "TURNS", 100, "ada", client=app.admin)
    await run.result()


async def test_a_limit_on_each_user_holds_under_concurrent_turns(app):
    await set_limit(app, "USER", "COST", 12_000, "*")
    app.sim.respond = lambda request: Reply("ok", usage=Tokens(10, 900))
    for user in ["ada", "bob"] * 8:
        await (await app.session()).start("go", user=user)
    await until(app.all_ended_or_short)
    totals = (await app.call("GetUsage", group_by=["user"])).totals
    assert [9000 < total.charged_micros <= 12_000 for total in totals] == [True, True]


@pytest.mark.parametrize("budget", ["balance", "limit"])
async def test_a_large_hold_is_not_overtaken_by_later_small_ones(deploy, budget):
    app = await deploy(models={"large": model(max_output_tokens=3500)})
    client = await app.new_account("tight", 20_000) if budget == "balance" else app.client
    if budget == "limit":
        await set_limit(app, "ACCOUNT", "COST", 20_000)
    app.sim.script(Reply("first", gate=(gate := Gate())))
    first = await (await client.create_session()).start("first")
    await gate.reached()
    large = await (await client.create_session(model="large")).start("large")
    await app.waiting(large, BUDGET, client)
    later = await (await client.create_session()).start("later")
    await app.waiting(later, BUDGET, client)
    gate.open()
    await asyncio.gather(first.result(), large.result(), later.result())
    assert [request.last.text for request in app.sim.requests] == ["first", "large", "later"]


async def test_a_waiter_that_is_cancelled_lets_those_behind_it_go(deploy):
    app = await deploy(models={"large": model(max_output_tokens=3500)})
    client = await app.new_account("tight", 20_000)
    app.sim.script(Reply("first", gate=(gate := Gate())))
    await (await client.create_session()).start("first")
    await gate.reached()
    runs = []
    for name in ("large", "sim"):
        runs.append(await (await client.create_session(model=name)).start("go"))
        await app.waiting(runs[-1], BUDGET, client)
    await runs[0].cancel()
    assert (await runs[1].result()).output == "You said: go"


async def test_a_new_session_takes_no_lock_on_its_account(app):
    """A shared one would let the account's commits deadlock with each other."""
    async with app.node.database.begin() as connection:
        await connection.execute("SELECT FROM accounts FOR UPDATE")
        session = await app.session()
    assert (await session.get()).id == session.id
