"""Real MCP server processes."""

import json

import psutil
import pytest

from support.mcp import http_server, stdio_server
from support.tools import effects
from support.waiting import seen, until
from turngate.client import pb
from turngate.testing import Call, Gate, Reply

IDENTITY = Call("who_am_i")


async def result_of(app, session, *calls):
    app.sim.script(Reply(calls=calls), "Done")
    await session.run("go")
    results = [message.text for message in app.sim.requests[-1].messages if message.role == "tool"]
    return results[-1] if len(calls) == 1 else results[-len(calls) :]


def notes(request):
    return [message.text for message in request.messages if message.text.startswith("[Note")]


async def test_a_servers_instructions_reach_the_model_after_the_agents_own(deploy):
    app = await deploy(mcp={"local": stdio_server()})
    turn = await app.run(tools=["local"], instructions="Be brief.")
    told = app.sim.requests[0].instructions
    assert told.startswith("Be brief.") and told.endswith("Count before you look anything up.")
    assert "bytes from its MCP servers" in (await app.cli("inspect", turn.id, "--step", "1"))[1]


async def test_a_stdio_server_belongs_to_one_session_and_has_none_of_our_secrets(
    deploy, monkeypatch
):
    monkeypatch.setenv("OUR_SECRET", "hush")
    monkeypatch.setenv("THEIR_TOKEN", "shared")
    app = await deploy(mcp={"local": stdio_server(pass_env="THEIR_TOKEN")})
    first, second = await app.session("local"), await app.session("local")
    assert [await result_of(app, s, Call("count")) for s in (first, first, second, first)] == [
        "1",
        "2",
        "1",
        "3",
    ]
    env = json.loads(await result_of(app, first, IDENTITY))["env"]
    assert (env["THEIR_TOKEN"], "OUR_SECRET" in env) == ("shared", False)
    assert notes(app.sim.requests[-1]) == []


async def test_an_idle_connection_is_closed_and_the_model_is_told_once(deploy):
    app = await deploy(mcp={"local": stdio_server(idle_seconds=0.05)})
    session = await app.session("local")
    pid = json.loads(await result_of(app, session, IDENTITY))["pid"]
    await until(lambda: not psutil.pid_exists(pid))
    for _ in range(2):
        await session.run("again")
        [note] = notes(app.sim.requests[-1])
        assert "local was restarted" in note


async def test_an_http_server_gets_the_session_id_and_sends_large_images(app):
    await app.reload(mcp={"remote": await http_server(app, serial=True)})
    session = await app.session("remote")
    assert json.loads(await result_of(app, session, IDENTITY))["session"] == session.id
    assert await result_of(app, session, *[Call("overlap")] * 3) == ["1"] * 3
    await result_of(app, session, Call("photo"))
    assert len(app.sim.requests[-1].last.images[0]) > 2**20
    await app.kill(app.processes[0])
    assert "remote is unavailable" in await result_of(app, session, Call("count"))
    assert "remote is unavailable" in notes(app.sim.requests[-1])[0]


async def test_names_are_mapped_and_policies_only_tighten(deploy):
    app = await deploy(mcp={"local": stdio_server(tools={"die": {"policy": "deny"}})})
    policies = {"die": pb.TOOL_POLICY_ALLOW, "photo": pb.TOOL_POLICY_DENY}
    session = await app.session(pb.ToolRef(name="local", tool_policies=policies), "lookup")
    calls = [
        Call("lookup", {"key": "a"}),
        Call("local__lookup", {"key": "a"}),
        Call("effect", {"log": "/dev/null"}),
    ]
    assert await result_of(app, session, *calls) == ["value of a", "from the server", "done"]
    assert app.sim.requests[0].tools == [
        "lookup",
        "effect",
        "count",
        "overlap",
        "who_am_i",
        "local__lookup",
    ]
    assert (await app.events(session.id, "tool_called"))[2].display_name == "Take effect"


