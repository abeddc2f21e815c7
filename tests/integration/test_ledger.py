"""The ledger, its feed, its sinks and its reports."""

import asyncio
import csv
import io
import json
from datetime import UTC, datetime

import asyncpg
import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_structured_event
from google.protobuf.json_format import ParseDict
from standardwebhooks import Webhook

from support.deployment import DOLLAR, uncommitted
from support.receiver import SECRET, Receiver
from support.waiting import refused, until
from turngate.billing import credit
from turngate.client import pb
from turngate.testing import Call, Reply, Tokens


@pytest.fixture
async def receiver(monkeypatch):
    monkeypatch.setenv("SINK_SECRET", SECRET)
    async with Receiver() as receiver:
        yield receiver


async def test_grants_adjustments_and_refunds_are_idempotent_and_bounded(app):
    await app.run(Reply("ok", usage=Tokens(100)))
    [record] = await app.usage()
    refund = {"account_id": "acme", "model_call_id": record.model_call_id, "reason": "goodwill"}
    moves = [
        ("GrantCredit", {"account_id": "acme", "amount_micros": 1000}),
        ("AdjustBalance", {"account_id": "acme", "amount_micros": -10, "reason": "a fee"}),
        ("RefundCharge", refund | {"amount_micros": 60}),
    ]
    for rpc, fields in moves:
        await asyncio.gather(*(app.as_admin(rpc, request_id="one", **fields) for _ in range(5)))
        with refused("ALREADY_EXISTS"):
            await app.as_admin(rpc, request_id="one", **fields | {"amount_micros": 1})
    with refused("FAILED_PRECONDITION", "40 micros"):
        await app.as_admin("RefundCharge", **refund, amount_micros=41)
    with refused("FAILED_PRECONDITION", "free"):
        await app.as_admin(
            "AdjustBalance", account_id="acme", amount_micros=-200 * DOLLAR, reason="all"
        )
    with refused("INVALID_ARGUMENT", "reason"):
        await app.as_admin("AdjustBalance", account_id="acme", amount_micros=1)
    assert (
        await app.as_admin("RefundCharge", **refund)
    ).account.balance_micros == 100 * DOLLAR + 990
    assert [(r.amount_micros, r.reason) for r in await app.billing("charge_refunded")] == [
        (60, "goodwill"),
        (40, "goodwill"),
    ]


async def test_the_schema_refuses_a_changed_ledger_and_an_overdrawn_balance(app):
    await app.billing()
    for statement in (
        "UPDATE ledger SET amount_micros = 1",
        "UPDATE ledger SET position = 9",
        "DELETE FROM ledger",
        "TRUNCATE ledger",
    ):
        with pytest.raises(asyncpg.RaiseError, match="append-only"):
            await app.sql(statement)
    with pytest.raises(asyncpg.CheckViolationError, match="never_overspent"):
        await app.sql("UPDATE accounts SET balance_micros = -1")


async def test_low_balance_is_recorded_each_time_the_threshold_is_crossed(app):
    await app.as_admin(
        "UpdateAccount", account_id="acme", terms={"low_balance_micros": 100 * DOLLAR - 150}
    )
    app.sim.respond = lambda request: Reply("ok", usage=Tokens(100))
    for _ in range(3):
        await app.run()
    await app.grant(200)
    await app.run()
    assert "".join(event.WhichOneof("kind")[0] for event in await app.billing()) == "cuulucul"


async def test_the_feed_never_skips_a_late_commit(app):
    await app.new_account("other", 0)
    watch = app.admin.watch_billing()
    first = await anext(watch)
    async with uncommitted(app.node.database, lambda draft: credit.grant(draft, "acme", 1, "")):
        await app.grant(2, "other")
        early = await app.as_admin("ListBillingEvents", cursor=first.next_cursor)
        assert early.events == (await anext(watch)).events
    late = await app.as_admin("ListBillingEvents", cursor=early.next_cursor)
    assert [[e.credit_granted.amount_micros for e in page.events] for page in (early, late)] == [
        [2],
        [1],
    ]
    assert late.events == (await anext(watch)).events
    await watch.aclose()
    with refused("INVALID_ARGUMENT", "cursor"):
        await app.call("ListBillingEvents", cursor=late.next_cursor)


