"""A priced tool is held before it starts, and settled with its result."""

import asyncio

import pytest

from support.deployment import DOLLAR
from support.mcp import stdio_server
from support.tools import effects
from support.waiting import until
from turngate.client import pb
from turngate.testing import Call, Reply, Tokens

CENT = 10_000
PRICED = {name: {"price": 0.01} for name in ("lookup", "effect", "explode")}


def calling(*calls):
    """Each of the two steps costs one micro."""
    return Reply(calls=calls, usage=Tokens(1)), Reply("Done", usage=Tokens(1))


async def tool_records(app):
    return [record for record in await app.usage() if record.purpose == "tool"]


async def outcomes(app):
    return sorted((r.tool, r.outcome, r.charged_micros) for r in await tool_records(app))


async def test_a_result_is_charged_with_the_markup_and_an_error_or_a_refusal_is_not(deploy):
    app = await deploy(tools=PRICED)
    await app.as_admin("UpdateAccount", account_id="acme", terms={"markup_percent": "50"})
    calls = [Call("lookup", {"key": "a"}), Call("lookup", {}), Call("explode", {})]
    turn = await app.run(*calling(*calls, Call("echo", {"text": "free"})), tools=[*PRICED, "echo"])
    assert await outcomes(app) == [("explode", "failed", 0), ("lookup", "completed", 15_000)]
    [record] = [record for record in await tool_records(app) if record.charged_micros]
    assert record.tool_call_id == (await app.events(turn.session_id, "tool_called"))[0].id
    assert list(record.line_items) == [pb.LineItem(meter="tool_calls", quantity=1, rate="15000")]
    assert (record.cost_micros, turn.charged_micros) == (CENT, 15_004)
    assert (await app.account()).held_micros == 0
    assert "admitted tc_" in (await app.cli("inspect", turn.id))[1]


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ({}, {"count": CENT, "lookup": 3 * CENT}),
        (
            {"browser.photo": "0.05", "browser.count": "0"},
            {"count": 0, "lookup": 3 * CENT, "photo": 5 * CENT},
        ),
        ({"browser": "0.02"}, dict.fromkeys(("count", "lookup", "photo"), 2 * CENT)),
    ],
)
async def test_an_mcp_tools_price_is_its_plans_or_its_own_or_its_servers(deploy, plan, expected):
    own = {"lookup": {"price": 0.03}, "photo": {"price": 0}, "count": {"timeout_seconds": 60}}
    app = await deploy(mcp={"browser": stdio_server(price=0.01, tools=own)})
    await app.admin.put_plan(pb.Plan(name="pro", tool_prices=plan))
    await app.as_admin("UpdateAccount", account_id="acme", terms={"plan": "pro"})
    calls = (Call("count", {}), Call("lookup", {"key": "a"}), Call("photo", {}))
    await app.run(*calling(*calls), tools=["browser"])
    assert await outcomes(app) == [(f"browser.{n}", "completed", c) for n, c in expected.items()]


async def test_a_turn_parks_on_the_calls_that_it_cannot_afford_and_runs_the_others(deploy):
    app = await deploy(tools=PRICED)
    client, log = await app.new_account("cus", 2 * CENT + 9000), app.folder / "log"
    calls = [Call("effect", {"log": str(log), "label": str(n)}) for n in range(5)]
    app.sim.script(*calling(*calls, Call("echo", {"text": "free"})))
    run = await (await client.create_session(tools=["effect", "echo"])).start("go")
    turn = await app.waiting(run, pb.WAIT_REASON_BUDGET, client)
    assert "short by $0.001001" in turn.wait_detail
    assert (len(effects(log)), len(await app.events(turn.session_id, "tool_finished"))) == (2, 3)
    await until(lambda: app.has_no_activity(turn))
    await app.grant(DOLLAR, "cus")
    assert (await run.result()).charged_micros == 5 * CENT + 2
    assert len(set(effects(log))) == len(effects(log)) == len(await tool_records(app)) == 5


async def test_a_turn_that_must_not_wait_fails_on_a_tool_that_passes_its_ceiling(deploy):
    app = await deploy(tools=PRICED)
    app.sim.script(*calling(Call("lookup", {"key": "a"})))
    options = {"max_cost_micros": CENT, "fail_if_over_budget": True}
    turn = await (await (await app.session("lookup")).start("go", **options)).wait()
    assert (turn.failure.shortfall.short_by, await outcomes(app)) == (1, [])


