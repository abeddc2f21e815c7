"""What errors say about the operator reaches the log, and neither a tenant nor a model."""

import json
import re

import pytest
from aiohttp import web

from support.scripted_mcp import ScriptedHttpServer
from turngate.testing import Call, Reply

DETAILS = "org-Ab12Cd34Ef56 at db.internal:5432 (10.1.2.3), see /etc/llm/keys.yaml or ops@firm.com"
PRIVATE = ("Ab12Cd34", "db.internal", "10.1.2.3", "/etc/llm", "ops@")


async def all_that_the_tenant_sees(app, turn):
    history = await app.client.session(turn.session_id).history()
    sent = [request.body for request in app.sim.requests]
    return str([turn, history, await app.events(turn.session_id), sent, await app.billing()])


def logged_under_the_id(logs, seen):
    [error_id] = set(re.findall(r"err_\w+", seen))
    [record] = [record for record in logs if record.get("error_id") == error_id]
    return record


async def test_only_a_tool_error_is_told_and_any_other_is_logged_under_an_id(app, logs):
    both = Reply(calls=[Call("explode", {"politely": True}), Call("explode")])
    seen = await all_that_the_tenant_sees(app, await app.run(both, tools=["explode"]))
    assert ("No such order." in seen, "fuse" in seen, "RuntimeError" in seen) == (
        True,
        False,
        False,
    )
    assert logged_under_the_id(logs, seen)["exc_info"]


@pytest.mark.parametrize("status", [400, 401, 402, 404])
async def test_a_providers_error_says_only_what_is_wrong_with_the_content(deploy, logs, status):
    async def refuse(_):
        error = {"message": f"Invalid `temperature` for {DETAILS}"}
        return web.json_response({"error": error}, status=status)

    provider = web.Application()
    provider.add_routes([web.post("/v1/chat/completions", refuse)])
    await (runner := web.AppRunner(provider)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    app = await deploy(providers={"sim": {"base_url": url}})
    seen = await all_that_the_tenant_sees(app, turn := await app.run())
    await runner.cleanup()
    assert [word for word in PRIVATE if word in seen] == []
    assert ("temperature" in turn.failure.message) == (status == 400)
    assert DETAILS in logged_under_the_id(logs, turn.failure.message)["error"]


async def test_an_mcp_server_that_is_down_is_not_located(deploy, logs):
    app = await deploy(mcp={"desk": {"command": ["/opt/firm/bin/desk", "--token", "hunter2"]}})
    turn = await app.run(Reply(calls=[Call("act")]), tools=["desk"])
    seen = await all_that_the_tenant_sees(app, turn)
    assert ("unavailable" in seen, "/opt/firm" in seen, "hunter2" in seen) == (True, False, False)
    assert logged_under_the_id(logs, seen)["server"] == "desk"


@pytest.mark.parametrize("kind", ["error", "result"])
async def test_an_mcp_error_loses_the_operators_token_and_logins(deploy, monkeypatch, kind):
    monkeypatch.setenv("DESK_TOKEN", "the-desks-token")
    await (server := ScriptedHttpServer()).start()
    app = await deploy(mcp={"desk": {"url": server.url, "bearer_token_env": "DESK_TOKEN"}})
    text = "No ticket 7 for the-desks-token in postgres://desk:hunter2@db/desk password=hunter2"
    text += f" {DETAILS}" * (kind == "error")
    replies = {
        "error": {"code": -32603, "message": text},
        "result": {"isError": True, "content": [{"type": "text", "text": text}]},
    }
    call = Call("act", json.dumps({"reply": {kind: replies[kind]}}))
    said = (await app.run(Reply(calls=[call]), tools=["desk"])).output
    server.stop_listening()
    assert "No ticket 7 for [hidden] in [hidden] password=[hidden]" in said
    assert [word for word in PRIVATE if word in said] == []
