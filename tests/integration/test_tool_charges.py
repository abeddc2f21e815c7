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
    assert "short of micros by 1001" in turn.wait_detail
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
