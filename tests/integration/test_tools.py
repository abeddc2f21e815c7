"""Tool calls: in parallel, checked, and each with exactly one result."""

import json

from support.tools import effects
from support.waiting import seen, until
from turngate.client import pb
from turngate.contracts import temporal
from turngate.db.formats import PROGRESS
from turngate.testing import Call, Gate, Reply


def results(request):
    return [message.text for message in request.messages if message.role == "tool"]


async def test_calls_run_in_parallel_up_to_a_bound_and_results_keep_call_order(deploy, tmp_path):
    app = await deploy(turns={"parallel_tools": 3})
    log = tmp_path / "log"
    calls = [
        Call("effect", {"log": str(log), "wait_for": str(tmp_path / f"go{n}"), "label": str(n)})
        for n in range(4)
    ]
    app.sim.script(Reply(calls=calls), "Done")
    session = await app.session("effect")
    run = await session.start("go")
    await until(lambda: len(effects(log)) == 3)
    [row] = await app.sql("SELECT progress FROM turns")
    assert [call.state for call in PROGRESS.load(row[0]).tools.pending] == ["started"] * 3 + ["new"]
    for number in (2, 3, 1, 0):
        assert len(await session.history()) == 2
        (tmp_path / f"go{number}").touch()
        await seen(run, "tool_finished")
    await run.result()
    assert results(app.sim.requests[1]) == [f"done {number}" for number in range(4)]
    assert sorted(effects(log)) == sorted(
        call.id for call in await app.events(session.id, "tool_called")
    )


async def test_no_tool_runs_before_its_step_is_committed(tenant, tmp_path):
    gate = Gate(after="calls")
    tenant.sim.script(Reply(calls=[Call("effect", {"log": str(tmp_path / "log")})], gate=gate))
    run = await (await tenant.session("effect")).start("go")
    await gate.reached()
    await tenant.closed(await run.cancel())
    assert effects(tmp_path / "log") == []


async def test_each_way_that_a_call_fails_is_a_result_that_the_model_can_act_on(deploy, tmp_path):
    app = await deploy(tools={"effect": {"timeout_seconds": 0.05}, "echo": {"policy": "deny"}})
    calls = {
        "no tool named 'nope'. The tools are: lookup, explode, effect": Call("nope"),
        "not JSON": Call("lookup", '{"key": '),
        "must be a JSON object": Call("lookup", "[1]"),
        "$.key: 5 is not of type 'string'": Call("lookup", {"key": 5}),
        "The tool failed.": Call("explode"),
        "Error: No such order.": Call("explode", {"politely": True}),
        "timed out after 0.05 s": Call(
            "effect", {"log": str(tmp_path / "log"), "wait_for": "never"}
        ),
        "policy forbids": Call("echo", {"text": "hi"}),
    }
    turn = await app.run(
        Reply(calls=list(calls.values())), "Done", tools=["lookup", "explode", "effect", "echo"]
    )
    for expected, result in zip(calls, results(app.sim.requests[1]), strict=True):
        assert expected in result
    assert {f.result.is_error for f in await app.events(turn.session_id, "tool_finished")} == {True}
    assert turn.output == "Done"


async def test_exceptions_that_asyncio_treats_specially_are_error_results_too(deploy):
    names = ["exhausted", "abandoned"]
    app = await deploy(tools={name: {"function": f"support.tools:{name}"} for name in names})
    await app.run(Reply(calls=[Call(name) for name in names]), tools=names)
    assert ["The tool failed." in result for result in results(app.sim.requests[1])] == [True] * 2


async def test_a_function_gets_its_defaults_and_any_value_is_a_result(deploy):
    app = await deploy(tools={"receipt": {"function": "support.tools:receipt"}})
    await app.run(Reply(calls=[Call("receipt", {"price": 19.99})]), tools=["receipt"])
    offered = app.sim.requests[0].body["tools"][0]["function"]["parameters"]["properties"]
    assert list(offered) == ["price", "copies"]
    assert offered["copies"]["description"] == "How many to print"
    [result] = results(app.sim.requests[1])
    assert json.loads(result) == {"price": 19.99, "copies": 5, "for": "acme", "code": "\\xff"}


async def test_the_fourth_identical_failing_call_in_a_row_is_refused(tenant):
    same = [Reply(calls=[Call("explode", arguments)]) for arguments in ("{}", "{ }", "{}", "{}")]
    other = Reply(calls=[Call("lookup", {"key": "a"})])
    await tenant.run(*same, other, same[0], "Done", tools=["explode", "lookup"])
    said = results(tenant.sim.requests[-1])
    assert ["The tool failed." in result for result in said] == [
        True,
        True,
        True,
        False,
        False,
        True,
    ]
    assert "failed 3 times in a row" in said[3]


async def test_a_tool_is_told_whose_call_it_is_and_events_carry_its_display_name(deploy):
    app = await deploy(tools={"whoami": {"display_name": "Who am I?"}})
    app.sim.script(
        Reply(calls=[Call("whoami", id="theirs")]),
        Reply(calls=[Call("whoami", id="theirs")]),
        "Done",
    )
    session = await app.client.create_session(tools=["whoami"], workspace="team")
    turn = await session.run("go", user="ada")
    first, second = await app.events(session.id, "tool_called")
    assert json.loads(results(app.sim.requests[1])[0]) == {
        "idempotency_key": first.id,
        "account_id": "acme",
        "session_id": session.id,
        "turn_id": turn.id,
        "workspace": "team",
        "user": "ada",
    }
    assert (first.display_name, first.id != second.id) == ("Who am I?", True)
    assert app.sim.requests[0].body["tools"][0]["function"]["parameters"]["properties"] == {}


async def test_a_tool_that_outlasts_many_attempt_timeouts_keeps_its_attempt_and_is_named(
    deploy, tmp_path, monkeypatch
):
    monkeypatch.setattr(temporal, "BACKSTOP_TIMEOUTS", 1)
    app = await deploy(turns={"attempt_timeout_seconds": 3})
    app.sim.script(
        Reply(
            calls=[Call("effect", {"log": str(tmp_path / "log"), "wait_for": str(tmp_path / "go")})]
        )
    )
    run = await (await app.session("effect")).start("go")
    await until(lambda: effects(tmp_path / "log"))

    async def has_outlasted_two():
        [attempt] = (await app.workflow(run.turn).describe()).raw_description.pending_activities
        return attempt.last_heartbeat_time.seconds - attempt.last_started_time.seconds > 6

    await until(has_outlasted_two)
    [attempt] = (await app.workflow(run.turn).describe()).raw_description.pending_activities
    assert json.loads(attempt.heartbeat_details.payloads[0].data) == "step 1: running effect"
    (tmp_path / "go").touch()
    assert (await run.result()).execution_generation == 1


async def test_a_cancel_gives_every_open_call_its_one_result(tenant, tmp_path):
    slow = Call("effect", {"log": str(tmp_path / "log"), "wait_for": "never"})
    tenant.sim.script(
        Reply(calls=[slow, Call("lookup", {"key": "a"}), Call("ask_user", {"question": "Hm?"})])
    )
    session = await tenant.session("effect", "lookup", "ask_user")
    run = await session.start("go")
    await seen(run, "tool_finished")
    assert (await run.cancel()).state == pb.TURN_STATE_CANCELLED
    await session.run("next")
    unknown, looked_up, closed = results(tenant.sim.requests[-1])
    assert ("outcome of this call is unknown" in unknown, looked_up) == (True, "value of a")
    assert "the turn ended" in closed
