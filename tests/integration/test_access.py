"""Keys, tenants, and what bad requests are told."""

import asyncio

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_status import rpc_status

from support.tools import picture
from support.waiting import refused, seen, until
from turngate.client import Image, pb
from turngate.db.database import Database
from turngate.service import watching
from turngate.testing import Call, Gate, Reply

TEXT = [{"text": "hi"}]


async def test_one_account_cannot_reach_anothers_ids(app):
    app.sim.script(Reply(calls=[Call("ask_user", {"question": "Well?"})]))
    session = await app.session("ask_user")
    run = await session.start(["look", Image(picture())], max_cost_micros=10**6)
    turn = await app.waiting(run, pb.WAIT_REASON_ACTION)
    artifact = (await session.history())[0].user_message.input[1].artifact
    [limit] = (await app.call("ListLimits")).limits
    other = await app.new_account("other", 10**6)
    own = await app.session(client=other)
    ceiling = {"scope": "LIMIT_SCOPE_TURN", "subject": turn.id, "meter": "LIMIT_METER_COST"}
    by_session = [
        "GetSession",
        "UpdateSession",
        "CompactSession",
        "DeleteSession",
        "ListTurns",
        "ListHistory",
    ]
    reaches = [
        *((rpc, {"session_id": session.id}) for rpc in by_session),
        *(
            (rpc, {"turn_id": turn.id})
            for rpc in ("GetTurn", "CancelTurn", "PauseTurn", "ResumeTurn")
        ),
        *(
            (rpc, {"account_id": "acme"})
            for rpc in ("GetAccount", "ListBillingEvents", "GetUsage", "ListLimits")
        ),
        ("StartTurn", {"session_id": session.id, "input": TEXT}),
        ("StartTurn", {"session_id": own.id, "input": [{"artifact": artifact}]}),
        ("ResolveAction", {"action_id": turn.pending_actions[0].id, "answer": "mine"}),
        ("GetArtifact", {"artifact_id": artifact.id}),
        ("SetLimit", {"limit": ceiling}),
        ("DeleteLimit", {"limit_id": limit.id}),
    ]
    for rpc, fields in reaches:
        with refused("NOT_FOUND"):
            await app.call(rpc, other, **fields)
    for stream in (
        other.watch(session.id),
        other.watch(own.id, turn_id=turn.id),
        other.watch_billing(account_id="acme"),
    ):
        with refused("NOT_FOUND"):
            await anext(stream)
    assert [s.id for s in (await app.call("ListSessions", other)).sessions] == [own.id]
    assert {e.account_id for e in (await app.call("ListBillingEvents", other)).events} == {"other"}
    assert await app.turn(turn.id) == turn


async def test_request_ids_belong_to_their_account(app):
    other = await app.new_account("other", 10**6)
    made = [await client.create_session(request_id="same") for client in (app.client, other)]
    assert made[0].id != made[1].id


async def test_keys_are_stored_hashed_and_can_be_revoked(app, monkeypatch):
    monkeypatch.setattr(watching, "KEEP_ALIVE_SECONDS", 0)
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.01)
    key = await app.as_admin("CreateApiKey", account_id="acme")
    assert key.secret not in str(await app.sql("SELECT k::text FROM api_keys k"))
    client = app.connect(key.secret)
    app.sim.script(Reply("slow answer", gate=Gate(1)))
    run = await (await client.create_session()).start("go")
    await seen(run, "text_delta")
    await app.as_admin("RevokeApiKey", key_id=key.key_id)
    with refused("UNAUTHENTICATED", "revoked"):
        await app.call("GetAccount", client)
    with refused("UNAUTHENTICATED"):
        await run.wait()
    listed = (await app.as_admin("ListApiKeys", account_id="acme")).keys
    assert [k.id for k in listed if k.HasField("revoke_time")] == [key.key_id]


async def test_each_key_opens_only_its_own_services(app):
    for method in pb.DESCRIPTOR.pool.FindServiceByName("turngate.v1.AdminService").methods:
        with refused("PERMISSION_DENIED", "admin key"):
            await app.call(method.name)
    with refused("PERMISSION_DENIED", "account's key"):
        await app.as_admin("CreateSession")


