"""A session token can talk, watch, cancel and answer in its own session, and do nothing else."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from support.tools import picture
from support.waiting import refused, until
from turngate.api.http.server import ROUTES
from turngate.client import Image, pb
from turngate.contracts import limits
from turngate.service.operations import Service
from turngate.service.session_tokens import ALLOWED_RPCS
from turngate.testing import Call, Fault, Gate, Reply

SAID = {"messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "go"}]}]}


async def holder(app, session, **options):
    return app.connect(await session.create_token(**options), retry_seconds=0)


async def test_it_talks_as_its_user_and_sees_no_instructions_or_costs(tenant):
    session = await tenant.session("ask_user", instructions="xyzzy")
    browser = await holder(tenant, session, user="ada")
    tenant.sim.script(
        Reply("", [Call("ask_user", {"question": "Why?"})]), "Because.", "Summary of xyzzy."
    )
    run = await browser.session(session.id, on_question=lambda _: "So.").start("go")
    events = [update.event async for update in run]
    assert (run.turn.output, run.turn.user) == ("Because.", "ada")
    assert (await tenant.turn(run.turn.id)).charged_micros > 0
    imported = await tenant.client.create_session(
        history=[{"note": "xyzzy"}, {"compaction_summary": "xyzzy"}]
    )
    poor = await tenant.client.create_session(max_cost_micros=1)
    parked = await tenant.waiting(await poor.start("go"), pb.WAIT_REASON_BUDGET)
    shown = [
        *events,
        await tenant.turn(run.turn.id, browser),
        await tenant.call("CancelTurn", browser, turn_id=run.turn.id),
        await tenant.turn(parked.id, await holder(tenant, poor)),
        *await (await holder(tenant, imported)).session(imported.id).history(),
    ]
    for hidden in ("xyzzy", "micros", "tokens", "key_id"):
        assert hidden not in str(shown)


async def test_it_reaches_no_other_method_session_or_user(tenant, monkeypatch):
    monkeypatch.setattr(limits, "TOKEN_REQUESTS_PER_SECOND", 10_000)
    own, other = await tenant.session(), await tenant.session("ask_user")
    browser = await holder(tenant, own, user="ada")
    tenant.sim.script(Reply("", [Call("ask_user", {"question": "Why?"})]))
    turn = await tenant.waiting(await other.start([Image(picture())]), pb.WAIT_REASON_ACTION)
    artifact = (await other.history())[0].user_message.input[0].artifact
    theirs = {
        "StartTurn": {"session_id": other.id, "input": [{"text": "go"}]},
        "GetTurn": {"turn_id": turn.id},
        "CancelTurn": {"turn_id": turn.id},
        "ListHistory": {"session_id": other.id},
        "ResolveAction": {"action_id": turn.pending_actions[0].id, "answer": "So."},
        "GetArtifact": {"artifact_id": artifact.id},
    }
    assert {*theirs, "WatchEvents"} == ALLOWED_RPCS
    for name, operation in Service(tenant.node).operations.items():
        if not operation.descriptor.server_streaming:
            with refused("NOT_FOUND" if name in theirs else "PERMISSION_DENIED"):
                await tenant.call(name, browser, **theirs.get(name, {}))
    for stream, status in (
        (browser.watch(other.id), "NOT_FOUND"),
        (browser.watch_billing(), "PERMISSION_DENIED"),
    ):
        with refused(status):
            await anext(stream)
    for fields in (
        {"user": "bob"},
        {"tool_choice": "none"},
        {"output_schema_json": "{}"},
        {"input": [{"artifact": artifact}]},
    ):
        with refused("PERMISSION_DENIED"):
            await tenant.call(
                "StartTurn", browser, **{"session_id": own.id, "input": [{"text": "go"}]} | fields
            )
    http = tenant.http(browser.key)
    for method, path in ROUTES:
        address = (
            path.removeprefix("/v1")
            .replace("{session_id}", other.id)
            .replace("{", "")
            .replace("}", "")
        )
        assert (await http.ask(method, address, SAID)).status == (404 if "/ui/" in path else 403)
    for method, tail in (("GET", "stream"), ("POST", "cancel")):
        assert (await http.ask(method, f"/ui/{own.id}/{tail}?turn={turn.id}")).status == 404
    assert (await http.ask("POST", f"/ui/{own.id}", SAID | {"user": "bob"})).status == 403
    assert [each.id for each in await tenant.client.list_turns(states=[pb.TURN_STATE_WAITING])] == [
        turn.id
    ]
    assert (
        await tenant.call("GetArtifact", await holder(tenant, other), artifact_id=artifact.id)
    ).url


async def test_it_approves_only_if_made_to_and_never_gives_a_functions_result(tenant):
    session = await tenant.session(caller_tools=[{"name": "refund", "policy": pb.TOOL_POLICY_ASK}])
    plain, trusted = await holder(tenant, session), await holder(tenant, session, may_approve=True)
    tenant.sim.script(Reply("", [Call("refund")]))
    run = await session.start("go")
    [action] = (await tenant.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
    with refused("PERMISSION_DENIED", "may not approve"):
        await tenant.call("ResolveAction", plain, action_id=action.id, approval={"approved": True})
    await tenant.call("ResolveAction", trusted, action_id=action.id, approval={"approved": True})

    async def next_actions():
        return (await tenant.turn(run.turn.id)).pending_actions

    [action] = await until(next_actions)
    with refused("PERMISSION_DENIED", "function's result"):
        await tenant.call("ResolveAction", trusted, action_id=action.id, tool_result={})


@pytest.mark.parametrize("ending", ["its time", "its key", "its session"])
async def test_it_dies_and_so_does_its_stream(tenant, ending, monkeypatch):
    monkeypatch.setattr("turngate.service.watching.KEEP_ALIVE_SECONDS", 0)
    monkeypatch.setattr("turngate.service.watching.POLL_SECONDS", 0.05)
    key = await tenant.as_admin("CreateApiKey", account_id=tenant.account_id)
    session = await tenant.session(client=tenant.connect(key.secret))
    http, path = tenant.http(await session.create_token()), f"/ui/{session.id}"
    tenant.sim.script(Reply("one two", gate=Gate(1)))
    async with http.events("POST", path, SAID) as events:
        await events.until("text-delta")
        if ending == "its time":
            await tenant.sql(
                "UPDATE session_tokens SET expire_time = now() WHERE session_id = $1", session.id
            )
        elif ending == "its key":
            await tenant.as_admin("RevokeApiKey", key_id=key.key_id)
        else:
            await session.delete()
        assert (await events.until())[-1]["type"] in ("error", "abort")
    assert (await http.ask("GET", f"{path}/messages")).status in (401, 404)
    await tenant.sweep()
    left = await tenant.sql("SELECT FROM session_tokens WHERE session_id = $1", session.id)
    assert len(left) == (ending == "its key")


async def test_making_one_is_checked_and_can_be_repeated(tenant):
    session = await tenant.client.create_session(user="ada")
    made = [
        await tenant.call("CreateSessionToken", session_id=session.id, request_id=r) for r in "aab"
    ]
    assert made[0] == made[1] and made[0].token != made[2].token
    assert (await tenant.connect(made[0].token).session(session.id).run("go")).user == "ada"
    with refused("INVALID_ARGUMENT", "ttl_seconds"):
        await session.create_token(ttl_seconds=limits.TOKEN_SECONDS + 1)
    with refused("NOT_FOUND"):
        await (
            (await tenant.new_account(f"{tenant.account_id}-2", 0))
            .session(session.id)
            .create_token()
        )


async def test_its_request_ids_cannot_collide_with_the_backends(tenant):
    session = await tenant.session()
    start = {"session_id": session.id, "request_id": "order-7", "input": [{"text": "go"}]}
    theirs = await tenant.call("StartTurn", await holder(tenant, session), **start)
    assert (await tenant.call("StartTurn", **start)).turn.id != theirs.turn.id


async def test_one_user_gets_only_a_part_of_the_accounts_streams_and_requests(tenant, monkeypatch):
    monkeypatch.setattr(limits, "TOKEN_STREAMS", 2)
    session = await tenant.session()
    ada, bob = [tenant.http(await session.create_token(user=user)) for user in ("ada", "bob")]
    tenant.sim.script(Reply("one two", gate=Gate(1)), Fault("stall"))
    await session.start("go")
    path = f"/ui/{session.id}/stream"
    async with AsyncExitStack() as streams:
        for http in (ada, ada, bob):
            await (await streams.enter_async_context(http.events("GET", path))).until("text-delta")
        assert (await ada.ask("GET", path)).status == 429
    monkeypatch.setattr(limits, "TOKEN_REQUESTS_PER_SECOND", 0)
    answers = await asyncio.gather(
        *(http.ask("GET", f"/ui/{session.id}/messages") for http in (ada, tenant.http()))
    )
    assert [answer.status for answer in answers] == [429, 200]


async def test_a_token_does_not_see_why_a_delegate_failed(tenant):
    session = await tenant.session(sub_agents=[pb.SubAgent(name="helper")])
    task = Call("delegate", {"agent": "helper", "task": "Help."})
    tenant.sim.respond = lambda request: "Sorry." if request.tools else Fault("invalid")
    tenant.sim.script(Reply(calls=[task]))
    seen = tenant.connect(await session.create_token(user="ada")).session(session.id)
    events = [update.event async for update in await seen.start("go")]
    for shown in (str(events), str(await seen.history())):
        assert "The delegate failed (provider_rejected)." in shown
    assert "The request was refused" in str(await session.history())
