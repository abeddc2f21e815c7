"""An agent can reach every tool, also where a request cannot offer them all."""

import pytest

from support.scripted_mcp import ScriptedHttpServer
from turngate.contracts import limits
from turngate.testing import Call, Reply


@pytest.fixture
async def with_tools(deploy):
    server = ScriptedHttpServer()
    await server.start()

    async def start(count):
        tools = [{"name": f"t{n:03}", "inputSchema": {"type": "object"}} for n in range(count)]
        server.about["tools"] = tools
        return await deploy(mcp={"big": {"url": server.url}}), server

    yield start
    server.stop_listening()


async def test_tools_that_fit_are_all_offered(with_tools):
    app, _ = await with_tools(limits.TOOLS - 1)
    await app.run(tools=["big"])
    assert app.sim.requests[0].tools == [f"t{n:03}" for n in range(limits.TOOLS - 1)]


async def test_the_model_is_told_of_the_others_and_loads_them_for_the_session(with_tools):
    app, server = await with_tools(300)
    last = [f"t{n}" for n in range(268, 300)]
    script = [Call("load_tools", {"names": ["nope"]}), Call("load_tools", {"names": last})]
    script += [Call("t299")]
    turn = await app.run(*(Reply(calls=[call]) for call in script), "Done", tools=["big"])
    await app.client.session(turn.session_id).run("again")
    first, second, *later = app.sim.requests
    assert all(f"t{n:03}" in str(first.body["tools"]) for n in range(300))
    assert ("t299" in first.tools, "'nope' is not among" in second.last.text) == (False, True)
    assert all(set(last) <= set(r.tools) and len(r.tools) <= limits.TOOLS for r in later)
    assert [call["name"] for call in server.calls] == ["t299"]
