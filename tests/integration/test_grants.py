"""Grants that take effect, expire and are voided, and the statement that sums them up."""

import csv
import json
from datetime import UTC, datetime, timedelta

import pytest

from support.deployment import DOLLAR
from support.waiting import refused, seen, until
from turngate.client import pb
from turngate.testing import Call, Gate, Reply, Tokens

TOMORROW = datetime.now(UTC) + timedelta(days=1)


async def grant(app, micros, account_id="cus", **terms):
    return (
        await app.as_admin("GrantCredit", account_id=account_id, amount_micros=micros, **terms)
    ).grant


async def reach(app, grant, column="expire_time"):
    """As if that time had come."""
    await app.sql(
        f"""WITH moved AS (UPDATE grants SET {column} = now() WHERE id = $1 RETURNING account_id)
            UPDATE account_credit SET due_time = now() WHERE account_id = (TABLE moved)""",
        grant.id,
    )


async def spend(app, client, micros):
    app.sim.script(Reply("ok", usage=Tokens(micros)))
    await (await client.create_session()).run("go")
    return (await app.usage())[-1]


def draws(record):
    return [(draw.grant_id, draw.amount_micros) for draw in record.draws]


@pytest.fixture
async def without_sweep(deploy, monkeypatch):
    async def nothing(_):
        pass

    monkeypatch.setattr("turngate.activities.reconciler.reckon_due_credit", nothing)
    return await deploy()


async def test_grants_are_spent_by_priority_then_expiry_then_age_and_then_the_credit_line(app):
    client = await app.new_account("cus", 0, credit_line_micros=DOLLAR)
    older, newer = await grant(app, 10), await grant(app, 10)
    late = await grant(app, 10, expire_time=TOMORROW + timedelta(days=1))
    soon = await grant(app, 10, expire_time=TOMORROW)
    last, first = await grant(app, 10, priority=1), await grant(app, 10, priority=-1)
    assert draws(await spend(app, client, 4)) == [(first.id, 4)]
    assert [g.remaining_micros for g in await client.list_grants()] == [10, 10, 10, 10, 10, 6]
    record = await spend(app, client, 63)
    whole = [(each.id, 10) for each in (soon, late, older, newer, last)]
    assert draws(record) == [(first.id, 6), *whole, ("", 7)]
    assert draws(await spend(app, client, 1)) == [("", 1)]

    assert (await grant(app, 20)).remaining_micros == 12
    refund = {"account_id": "cus", "model_call_id": record.model_call_id, "reason": "sorry"}
    await app.as_admin("RefundCharge", amount_micros=20, **refund)
    assert draws(*await app.billing("charge_refunded")) == [("", 7), (last.id, 10), (newer.id, 3)]
    listed = await client.list_all(
        client.billing.ListGrants, pb.ListGrantsRequest(page_size=3), "grants"
    )
    assert [g.remaining_micros for g in listed] == [0, 3, 0, 0, 10, 0, 12, 7]


async def test_a_worker_starts_and_ends_the_grants_of_an_idle_account_on_time(app):
    await app.new_account("cus", 0)
    soon = datetime.now(UTC) + timedelta(seconds=0.5)
    given = await grant(app, 70, effective_time=TOMORROW, expire_time=TOMORROW + timedelta(days=1))
    assert (given.state, (await app.account("cus")).balance_micros) == ("scheduled", 0)
    await grant(app, 5, effective_time=soon)
    await reach(app, given, "effective_time")
    await until(lambda: app.sql("SELECT FROM accounts WHERE balance_micros = 75"))
    await reach(app, given)
    [expired] = await until(lambda: app.billing("credit_expired"))
    assert expired == pb.CreditExpired(grant_id=given.id, amount_micros=70, reason="expired")
    assert (await app.account("cus")).balance_micros == 5


async def test_expired_credit_is_not_held_though_the_sweep_is_late(without_sweep):
    app = without_sweep
    client = await app.new_account("cus", 1)
    given = await grant(app, DOLLAR, expire_time=TOMORROW)
    # The first call is admitted in time. Its worker then has the account's old figures.
    app.sim.script(
        Reply(["Wait."], [Call("effect", {"log": "/dev/null", "wait_for": str(app.folder / "go")})])
    )
    run = await (await client.create_session(tools=["effect"])).start("go")
    await seen(run, "tool_called")
    await reach(app, given)
    (app.folder / "go").touch()
    assert (
        "balance, which is short by $"
        in (await app.waiting(run, pb.WAIT_REASON_BUDGET, client)).wait_detail
    )
    assert (len(app.sim.requests), (await app.account("cus")).balance_micros) == (1, 1)