async def test_health_and_reflection_need_no_key_but_all_else_does(app):
    async with grpc.aio.insecure_channel(app.env["TURNGATE_ADDRESS"]) as channel:
        check = health_pb2.HealthCheckRequest(service="turngate.v1.TurnService")
        assert (await health_pb2_grpc.HealthStub(channel).Check(check)).status == 1
        ask = reflection_pb2.ServerReflectionRequest(list_services="")
        [answer] = [
            a
            async for a in reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
                [ask]
            )
        ]
        assert "turngate.v1.BillingService" in [
            s.name for s in answer.list_services_response.service
        ]
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await pb.TurnServiceStub(channel).ListModels(pb.ListModelsRequest())
        assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED


async def test_health_follows_postgres_from_a_check_that_spans_the_workers_start(
    deploy, monkeypatch
):
    started = asyncio.Event()

    async def refuse(_):
        await started.wait()
        if is_away:
            raise ConnectionRefusedError

    is_away = True
    monkeypatch.setattr(Database, "ping", refuse)
    app = await deploy()
    started.set()
    async with grpc.aio.insecure_channel(app.env["TURNGATE_ADDRESS"]) as channel:

        async def is_serving():
            answer = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest()
            )
            return answer.status == answer.SERVING

        async def is_not_serving():
            return not await is_serving()

        await until(is_not_serving)
        found = await app.node.readiness()
        assert found == {"postgres": "ConnectionRefusedError", "temporal": "ok", "process": "ok"}
        is_away = False
        await until(is_serving)


async def test_a_bad_field_is_named_in_the_status_details(app):
    call = app.client.turns.GetTurn(
        pb.GetTurnRequest(), metadata=[("authorization", f"Bearer {app.client.key}")]
    )
    with pytest.raises(grpc.aio.AioRpcError):
        await call
    (await rpc_status.aio.from_call(call)).details[0].Unpack(
        details := error_details_pb2.BadRequest()
    )
    assert [violation.field for violation in details.field_violations] == ["turn_id"]


def nested(depth):
    return {"sub_agents": [{"name": "a", "agent": nested(depth - 1)}]} if depth else {}


def caller_tool(schema):
    return {"caller_tools": [{"name": "a", "parameters_json": schema}]}


