"""Every RPC and HTTP route, asked about an owner's things by each caller who is not the owner.

A new RPC or route fails here until it has a row.
"""

from types import SimpleNamespace
from typing import NamedTuple

import grpc
import pytest
from google.protobuf.json_format import MessageToJson

from support.deployment import DOLLAR, Deployment
from support.sandbox import shell
from support.tools import picture
from support.waiting import until
from turngate.api.http.server import ROUTES
from turngate.client import Image, pb
from turngate.contracts import limits
from turngate.testing import Call, Reply

# It is in all that the owner wrote, and no request has it.
PRIVATE = "xyzzy"
GO = [{"text": "go"}]
SAID = {"messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "go"}]}]}
SERVICES = {"TurnService": "turns", "BillingService": "billing", "AdminService": "admin"}
METHODS = {
    method.name: method
    for service in SERVICES
    for method in pb.DESCRIPTOR.pool.FindServiceByName(f"turngate.v1.{service}").methods
}
CODES = {200: "OK", 204: "OK", 400: "INVALID_ARGUMENT", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}


class Row(NamedTuple):
    scope: str
    # What another account's key gets. With `OK`, it has acted on its own account.
    for_stranger: str
    request: dict
    takes_tokens: bool = False


def hidden(scope="turns", /, *, takes_tokens=False, **request):
    return Row(scope, "NOT_FOUND", request, takes_tokens)


def own(**request):
    return Row("turns", "OK", request)


def admin(**request):
    return Row("admin", "PERMISSION_DENIED", request)


def table(the):
    """In the order in which the owner can make the requests: what deletes comes last."""
    session, turn, schedule = (
        {"session_id": the.session},
        {"turn_id": the.turn},
        {"schedule_id": the.schedule},
    )
    account, note = {"account_id": "acme"}, {"user": "ada", "name": "diet"}
    limit = {"scope": "LIMIT_SCOPE_TURN", "subject": the.turn, "meter": "LIMIT_METER_COST"}
    said = {"items": [{"type": "message", "role": "user", "content": "go"}]}
    return {
        "CreateSession": hidden(agent_name="reporter"),
        "ForkSession": hidden(**session),
        "GetSession": hidden(**session),
        "ListSessions": own(user="ada"),
        "UpdateSession": hidden(**session, title="New"),
        "StartTurn": hidden(**session, input=GO, takes_tokens=True),
        "GetTurn": hidden(**turn, takes_tokens=True),
        "ListTurns": hidden(**session),
        "ListHistory": hidden(**session, takes_tokens=True),
        "WatchEvents": hidden(**session, takes_tokens=True),
        "PollActions": own(tool_names=["refund"], claimant="one", only_repeat=True, request_id="r"),
        "ClaimAction": hidden(action_id=the.action, claimant="one"),
        "ResolveAction": hidden(action_id=the.action, answer="Yes.", takes_tokens=True),
        "PauseTurn": hidden(**turn),
        "ResumeTurn": hidden(**turn),
        "CompactSession": hidden(**session),
        "GetArtifact": hidden(artifact_id=the.artifact, takes_tokens=True),
        "ListFiles": hidden(**session),
        "GetFile": hidden(**session, path="kept"),
        "CreateSchedule": hidden(**session, cron="@yearly", input=GO),
        "GetSchedule": hidden(**schedule),
        "ListSchedules": own(),
        "PauseSchedule": hidden(**schedule),
        "ResumeSchedule": hidden(**schedule),
        "TriggerSchedule": hidden(**schedule),
        "ListModels": own(),
        "GetAgent": hidden(name="reporter"),
        "ListAgents": own(),
        "ListNotes": own(user="ada"),
        "ListCredentials": own(user="ada"),
        "CreateSessionToken": hidden(**session),
        "GetAccount": hidden("billing", **account),
        "ListGrants": hidden("billing", **account),
        "GetStatement": hidden("billing", **account),
        "ListBillingEvents": hidden("billing", **account),
        "WatchBillingEvents": hidden("billing", **account),
        "GetUsage": hidden("billing", **account),
        "SetLimit": hidden("billing", limit=limit | {"amount": DOLLAR}),
        "ListLimits": hidden("billing", **account),
        "DeleteLimit": hidden("billing", limit_id=the.limit),
        "CreateAccount": admin(account_id="new"),
        "UpdateAccount": admin(**account, terms={"markup_percent": "1"}),
        "ListAccounts": admin(),
        "CreateApiKey": admin(**account),
        "ListApiKeys": admin(**account),
        "RevokeApiKey": admin(key_id=the.key),
        "GrantCredit": admin(**account, amount_micros=DOLLAR),
        "AdjustBalance": admin(**account, amount_micros=1, reason="r"),
        "RefundCharge": admin(**account, model_call_id=the.call, reason="r"),
        "PutPlan": admin(plan={"name": "pro"}),
        "GetPlan": admin(name="pro"),
        "ListPlans": admin(),
        "VoidGrant": admin(**account, grant_id=the.grant),
        "ListSinks": admin(),
        "ReplaySink": admin(name="books"),
        ("GET", "/v1/models"): own(),
        ("GET", "/v1/models/{model:.+}"): own(),
        ("POST", "/v1/responses"): hidden(model="sim", input="go", conversation=the.conversation),
        ("GET", "/v1/responses/{response_id}"): hidden(),
        ("GET", "/v1/responses/{response_id}/input_items"): hidden(),
        ("POST", "/v1/responses/{response_id}/cancel"): hidden(),
        ("POST", "/v1/conversations"): own(),
        ("GET", "/v1/conversations/{conversation_id}"): hidden(),
        ("POST", "/v1/conversations/{conversation_id}"): hidden(metadata={"a": "b"}),
        ("POST", "/v1/conversations/{conversation_id}/items"): hidden(**said),
        ("GET", "/v1/conversations/{conversation_id}/items"): hidden(),
        ("GET", "/v1/conversations/{conversation_id}/items/{item_id}"): hidden(),
        ("GET", "/v1/ui/{session_id}/messages"): hidden(takes_tokens=True),
        ("GET", "/v1/ui/{session_id}/stream"): hidden(takes_tokens=True),
        ("POST", "/v1/ui/{session_id}/cancel"): hidden(takes_tokens=True),
        ("POST", "/v1/ui/{session_id}"): hidden(**SAID, takes_tokens=True),
        "CancelTurn": hidden(**turn, takes_tokens=True),
        ("DELETE", "/v1/conversations/{conversation_id}/items/{item_id}"): hidden(),
        ("DELETE", "/v1/responses/{response_id}"): hidden(),
        ("DELETE", "/v1/conversations/{conversation_id}"): hidden(),
        "DeleteSchedule": hidden(**schedule),
        "DeleteAgent": hidden(name="reporter"),
        "PutAgent": own(name="reporter", agent={}),
        "DeleteNote": hidden(**note),
        "PutNote": own(**note, text="New."),
        "DeleteCredential": hidden(user="ada", name="mail"),
        "PutCredential": own(user="ada", name="mail", secret="another secret"),
        "DeleteSession": hidden(**session),
        "GetErasure": hidden(user="bob"),
        "EraseUser": own(user="ada"),
    }


async def one_of_everything(app):
    client, http = app.client, app.http()
    await client.put_agent("reporter", pb.Agent(instructions=PRIVATE))
    await client.put_note("diet", PRIVATE, user="ada")
    await client.put_credential("mail", user="ada", secret=PRIVATE)
    await client.erase_user("bob")
    conversation = await http.ok("POST", "/conversations", {"metadata": {"about": PRIVATE}})
    response = await http.create(PRIVATE, conversation=conversation["id"])
    agent = pb.Agent(caller_tools=[{"name": "refund"}])
    session = await client.create_session(agent=agent, tools=["box"], user="ada", title=PRIVATE)
    app.sim.script(
        Reply(calls=[shell("touch kept")]), Reply(calls=[Call("refund", {"why": PRIVATE})])
    )
    run = await session.start([PRIVATE, Image(picture())], max_cost_micros=DOLLAR)
    turn = await app.waiting(run, pb.WAIT_REASON_ACTION)
    await until(lambda: app.has_no_activity(turn))
    return SimpleNamespace(
        session=session.id,
        turn=turn.id,
        action=turn.pending_actions[0].id,
        artifact=(await session.history())[0].user_message.input[1].artifact.id,
        schedule=(await client.create_schedule("@yearly", PRIVATE, session_id=session.id)).id,
        limit=(await app.call("ListLimits")).limits[0].id,
        key=(await app.as_admin("CreateApiKey", account_id="acme")).key_id,
        grant=(await client.list_grants())[0].id,
        call=(await app.usage())[0].model_call_id,
        conversation=conversation["id"],
        response=response["id"],
        item=response["output"][0]["id"],
    )


async def ask(app, the, key, route, request):
    """The answer's status, by gRPC's name for it, and its content."""
    if isinstance(route, tuple):
        method, path = route
        path = path.replace("{model:.+}", "sim").format(
            session_id=the.session,
            response_id=the.response,
            conversation_id=the.conversation,
            item_id=the.item,
        )
        body = request if method == "POST" else None
        async with app.http(key).open(method, path.removeprefix("/v1"), body) as answer:
            is_json = answer.content_type == "application/json"
            return CODES.get(answer.status, answer.status), await answer.text() if is_json else ""
    method = METHODS[route]
    stub = getattr(app.client, SERVICES[method.containing_service.name])
    message = getattr(pb, method.input_type.name)(**request)
    call = getattr(stub, route)(message, metadata=[("authorization", f"Bearer {key}")])
    try:
        return "OK", MessageToJson(await (call.read() if method.server_streaming else call))
    except grpc.aio.AioRpcError as error:
        return error.code().name, error.details()
    finally:
        call.cancel()


async def owners_rows(app):
    """What every table holds for the owner, but for the times and positions that background work sets."""
    tables = await app.sql(
        """SELECT table_name FROM information_schema.columns
           WHERE table_schema = current_schema AND column_name = 'account_id'"""
    )
    return {
        table: await app.sql(
            f"""SELECT to_jsonb(t) - 'check_time' - 'last_used_time' - 'position' FROM {table} t
                WHERE account_id = 'acme' ORDER BY 1"""
        )
        for (table,) in tables
    }


@pytest.fixture(scope="module")
async def owner(stack, tmp_path_factory):
    app = Deployment(stack, tmp_path_factory.mktemp("routes"))
    mail = {"function": "support.mail:mail", "credential": "user"}
    await app.start(sandboxes={"box": {}}, tools={"mail": mail})
    yield app, await one_of_everything(app)
    await app.close()


async def test_every_rpc_and_route_has_a_row(owner):
    assert table(owner[1]).keys() == METHODS.keys() | ROUTES.keys()


async def test_only_the_owner_reaches_the_owners_things(owner, monkeypatch):
    monkeypatch.setattr(limits, "TOKEN_REQUESTS_PER_SECOND", 10_000)
    app, the = owner
    stranger = await app.new_account("other", DOLLAR)
    # Of the owner's account, but for another session.
    token = await (await app.session()).create_token(user="ada", may_approve=True)
    without = {
        lacking: (await app.as_admin("CreateApiKey", account_id="acme", scopes=scopes)).secret
        for lacking, scopes in (("turns", ["billing"]), ("billing", ["turns"]), ("admin", []))
    }
    before, found, expected = await owners_rows(app), {}, {}
    for route, row in table(the).items():
        for who, key, status in (
            ("another account", stranger.key, row.for_stranger),
            ("a narrower key", without[row.scope], "PERMISSION_DENIED"),
            ("a token", token, "NOT_FOUND" if row.takes_tokens else "PERMISSION_DENIED"),
        ):
            found[route, who], content = await ask(app, the, key, route, row.request)
            expected[route, who] = status
            named = [name for name in vars(the).values() if name in content]
            assert PRIVATE not in content and not (status == "OK" and named), (route, who)
    assert found == expected
    assert await owners_rows(app) == before

    # The refusals mean something only if the rows name things that exist.
    for route, row in table(the).items():
        if row.for_stranger == "NOT_FOUND":
            status, content = await ask(app, the, app.client.key, route, row.request)
            assert status not in ("NOT_FOUND", "PERMISSION_DENIED"), (route, content)
