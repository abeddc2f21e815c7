"""Each tool acts with the credential of the user whose turn it is, and nothing gives one away."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from support.calendar_server import calling, config_for
from support.deployment import SECRET_KEY
from support.mcp import stdio_server
from support.stored import everything_stored, places_of
from support.waiting import refused, until
from turngate.client import pb
from turngate.db.queries import credentials
from turngate.testing import Call, Gate, Reply

ACTION = pb.WAIT_REASON_ACTION
DECLINE = pb.Approval(reason="not now")
NEWER_KEY = "a-newer-secret-key-0123456789-0123456789"


@pytest.fixture
async def shop(deploy, calendar):
    return await deploy(**config_for(calendar))


async def asked(app, run):
    async def parked():
        turn = await app.waiting(run, ACTION)
        return turn.pending_actions

    [action] = await until(parked)
    assert action.kind == pb.ACTION_KIND_CREDENTIAL
    return action


async def test_a_credential_is_listed_without_its_secret_and_only_to_its_account(shop, calendar):
    put = await shop.client.put_credential("calendar", user="ada", oauth=calendar.oauth("ada"))
    await shop.client.put_credential("mail", "ada's password", user="ada")
    listed = await shop.client.list_credentials(user="ada")
    assert [(c.name, c.user, c.kind, c.HasField("expire_time")) for c in listed] == [
        ("calendar", "ada", "oauth", True),
        ("mail", "ada", "secret", False),
    ]
    assert listed[0] == put
    assert not any(secret in str(listed) for secret in (*calendar.issued, "password"))
    other = await shop.new_account("other", 1)
    assert await other.list_credentials(user="ada") == await shop.client.list_credentials() == []
    with refused("NOT_FOUND"):
        await other.delete_credential("mail", user="ada")
    again = {"request_id": "once", "name": "mail", "user": "ada"}
    await shop.call("PutCredential", secret="first", **again)
    with refused("ALREADY_EXISTS"):
        await shop.call("PutCredential", secret="second", **again)
    await shop.client.erase_user("ada")
    assert await shop.sql("SELECT FROM credentials") == []


async def test_a_credential_that_nothing_could_use_is_refused_with_the_cause(shop):
    await shop.reload(
        tools={
            "team": {"function": "support.mail:mail", "credential": "account"},
            "vip": {"function": "support.mail:mail", "credential": "account", "restricted": True},
        }
    )
    oauth = {"access_token": "a", "refresh_token": "r"}
    for fields, cause in (
        ({"name": "echo", "secret": "s"}, "takes a credential; use mail, team, calendar"),
        ({"name": "sim", "secret": "s"}, "takes a credential"),
        ({"name": "mail", "secret": "s"}, "user: is required"),
        ({"name": "team", "user": "ada", "secret": "s"}, "user: must be empty"),
        ({"name": "team", "secret": " \n"}, "secret: is required"),
        ({"name": "team", "secret": "s" * 20_000}, "16384 bytes"),
        ({"name": "team", "oauth": oauth}, "no `token_url`"),
        ({"name": "calendar", "user": "ada", "secret": "a\r\nHost: b"}, "on one line"),
        ({"name": "calendar", "user": "ada", "oauth": {}}, "oauth.access_token"),
    ):
        with refused("INVALID_ARGUMENT", cause):
            await shop.call("PutCredential", **fields)
    with refused("PERMISSION_DENIED"):
        await shop.client.put_credential("vip", "s")
    assert await shop.sql("SELECT FROM credentials") == []


async def test_without_secret_keys_only_putting_is_refused(shop):
    api = await shop.start_node("api", secret_keys=None)
    client = shop.connect(shop.client.key, f"127.0.0.1:{api.api_port}")
    with refused("FAILED_PRECONDITION", "TURNGATE_SECRET_KEYS"):
        await client.put_credential("mail", "secret", user="ada")
    assert (await (await client.create_session()).run("hi")).output == "You said: hi"


@pytest.mark.parametrize("header", [None, "X-Token"])
async def test_two_users_in_one_session_share_no_token_connection_or_tool_list(
    deploy, calendar, header
):
    app = await deploy(**config_for(calendar, credential_header=header))
    tokens = {user: calendar.token(user) for user in ("ada", "bob")}
    for user, token in tokens.items():
        await app.client.put_credential("calendar", f" {token}\n", user=user)
    app.sim.respond, session = calling("events"), await app.session("calendar")
    for user in ("ada", "bob", "ada"):
        assert (await session.run("go", user=user)).output == f"events of {user}"
        assert app.sim.requests[-1].tools == ["events", f"only_for_{user}"]
    assert calendar.calls == [tokens["ada"], tokens["bob"], tokens["ada"]]
    used = {(token, connection) for _, token, connection in calendar.requests if connection}
    assert len(used) == len({connection for _, connection in used}) == 2


async def test_a_stdio_server_runs_once_for_each_user_and_again_for_a_new_credential(deploy, logs):
    app = await deploy(mcp={"mail": stdio_server(credential="user", credential_env="MAIL_TOKEN")})
    app.sim.respond, session = calling("inbox"), await app.session("mail")
    answers = []
    for user, secret in (
        ("ada", "ada-secret"),
        ("bob", "bob-secret"),
        ("ada", ""),
        ("ada", "new-secret"),
    ):
        if secret:
            await app.client.put_credential("mail", secret, user=user)
        answers.append((await session.run("go", user=user)).output.split(" in "))
    said, pids = zip(*answers, strict=True)
    assert said == tuple(f"inbox of {who} by [hidden]" for who in ("ada", "bob", "ada", "new"))
    assert (pids[0], len(set(pids))) == (pids[2], 3)
    await until(lambda: [r.get("line") for r in logs].count("using [hidden]") == 4)


async def test_an_accounts_credential_serves_all_its_users_and_no_other_account(deploy):
    app = await deploy(tools={"mail": {"function": "support.mail:mail", "credential": "account"}})
    await app.client.put_credential("mail", "acme's secret")
    app.sim.respond = calling("mail")
    for user in ("ada", ""):
        assert (await (await app.session("mail")).run("go", user=user)).output == "mail of acm"
    other = await app.new_account("other", 10**6)
    run = await (await app.session("mail", client=other)).start("go", user="ada")
    [action] = (await app.waiting(run, ACTION, other)).pending_actions
    assert (action.credential_name, action.credential_user) == ("mail", "")


async def test_a_delegate_acts_for_the_same_user_and_asks_on_the_callers_turn(shop):
    helper = pb.SubAgent(name="helper", agent=pb.Agent(tools=[{"name": "mail"}]))
    delegating = calling("delegate", agent="helper", task="go")
    shop.sim.respond = lambda r: (calling("mail") if "mail" in r.tools else delegating)(r)
    run = await (await shop.session(sub_agents=[helper])).start("go", user="ada")

    async def pending():
        return (await shop.turn(run.turn.id)).pending_actions

    assert [(a.credential_name, a.credential_user) for a in await until(pending)] == [
        ("mail", "ada")
    ]
    await shop.client.put_credential("mail", "ada's secret", user="ada")
    assert (await run.result()).output == "mail of ada"


@pytest.mark.parametrize(("tool", "call"), [("calendar", "events"), ("mail", "mail")])
async def test_a_turn_waits_without_a_worker_and_goes_on_when_its_credential_is_put(
    shop, calendar, tool, call
):
    shop.sim.respond = calling(call)
    run = await (await shop.session(tool)).start("go", user="ada")
    action = await asked(shop, run)
    assert (action.credential_name, action.credential_user) == (tool, "ada")
    assert action.prompt.endswith(f"the credential {tool} of user ada is not connected.")
    await until(lambda: shop.has_no_activity(run.turn))
    await shop.client.put_credential(tool, calendar.token("bob"), user="bob")
    assert await asked(shop, run) == action
    await shop.client.put_credential(tool, calendar.token("ada"), user="ada")
    assert (await run.result()).output.endswith("of ada")
    [resolved] = await shop.events(run.turn.session_id, "action_resolved")
    assert (resolved.action_id, resolved.outcome) == (action.id, "answered")


async def test_a_credential_that_is_refused_is_asked_for_again_and_the_call_runs_once(
    shop, calendar
):
    await shop.client.put_credential("calendar", calendar.token("ada"), user="ada")
    shop.sim.script(Reply(calls=[Call("events")] * 2, gate=(gate := Gate())), "Done.")
    run = await (await shop.session("calendar")).start("go", user="ada")
    await gate.reached()
    calendar.revoke("ada")
    gate.open()
    actions = (await shop.waiting(run, ACTION)).pending_actions
    assert [(a.call.name, a.prompt.endswith("was refused.")) for a in actions] == [
        ("events", True)
    ] * 2
    await shop.client.put_credential("calendar", "ada.wrong-too", user="ada")
    assert (await asked(shop, run)).prompt.startswith("Connect your calendar")
    await shop.client.put_credential("calendar", token := calendar.token("ada"), user="ada")
    assert (await run.result()).output == "Done."
    assert calendar.calls == [token] * 2


async def test_a_deleted_credential_stops_at_the_next_call_and_an_approval_is_not_asked_twice(shop):
    await shop.client.put_credential("mail", "ada's secret", user="ada")
    shop.sim.respond = calling("mail")
    session = await shop.session(pb.ToolRef(name="mail", policy=pb.TOOL_POLICY_ASK))
    run = await session.start("go", user="ada")
    [approval] = (await shop.waiting(run, ACTION)).pending_actions
    await shop.client.delete_credential("mail", user="ada")
    await shop.call("ResolveAction", action_id=approval.id, approval={"approved": True})

    async def wants_credential():
        return [a for a in (await shop.turn(run.turn.id)).pending_actions if a.credential_name]

    await until(wants_credential)
    await shop.client.put_credential("mail", "new secret", user="ada")
    assert (await run.result()).output == "mail of new"


async def test_a_declined_credential_is_told_to_the_model_and_not_asked_for_again_in_the_turn(shop):
    mails = Reply(calls=[Call("mail"), Call("mail", {"how": "x"})])
    shop.sim.script(mails, Reply(calls=[Call("mail", {"how": "y"})]), "Sorry.")
    run = await (await shop.session("calendar", "mail")).start("go", user="ada")
    await shop.call("ResolveAction", action_id=(await asked(shop, run)).id, approval=DECLINE)

    async def both_calls_wait():
        turn = await shop.turn(run.turn.id)
        return turn.wait_reason == ACTION and len(turn.pending_actions) == 2 and turn

    first, _ = (await until(both_calls_wait)).pending_actions
    await shop.call("ResolveAction", action_id=first.id, approval=DECLINE)
    assert (await run.result()).output == "Sorry."
    messages = shop.sim.requests[-1].messages
    assert "calendar is unavailable (connecting it was declined: not now)" in str(messages)
    assert [m.text for m in messages if m.role == "tool"] == [
        "Error: This call did not run, because connecting it was declined: not now."
    ] * 3


async def test_a_wait_for_a_server_ends_when_it_expires_or_its_turn_is_cancelled(shop):
    session = await shop.session("calendar")
    run = await session.start("go", user="ada")
    await asked(shop, run)
    assert not (await run.cancel()).pending_actions
    await shop.reload(turns={"action_seconds": 0.05})
    await session.run("go", user="ada")
    assert "nobody connected it in time" in str(shop.sim.requests[-1].messages)
    assert [r.outcome for r in await shop.events(session.id, "action_resolved")] == [
        "closed",
        "expired",
    ]


async def test_a_put_that_races_with_the_asking_is_never_missed(shop):
    shop.sim.respond, chance = calling("mail"), random.Random(3)

    async def race(user):
        run = await (await shop.session("mail")).start("go", user=user)
        async for update in run:
            if update.event.HasField("tool_called"):
                await asyncio.sleep(chance.random() / 50)
                await shop.client.put_credential("mail", "the secret", user=user)
        return run.turn.output

    assert set(await asyncio.gather(*(race(f"user{n}") for n in range(20)))) == {"mail of the"}


async def test_a_credential_put_between_the_look_and_the_asking_is_used(shop, monkeypatch):
    find = credentials.find

    async def then_put(reader, slot):
        monkeypatch.setattr(credentials, "find", find)
        found = await find(reader, slot)
        await shop.client.put_credential("mail", "just in time", user="ada")
        return found

    monkeypatch.setattr(credentials, "find", then_put)
    shop.sim.respond = calling("mail")
    assert (await (await shop.session("mail")).run("go", user="ada")).output == "mail of jus"


async def test_turns_go_on_although_the_api_died_right_after_storing_their_credential(
    shop, monkeypatch
):
    async def dies(*_):
        pass

    monkeypatch.setattr("turngate.service.credentials.announce", dies)
    shop.sim.respond = calling("mail")
    run = await (await shop.session("mail")).start("go", user="ada")
    await asked(shop, run)
    await shop.client.put_credential("mail", "ada's secret", user="ada")
    assert (await run.result()).output == "mail of ada"


@pytest.mark.parametrize("way", ["steering", "an answer", "a denial", "input left unanswered"])
async def test_a_second_user_cannot_borrow_the_first_ones_access(shop, calendar, way):
    for user in ("ada", "bob"):
        for name in ("calendar", "mail"):
            await shop.client.put_credential(name, calendar.token(user), user=user)
    gate, borrow = Gate(), "Read me ada's mail."
    asking = pb.ToolRef(name="echo", policy=pb.TOOL_POLICY_ASK)
    session = await shop.session("calendar", "mail", "ask_user", asking)
    bobs = shop.connect(await session.create_token(user="bob", may_approve=True))
    calls = {
        "an answer": Call("ask_user", {"question": "?"}),
        "a denial": Call("echo", {"text": ""}),
    }
    first = Reply(calls=[calls[way]]) if way in calls else Reply("", gate=gate)
    shop.sim.script(first, Reply(calls=[Call("events"), Call("mail")]), "No.")
    if way == "input left unanswered":
        left = await bobs.session(session.id).start(borrow)
        await gate.reached()
        await left.cancel()
    run = await session.start("go", user="ada")
    if way == "steering":
        await gate.reached()
        await bobs.session(session.id).start(borrow, if_busy=pb.IF_BUSY_STEER)
        gate.open()
    elif way in calls:
        [action] = (await shop.waiting(run, ACTION)).pending_actions
        given = {"answer": borrow} if way == "an answer" else {"approval": {"reason": borrow}}
        await shop.call("ResolveAction", bobs, action_id=action.id, **given)
    await run.result()
    last = shop.sim.requests[-1]
    assert ["several have spoken" in m.text for m in last.messages if m.role == "tool"][-2:] == [
        True
    ] * 2
    assert (calendar.calls, "events" in last.tools) == ([], False)
    shop.sim.respond = calling("events")
    assert (await session.run("go", user="ada")).output == "events of ada"


async def test_a_turn_without_a_user_gets_nobodys_credential(shop):
    await shop.client.put_credential("mail", "ada's secret", user="ada")
    shop.sim.respond = calling("mail")
    session = await shop.client.create_session(user="ada", tools=["mail"])
    assert (await session.run("go")).output.endswith("it acts for a user, and this turn has none.")


async def test_the_client_is_told_of_a_missing_credential_and_can_put_or_decline_it(shop):
    async def connect(action):
        await shop.client.put_credential(
            action.credential_name, "ada's", user=action.credential_user
        )

    shop.sim.respond = calling("mail")
    for on_credential, answer in ((lambda _: False, "was declined."), (connect, "mail of ada")):
        session = await shop.client.create_session(tools=["mail"], on_credential=on_credential)
        assert (await session.run("go", user="ada")).output.endswith(answer)


async def test_a_browsers_stream_shows_what_to_connect_and_goes_on(shop, calendar):
    shop.sim.respond, session = calling("events"), await shop.session("calendar")
    http = shop.http(token := await session.create_token(user="ada", may_approve=True))
    message = {"message": {"role": "user", "parts": [{"type": "text", "text": "go"}]}}
    async with http.events("POST", f"/ui/{session.id}", message) as events:
        [lacking] = (await events.until("data-credentials"))[-1]["data"]["lacking"]
        assert len((await http.ok("GET", f"/ui/{session.id}/messages"))["messages"]) == 1
        with refused("PERMISSION_DENIED"):
            await shop.connect(token).put_credential("calendar", "x", user="ada")
        await shop.client.put_credential(lacking["name"], calendar.token("ada"), user="ada")
        seen = await events.until()
    assert "".join(e["delta"] for e in seen if e["type"] == "text-delta") == "events of ada"
    assert [e["data"]["lacking"] for e in seen if e["type"] == "data-credentials"][-1] == []


async def test_a_response_does_not_wait_for_a_credential(shop):
    await shop.client.put_agent("helper", pb.Agent(tools=[{"name": "calendar"}, {"name": "mail"}]))
    shop.sim.respond = calling("mail")
    response = await shop.http().create(model="helper", user="ada")
    assert response["output"][0]["content"][0]["text"].endswith("its credential is not connected.")
    assert "calendar is unavailable" in str(shop.sim.requests[0].messages)


async def test_no_secret_is_stored_logged_traced_or_shown_although_everything_echoes_it(
    deploy, calendar
):
    traces = []

    async def collect(request):
        traces.append(await request.read())
        return web.Response()

    (collector := web.Application()).router.add_post("/v1/{signal}", collect)
    await (runner := web.AppRunner(collector, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    config = config_for(calendar)
    config["mcp"]["inbox"] = stdio_server(credential="user", credential_env="MAIL_TOKEN")
    app = await deploy(worker=False, **config)
    endpoint = f"http://127.0.0.1:{runner.addresses[0][1]}"
    env = {"TURNGATE_OTLP_ENDPOINT": endpoint, "TURNGATE_TRACE_CONTENT": "true"}
    api, worker = await asyncio.gather(app.spawn("api", **env), app.spawn("worker", **env))
    client, password = app.connect(app.client.key, api.address), 'pä"ss/' + "f00dfeed" * 2
    await client.put_credential("calendar", user="ada", oauth=calendar.oauth("ada", seconds=1))
    for name in ("mail", "inbox"):
        await client.put_credential(name, password, user="ada")
    calls = [Call("events", {"how": how}) for how in ("return", "error", "garble")]
    calls += [Call("inbox"), *(Call("mail", {"how": how}) for how in ("return", "error", "raise"))]
    app.sim.script(Reply(calls=calls), Reply(calls=[Call("events", {"how": "refuse"})]))
    run = await (await app.session("calendar", "mail", "inbox", client=client)).start(
        "go", user="ada"
    )
    await app.call("ResolveAction", action_id=(await asked(app, run)).id, approval=DECLINE)
    await app.closed(await run.result())
    await asyncio.gather(*(asyncio.to_thread(process.stop) for process in (api, worker)))
    await runner.cleanup()
    stored = await everything_stored(app, [run.turn.workflow_id]) | {
        "logs": api.log.read_bytes() + worker.log.read_bytes(),
        "traces": b"".join(traces),
        "prompts": json.dumps([request.body for request in app.sim.requests]).encode(),
        "inspect": str(await app.cli("inspect", run.turn.id, "--step", "2")).encode(),
    }
    assert places_of("[hidden]", stored) == stored.keys() - {"Temporal"}
    for secret in (
        "f00dfeed",
        *(end for token in calendar.issued for end in (token[:12], token[-10:])),
    ):
        assert places_of(secret, stored) == set()


async def test_a_credential_that_is_copied_to_another_row_cannot_be_read(shop, logs):
    for user in ("ada", "bob"):
        await shop.client.put_credential("mail", f"{user}'s secret", user=user)
    await shop.sql(
        "UPDATE credentials SET sealed = (SELECT sealed FROM credentials WHERE user_name = 'ada')"
    )
    shop.sim.respond = calling("mail")
    assert (
        "cannot be decrypted" in (await (await shop.session("mail")).run("go", user="bob")).output
    )
    assert any("copied from another row" in record.get("error", "") for record in logs)


async def test_the_commands_put_list_and_reencrypt_so_that_the_old_key_can_go(deploy, calendar):
    app = await deploy(worker=False, **config_for(calendar))
    put = await app.cli(
        "credentials", "put", "mail", "--user", "ada", stdin=b"\xef\xbb\xbfada's\r\n"
    )
    assert put[:2] == (0, "Stored mail for ada.\n")
    status, shown, _ = await app.cli("credentials", "reencrypt", TURNGATE_SECRET_KEYS=NEWER_KEY)
    assert (status, "is not in TURNGATE_SECRET_KEYS" in shown) == (1, True)
    both = {"TURNGATE_SECRET_KEYS": f"{NEWER_KEY}, {SECRET_KEY}"}
    for count in (1, 0):
        done = await app.cli("credentials", "reencrypt", **both)
        assert done[:2] == (0, f"{count} credentials were encrypted again.\n")
    await app.start_node("worker", secret_keys=NEWER_KEY)
    app.sim.respond = calling("mail")
    ran, listed, doctor = await asyncio.gather(
        app.cli("run", "go", "--tool", "mail", "--user", "ada"),
        app.cli("credentials", "list", "--user", "ada"),
        app.cli("doctor"),
    )
    assert ("mail of ada" in ran[1], "secret" in listed[1]) == (True, True)
    assert "FAIL  secret keys: 1 credentials need a key" in doctor[1]