async def test_bad_requests_are_refused_by_the_name_of_their_field(app):
    session = await app.session()
    agents = [
        ("agent.model: unknown model 'nope'; use sim", {"model": "nope"}),
        ("agent.model", {"model": "openai/gpt-5"}),
        ("agent.fallback_models", {"fallback_models": ["nope"]}),
        ("agent.tools[0].name", {"tools": [{"name": "nope"}]}),
        ("agent.tools[1].name", {"tools": [{"name": "lookup"}] * 2}),
        ("agent.max_steps", {"max_steps": 0}),
        ("agent.temperature", {"temperature": float("nan")}),
        ("agent.reasoning_effort", {"reasoning_effort": "lots"}),
        ("agent.service_tier", {"service_tier": "priority"}),
        ("agent.caller_tools[0].name", {"caller_tools": [{"name": "a b"}]}),
        ("agent.tools: may have", {"caller_tools": [{"name": f"t{n}"} for n in range(129)]}),
        ("parameters_json: not JSON", caller_tool("{")),
        ("parameters_json: not a JSON Schema", caller_tool('{"type": 5}')),
        ("parameters_json: nested", caller_tool('{"not":' * 40 + "{}" + "}" * 40)),
        ("remote reference", {"output_schema_json": '{"$ref": "http://127.0.0.1:9/schema"}'}),
        ("sub_agents: delegates nest", nested(5)),
        ("agent: may have", {"instructions": "x" * 2**21}),
    ]
    starts = [
        ("input: must have", {"input": []}),
        ("input: must have", {"input": [{"text": " \n"}]}),
        ("input[1]: is empty", {"input": [*TEXT, {}]}),
        ("input: may have 100", {"input": TEXT * 101}),
        ("input: may have", {"input": [{"text": "x" * 2**20}]}),
        ("input[0].blob", {"input": [{"blob": {"media_type": "image/png", "data": b"text"}}]}),
        ("user: may not contain NUL", {"input": TEXT, "user": "a\0"}),
        ("request_id: may have", {"input": TEXT, "request_id": "r" * 300}),
        ("if_busy", {"input": TEXT, "if_busy": 9}),
        ("priority", {"input": TEXT, "priority": "INPUT_PRIORITY_NOW"}),
        ("max_cost_micros", {"input": TEXT, "max_cost_micros": -1}),
    ]
    cases = [
        *((naming, "CreateSession", {"agent": agent}) for naming, agent in agents),
        *((naming, "StartTurn", {"session_id": session.id, **fields}) for naming, fields in starts),
        ("labels", "CreateSession", {"labels": {f"k{n}": "" for n in range(65)}}),
        ("session_id: is required", "GetSession", {}),
        ("page_size", "ListSessions", {"page_size": -1}),
        ("cursor", "ListBillingEvents", {"cursor": "nonsense"}),
        ("group_by", "GetUsage", {"group_by": ["1; DROP TABLE ledger"]}),
        (
            "update_mask",
            "UpdateSession",
            {"session_id": session.id, "update_mask": {"paths": ["id"]}},
        ),
        ("limit.period", "SetLimit", {"limit": {"scope": 1, "meter": 1}}),
        ("limit.subject", "SetLimit", {"limit": {"scope": 3, "meter": 1, "period": 1}}),
    ]
    for naming, rpc, fields in cases:
        with refused("INVALID_ARGUMENT", naming):
            await app.call(rpc, **fields)
    with refused("RESOURCE_EXHAUSTED", "larger than max"):
        await session.start([Image(b"x" * 41 * 2**20)])
    with refused("INVALID_ARGUMENT", "account_id"):
        await app.as_admin("CreateAccount", account_id="../up")
    with refused("ALREADY_EXISTS", "acme"):
        await app.as_admin("CreateAccount", account_id="acme")
    assert await app.sql("SELECT FROM turns") == await app.sql("SELECT FROM artifacts") == []


async def test_an_account_is_refused_past_its_queue_streams_and_rate(deploy):
    app = await deploy(limits={"queued_turns": 2, "open_streams": 1})
    app.sim.script(Reply("slow", gate=Gate()))
    session = await app.session()
    for _ in range(3):
        await session.start("go")
    with refused("RESOURCE_EXHAUSTED", "2 turns queued"):
        await session.start("go")
    await anext(first := app.client.watch(session.id))
    with refused("RESOURCE_EXHAUSTED", "1 streams"):
        await anext(app.client.watch(session.id))
    await first.aclose()
    await app.reload(limits={"requests_per_second": 1})
    impatient = app.connect(app.client.key, retry_seconds=0)
    with refused("RESOURCE_EXHAUSTED", "requests a second"):
        for _ in range(1000):
            await app.call("GetAccount", impatient)
    assert (await app.call("GetAccount")).account.id == "acme"


async def test_update_session_replaces_only_what_its_mask_names(app):
    agent = pb.Agent(instructions="Keep me.", temperature=0.5)
    session = await app.client.create_session(agent=agent, labels={"a": "1"}, title="Old")
    mask = {"paths": ["agent.temperature", "agent.max_steps", "labels"]}
    changed = await app.call(
        "UpdateSession",
        session_id=session.id,
        agent={"max_steps": 3},
        labels={"b": "2"},
        update_mask=mask,
    )
    assert changed.session.agent == pb.Agent(instructions="Keep me.", max_steps=3)
    assert (dict(changed.session.labels), changed.session.title) == ({"b": "2"}, "Old")
    await app.call("UpdateSession", session_id=session.id, title="New")
    assert ((await session.get()).title, (await session.get()).agent) == (
        "New",
        changed.session.agent,
    )