@pytest.mark.parametrize("end", ["expired", "voided"])
async def test_a_call_from_before_the_end_settles_against_the_grant_first(without_sweep, end):
    app = without_sweep
    client = await app.new_account("cus", 0)
    lasting = await grant(app, DOLLAR, priority=-1)
    given = await grant(app, DOLLAR, expire_time=TOMORROW)
    app.sim.script(Reply("One two", usage=Tokens(30), gate=(gate := Gate(1))))
    run = await (await client.create_session()).start("go")
    await seen(run, "text_delta")
    await (reach(app, given) if end == "expired" else app.admin.void_grant(given.id))
    assert draws(await spend(app, client, 5)) == [(lasting.id, 5)]
    account = await app.account("cus")
    assert (account.balance_micros, account.expiring_micros) == (2 * DOLLAR - 5, DOLLAR)
    with refused("FAILED_PRECONDITION", "free"):
        await app.as_admin("AdjustBalance", account_id="cus", amount_micros=-DOLLAR, reason="r")

    gate.open()
    await run.result()
    record = (await app.usage())[-1]
    assert draws(record) == [(given.id, 30)]
    await app.admin.void_grant(given.id)
    await app.as_admin(
        "RefundCharge", account_id="cus", model_call_id=record.model_call_id, reason="sorry"
    )
    assert [(e.amount_micros, e.reason) for e in await app.billing("credit_expired")] == [
        (DOLLAR - 30, end),
        (30, "refunded"),
    ]
    assert (await app.account("cus")).balance_micros == DOLLAR - 5


async def test_a_grant_is_checked_repeatable_and_its_accounts_own(app):
    await app.new_account("cus", 0)
    for times in (
        {"expire_time": datetime.now(UTC)},
        {"expire_time": datetime.max.replace(tzinfo=UTC)},
        {"effective_time": TOMORROW, "expire_time": TOMORROW},
    ):
        with refused("INVALID_ARGUMENT", "expire_time"):
            await grant(app, 5, **times)
    terms = {"effective_time": TOMORROW, "request_id": "invoice"}
    given = await grant(app, 5, **terms)
    assert given == await grant(app, 5, **terms)
    with refused("NOT_FOUND"):
        await app.as_admin("VoidGrant", account_id="acme", grant_id=given.id)
    with refused("PERMISSION_DENIED"):
        await app.client.void_grant(given.id)
    for read in (app.client.list_grants("cus"), app.client.get_statement(account_id="cus")):
        with refused("NOT_FOUND"):
            await read
    assert (await app.admin.void_grant(given.id)).remaining_micros == 0
    assert await app.billing(account_id="cus") == []


async def test_a_statement_adds_up_in_every_format(deploy):
    app = await deploy(tools={"lookup": {"price": 0.01}})
    await app.run(
        Reply(calls=[Call("lookup", {"key": "a"})], usage=Tokens(7)),
        Reply("ok", usage=Tokens(4)),
        tools=["lookup"],
    )
    call_id = (await app.usage())[1].model_call_id
    for command in (
        f"accounts refund acme {call_id} --dollars 0.004 --reason slow",
        "accounts adjust acme -1.5 --reason mistake",
        f"accounts grant acme 3 --expires {TOMORROW.isoformat()} --priority -2",
    ):
        assert (await app.cli(*command.split()))[0] == 0
    [_, promotion] = json.loads((await app.cli("grants", "list", "acme", "--format", "json"))[1])
    assert (promotion["priority"], promotion["remaining_micros"]) == (-2, 3 * DOLLAR)
    assert "voided" in (await app.cli("grants", "void", promotion["id"]))[1]

    # The first grant goes back to the last microsecond of the month before.
    month = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    await app.sql("ALTER TABLE ledger DISABLE TRIGGER ledger_is_append_only")
    before = month - timedelta(microseconds=1)
    await app.sql("UPDATE ledger SET time = $1 WHERE sequence = 1", before)
    expected = [
        ["opening balance", "", 0, 100 * DOLLAR],
        ["grants", "", 1, 3 * DOLLAR],
        ["model", "sim", 2, -11],
        ["tool", "lookup", 1, -10_000],
        ["refunds", "", 1, 4_000],
        ["adjustments", "", 1, -1_500_000],
        ["expiries", "", 1, -3 * DOLLAR],
        ["closing balance", "", 0, (await app.account()).balance_micros],
    ]
    assert sum(line[3] for line in expected[:-1]) == expected[-1][3]
    command = ["accounts", "statement", "acme", "--month", f"{month:%Y-%m}", "--format"]
    as_json, as_csv, table = [(await app.cli(*command, f))[1] for f in ("json", "csv", "table")]
    assert [list(row.values()) for row in json.loads(as_json)] == expected
    assert list(csv.reader(as_csv.splitlines(), quoting=csv.QUOTE_NONNUMERIC))[1:] == expected
    assert "-$0.010000" in table

    earlier = await app.client.get_statement(f"{before:%Y-%m}")
    assert (earlier.opening_balance_micros, earlier.closing_balance_micros) == (0, 100 * DOLLAR)
    with refused("INVALID_ARGUMENT", "2026-12"):
        await app.client.get_statement("2026-13")