async def test_a_name_stays_its_servers_while_that_is_down(app):
    await app.reload(mcp={"staging": await http_server(app, policy="ask"), "prod": stdio_server()})
    app.sim.script(Reply(calls=[Call("count")]))
    run = await (await app.session("staging", "prod")).start("go")
    [action] = (await app.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
    await app.kill(app.processes[0])
    await app.call("ResolveAction", action_id=action.id, approval={"approved": True})
    assert (await seen(run, "tool_finished")).result.is_error
    await run.result()
    assert ["count" in app.sim.requests[1].tools, "prod__count" in app.sim.requests[1].tools] == [
        False,
        True,
    ]


async def test_a_gateways_error_after_the_call_leaves_its_outcome_unknown(app):
    await app.reload(mcp={"remote": await http_server(app)})
    assert "outcome of this call is unknown" in await result_of(
        app, await app.session("remote"), Call("behind_gateway")
    )


async def test_a_servers_own_error_and_its_structured_content_reach_the_model(app):
    await app.reload(mcp={"remote": await http_server(app)})
    session = await app.session("remote")
    failed, found = await result_of(app, session, Call("tickets", {"fail": True}), Call("tickets"))
    assert failed == "Error: Server remote answered with error -32603: The desk is closed"
    assert found.split("\n\n") == ["1 ticket", '{"id": 7}']


async def test_a_server_that_dies_or_never_starts_is_an_error_result(deploy):
    app = await deploy(mcp={"local": stdio_server(), "absent": {"command": ["no-such-program"]}})
    app.sim.script(
        Reply(calls=[Call("count")]),
        Reply(calls=[Call("die")]),
        Reply(calls=[Call("count")]),
        "Done",
    )
    await (await app.session("local", "absent")).run("go")
    last = app.sim.requests[-1]
    before, died, after = [message.text for message in last.messages if message.role == "tool"]
    assert (before, after, "outcome of this call is unknown" in died) == ("1", "1", True)
    assert ["absent is unavailable" in notes(last)[0], "local was restarted" in notes(last)[1]] == [
        True
    ] * 2


@pytest.mark.parametrize("when", ["before", "during", "after"])
async def test_a_side_effect_happens_once_when_the_worker_is_killed(deploy, tmp_path, when):
    app = await deploy(worker=False, turns={"attempt_timeout_seconds": 3, "parallel_tools": 1})
    app.configure(mcp={"remote": await http_server(app)})
    await app.reload()
    worker = await app.spawn("worker")
    log, blocker, killed = tmp_path / "log", tmp_path / "blocker", tmp_path / "killed"
    call = Call("effect", {"log": str(log), "wait_for": str(killed) * (when == "during")})
    calls = [Call("effect", {"log": str(blocker), "wait_for": "never"})] * (when == "before") + [
        call
    ]
    app.sim.script(Reply(calls=calls), *[Reply("lost", gate=(gate := Gate()))] * (when == "after"))
    app.sim.script(*[Reply(calls=[call])] * (when == "during"), "Done")
    run = await (await app.session("remote")).start("go")
    await (gate.reached() if when == "after" else until(lambda: effects(log) or effects(blocker)))
    await app.kill(worker)
    killed.touch()
    await app.start_node("worker")
    if when == "during":
        await until(lambda: len(app.sim.requests) > 1)
        assert len(effects(log)) == 1
        [action] = (await app.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
        assert (action.kind, "unknown" in action.prompt) == (pb.ACTION_KIND_APPROVAL, True)
        await app.call("ResolveAction", action_id=action.id, approval={"approved": False})
    assert ((await run.result()).output, len(effects(log))) == ("Done", 1)
    results = [m.text for m in app.sim.requests[-1].messages if m.role == "tool"]
    assert (
        "outcome of this call is unknown" in results[0]
        if when == "during"
        else results[-1] == "done"
    )
    assert "remote was restarted" in notes(app.sim.requests[-1])[0]


async def test_a_tool_declared_idempotent_runs_again_under_the_same_key(deploy, tmp_path):
    app = await deploy(
        worker=False, mcp={"local": stdio_server(tools={"effect": {"idempotent": True}})}
    )
    log, go = tmp_path / "log", tmp_path / "go"
    app.sim.script(Reply(calls=[Call("effect", {"log": str(log), "wait_for": str(go)})]), "Done")
    run = await (await app.session("local")).start("go")
    async with app.node_for("worker"):
        await until(lambda: effects(log))
    go.touch()
    await app.start_node("worker")
    finished = await seen(run, "tool_finished")
    assert (finished.result.content[0].text, effects(log)) == ("done", [finished.call_id] * 2)
    await run.result()