async def test_many_turns_never_run_more_tools_than_the_account_can_pay_for(deploy):
    app = await deploy(tools={"effect": {"price": 1}})
    client, log = await app.new_account("cus", 3 * DOLLAR + DOLLAR // 2), app.folder / "log"
    first, last = calling(Call("effect", {"log": str(log)}))
    app.sim.respond = lambda request: last if request.last.role == "tool" else first
    sessions = [await client.create_session(tools=["effect"]) for _ in range(12)]
    await asyncio.gather(*(session.start("go") for session in sessions))
    await until(app.all_ended_or_short)
    assert (len(effects(log)), await outcomes(app)) == (3, [("effect", "completed", DOLLAR)] * 3)


async def test_a_tool_in_flight_takes_no_slot_and_is_not_charged_if_its_turn_is_cancelled(deploy):
    app = await deploy(tools=PRICED)
    await app.as_admin("UpdateAccount", account_id="acme", terms={"max_concurrent_calls": 1})
    log = app.folder / "log"
    app.sim.script(calling(Call("effect", {"log": str(log), "wait_for": "/never"}))[0])
    run = await (await app.session("effect")).start("go")
    await until(lambda: effects(log))
    assert (await app.account()).held_micros == CENT
    await (await app.session()).run("meanwhile")
    await run.cancel()
    assert (await outcomes(app), (await app.account()).held_micros) == ([("effect", "lost", 0)], 0)


@pytest.mark.parametrize(
    ("idempotent", "runs", "expected"), [(False, 1, ("lost", 0)), (True, 2, ("completed", CENT))]
)
async def test_a_call_has_one_record_whatever_becomes_of_its_worker(
    deploy, idempotent, runs, expected
):
    app = await deploy(worker=False, tools={"effect": {"price": 0.01, "idempotent": idempotent}})
    await app.workers(2)
    log, go = app.folder / "log", app.folder / "go"
    app.sim.script(*calling(Call("effect", {"log": str(log), "wait_for": str(go)})))
    run = await (await app.session("effect")).start("go")
    await until(lambda: effects(log))
    await app.kill(await app.owner(run.turn))
    go.touch()
    await run.result()
    assert (len(effects(log)), await outcomes(app)) == (runs, [("effect", *expected)])


async def test_a_serial_servers_later_calls_stay_behind_one_that_cannot_be_afforded(deploy):
    app = await deploy(mcp={"browser": stdio_server(serial=True, tools={"lookup": {"price": 1}})})
    client = await app.new_account("cus", DOLLAR // 10)
    app.sim.script(*calling(Call("lookup", {"key": "a"}), Call("count", {})))
    run = await (await client.create_session(tools=["browser"])).start("go")
    turn = await app.waiting(run, pb.WAIT_REASON_BUDGET, client)
    assert await app.events(turn.session_id, "tool_finished") == []
    await app.grant(DOLLAR, "cus")
    await run.result()
    calls, results = [
        await app.events(turn.session_id, k) for k in ("tool_called", "tool_finished")
    ]
    assert [result.call_id for result in results] == [call.id for call in calls]


async def test_a_long_tools_hold_stalls_only_the_turns_that_need_that_money(deploy):
    app = await deploy(tools={"effect": {"price": 1}})
    client, log = await app.new_account("cus", DOLLAR * 3 // 2), app.folder / "log"
    app.sim.script(*[calling(Call("effect", {"log": str(log), "wait_for": "/never"}))[0]] * 3)
    sessions = [await client.create_session(tools=["effect"]) for _ in range(4)]
    await sessions[0].start("go")
    await until(log.exists)
    await app.waiting(await sessions[1].start("go"), pb.WAIT_REASON_BUDGET, client)
    failure = (await (await sessions[2].start("go", fail_if_over_budget=True)).wait()).failure
    assert failure.shortfall.short_by == DOLLAR // 2 + 3
    await sessions[3].run("Hello")


@pytest.mark.parametrize("beside", ["an approval", "a running call", "its parent"])
async def test_a_turn_that_must_not_wait_fails_whatever_else_it_has_begun(deploy, beside):
    app = await deploy(tools={"lookup": {"price": 1000}, "echo": {"policy": "ask"}})
    dear, go = Call("lookup", {"key": "a"}), app.folder / "go"
    steps = {
        "an approval": [[dear, Call("echo", {"text": "a"})]],
        "a running call": [[Call("effect", {"log": "/dev/null", "wait_for": str(go)}), dear]],
        "its parent": [[Call("delegate", {"agent": "helper", "task": "Look."})], [dear]],
    }[beside]
    app.sim.script(*(Reply(calls=calls) for calls in steps))
    helper = pb.SubAgent(name="helper", agent=pb.Agent(tools=[pb.ToolRef(name="lookup")]))
    session = await app.session("lookup", "echo", "effect", sub_agents=[helper])
    run = await session.start("go", fail_if_over_budget=True)
    await until(lambda: app.billing("low_balance"))
    go.touch()
    assert (await run.wait()).failure.shortfall.short_by > 900 * DOLLAR
    assert len(app.sim.requests) == len(steps)
    results = await app.events(session.id, "tool_finished")
    assert sum(not each.result.is_error for each in results) == (beside == "a running call")


async def test_a_call_that_times_out_is_recorded_as_lost_even_if_it_may_be_repeated(deploy):
    app = await deploy(tools={"effect": {"price": 1, "idempotent": True, "timeout_seconds": 0.05}})
    await app.run(
        *calling(Call("effect", {"log": "/dev/null", "wait_for": "/never"})), tools=["effect"]
    )
    [record] = await tool_records(app)
    assert (record.outcome, record.cost_micros, record.charged_micros) == ("lost", DOLLAR, 0)