async def test_a_sink_gets_signed_cloud_events_and_a_dead_one_delays_and_loses_nothing(
    deploy, receiver, monkeypatch
):
    monkeypatch.setenv("METER_TOKEN", "token")
    async with Receiver() as dead:
        dead.status = lambda event: 503
        app = await deploy(
            sinks={"meter": receiver.sink(bearer_token_env="METER_TOKEN"), "dead": dead.sink()}
        )
        await app.run(Reply("ok", usage=Tokens(7, 3)))
        stored = await app.billing()
        await until(lambda: len(receiver.events) == 2)
        sent = receiver.events[1]
        event = from_structured_event(HTTPMessage({}, json.dumps(sent).encode()))
        assert (event.get_id(), event.get_time()) == (stored[1].id, stored[1].time.ToDatetime(UTC))
        assert (sent["type"], sent["subject"], sent["source"]) == (
            "turngate.usage_recorded",
            "acme",
            "turngate",
        )
        assert ParseDict(sent["data"], pb.BillingEvent()) == stored[1]
        assert sent["data"]["usage_recorded"]["usage"]["cache_read_tokens"] == "0"
        assert (receiver.headers["content-type"], receiver.headers["authorization"]) == (
            "application/cloudevents+json",
            "Bearer token",
        )

        async def is_reported():
            meter, behind = (await app.as_admin("ListSinks")).sinks
            return meter.lag_seconds == 0 < behind.lag_seconds and stored[0].id in behind.last_error

        await until(is_reported)
        assert {event["id"] for event in dead.attempts} == {stored[0].id}
        dead.status = lambda event: 200
        await until(lambda: dead.events == receiver.events)


async def test_an_account_whose_events_keep_failing_holds_up_no_other(deploy, receiver):
    receiver.status = lambda event: 404 if event["subject"] == "acme" else 204
    app = await deploy(sinks={"books": receiver.sink()})
    await until(lambda: receiver.attempts)
    await app.new_account("other", 1)
    await until(lambda: receiver.accepted)
    receiver.status = lambda event: 204
    await until(lambda: app.sql("SELECT FROM sinks WHERE position = 2"))
    assert [event["subject"] for event in receiver.accepted] == ["other", "acme"]


async def test_a_refused_event_is_parked_visibly_and_a_replay_sends_it_again(deploy, receiver):
    receiver.status = lambda event: 422 if event["data"]["account_sequence"] == "2" else 204
    app = await deploy(sinks={"books": receiver.sink()})
    await app.grant(2)
    await app.grant(3)
    first, parked, last = await app.billing()
    # Until the cursor is stored, a replay would repeat the first event too.
    await until(lambda: app.sql("SELECT FROM sinks WHERE position = 3"))
    _, listing, _ = await app.cli("sinks", "list")
    assert "1 parked" in listing and f"{parked.id}: 422" in listing
    receiver.status = lambda event: 204
    status, _, _ = await app.cli("sinks", "replay", "books", "--since", parked.time.ToJsonString())
    assert status == 0
    await until(lambda: len(receiver.accepted) >= 4)
    assert [event["id"] for event in receiver.accepted] == [first.id, last.id, parked.id, last.id]
    assert (await app.as_admin("ListSinks")).sinks[0].parked_count == 0


async def test_pending_actions_and_endings_reach_a_webhook_without_content(deploy, receiver):
    app = await deploy(
        sinks={"backend": receiver.sink(topic="turns")}, retention={"notice_seconds": 0.001}
    )
    receiver.status = lambda event: 500
    app.sim.script(Reply(calls=[Call("ask_user", {"question": "A secret?"})]))
    run = await (await app.session("ask_user")).start("go")
    await until(lambda: receiver.attempts)
    await app.sweep()
    receiver.status = lambda event: 204
    [pending] = await until(lambda: receiver.events)
    assert (pending["type"], pending["data"]["action_kind"]) == (
        "turngate.action_pending",
        "question",
    )
    await app.call("ResolveAction", action_id=pending["data"]["action_id"], answer="A secret.")
    _, resolved, ended = await until(lambda: len(receiver.events) == 3 and receiver.events)
    assert (resolved["type"], resolved["data"]["outcome"]) == (
        "turngate.action_resolved",
        "answered",
    )
    assert (ended["type"], ended["data"]["turn_id"], ended["data"]["state"]) == (
        "turngate.turn_ended",
        run.turn.id,
        "completed",
    )
    assert "secret" not in json.dumps(receiver.events)
    await until(lambda: app.sql("SELECT FROM sinks WHERE position = 3"))
    await app.sweep()
    assert await app.sql("SELECT FROM notices") == []


async def test_a_session_that_a_sink_refuses_holds_up_no_other(deploy, receiver):
    app = await deploy(sinks={"backend": receiver.sink(topic="turns")})
    stuck, free = await app.session(), await app.session()
    receiver.status = lambda event: 500 if event["data"]["session_id"] == stuck.id else 204
    turns = [await session.run("go") for session in (stuck, stuck, free)]
    await until(lambda: receiver.accepted)
    assert turns[1].id not in str(receiver.attempts)
    receiver.status = lambda event: 204
    await until(lambda: len(receiver.events) == 3)
    assert [e["data"]["turn_id"] for e in receiver.events] == [turns[n].id for n in (2, 0, 1)]


async def test_during_a_rotation_either_secret_verifies_a_request(deploy, receiver, monkeypatch):
    monkeypatch.setenv("NEXT_SECRET", following := "whsec_" + "bmV4dCBzZWNyZXQh" * 2)
    await deploy(sinks={"books": receiver.sink(secret_env=["NEXT_SECRET", "SINK_SECRET"])})
    await until(lambda: receiver.accepted)
    assert Webhook(following).verify(receiver.body, dict(receiver.headers)) == receiver.accepted[0]


async def test_usage_adds_up_by_any_group_and_callers_text_stays_text(app):
    app.sim.respond = lambda request: Reply("ok", usage=Tokens(10, 2))
    formula = '=HYPERLINK("x"),\n[red]'
    for workspace, user in (("a", formula), ("a", "bob"), ("b", "bob")):
        await (await app.client.create_session(workspace=workspace)).run("go", user=user)
    totals, token = [], ""
    while not totals or token:
        page = await app.call("GetUsage", group_by=["user", "month"], page_size=1, page_token=token)
        totals, token = [*totals, *page.totals], page.next_page_token
    month = f"{datetime.now(UTC):%Y-%m}"
    assert [(dict(t.group), t.calls, t.charged_micros) for t in totals] == [
        ({"user": formula, "month": month}, 1, 20),
        ({"user": "bob", "month": month}, 2, 40),
    ]
    assert (
        await app.call("GetUsage", start_time={"seconds": 1}, end_time={"seconds": 2})
    ).totals == []
    runs = [
        app.cli("usage", "--by", "workspace,user", "--since", month, "--format", form)
        for form in ("csv", "json", "table")
    ]
    as_csv, as_json, table = [output for _, output, _ in await asyncio.gather(*runs)]
    assert [row["user"] for row in csv.DictReader(io.StringIO(as_csv))] == [
        f"'{formula}",
        "bob",
        "bob",
    ]
    assert [(row["user"], row["cost_micros"]) for row in json.loads(as_json)] == [
        (formula, 20),
        ("bob", 20),
        ("bob", 20),
    ]
    assert "$0.000020" in table and "[red]" in table


async def test_commands_manage_accounts_keys_grants_and_limits(app):
    async def ok(*arguments):
        status, output, errors = await app.cli(*arguments)
        assert status == 0, errors
        return output

    await ok("accounts", "create", "shop", "--markup-percent", "10", "--credit-line", "5")
    await ok("accounts", "grant", "shop", "12.50")
    assert "$12.250000" in await ok("accounts", "adjust", "shop", "-0.25", "--reason", "a fee")
    client = app.connect((await ok("keys", "create", "shop")).strip())
    await ok("limits", "set", "shop", "cost", "1.5", "--per", "day", "--user", "ada")
    [limit] = (await app.call("ListLimits", client)).limits
    assert (limit.amount, limit.subject, limit.set_by_admin) == (1_500_000, "ada", True)
    await ok("limits", "delete", "shop", limit.id)
    [key] = json.loads(await ok("keys", "list", "shop", "--format", "json"))
    await ok("keys", "revoke", key["id"])
    with refused("UNAUTHENTICATED"):
        await app.call("GetAccount", client)
    assert await app.cli("accounts", "grant", "nobody", "1") == (
        1,
        "",
        "turngate: account 'nobody' not found\n",
    )
    assert "six decimals" in (await app.cli("accounts", "grant", "shop", "1,50"))[2]
