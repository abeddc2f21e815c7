"""The one commit path: what it verifies, what counts as a conflict, and what as an outage."""

from dataclasses import replace
from types import SimpleNamespace

import asyncpg
import pytest

from turngate.billing import ledger
from turngate.client import pb
from turngate.contracts import telemetry
from turngate.contracts.errors import Outage
from turngate.contracts.history import Guidance
from turngate.db.commit import Committed, Conflict, commit
from turngate.db.fence import Fence
from turngate.db.queries import reconciling
from turngate.db.snapshots import lock_turn
from turngate.testing import Gate, Reply
from turngate.turns.drafts import decide

WRITTEN = """SELECT (SELECT count(*) FROM history), (SELECT count(*) FROM events),
    (SELECT count(*) FROM ledger), (SELECT balance_micros FROM accounts), (SELECT write_id FROM turns)"""
LIMIT = """WITH raised AS (UPDATE accounts SET limits_version = 1)
    INSERT INTO limits VALUES ('limit', 'acme', 'account', '', 'cost', 'day', false, 5)"""


@pytest.mark.parametrize(
    ("meanwhile", "outcome"),
    [
        ("UPDATE turns SET generation = generation + 1", Conflict),
        ("UPDATE turns SET state = 'queued'", Conflict),
        ("UPDATE sessions SET version = version + 1", Conflict),
        ("UPDATE sessions SET last_sequence = last_sequence + 1", Conflict),
        ("UPDATE accounts SET balance_micros = balance_micros / 2", Conflict),
        ("UPDATE accounts SET held_micros = balance_micros / 2", Conflict),
        ("UPDATE accounts SET low_balance_micros = balance_micros - 1", Conflict),
        ("UPDATE accounts SET max_concurrent_calls = 1", Conflict),
        ("UPDATE accounts SET contended_until = 'infinity'", Conflict),
        ("UPDATE account_credit SET due_time = now()", Conflict),
        ("UPDATE account_credit SET first_grant_id = 'another'", Conflict),
        ("UPDATE account_credit SET floor_micros = 1", Conflict),
        ("UPDATE account_credit SET expiring_micros = 1", Conflict),
        (LIMIT, Conflict),
        ("UPDATE accounts SET balance_micros = balance_micros - 9, held_micros = 9", Committed),
        ("UPDATE turns SET check_time = now()", Committed),
    ],
)
async def test_a_commit_writes_all_or_nothing_as_what_it_rested_on_still_holds(
    deploy, meanwhile, outcome
):
    app = await deploy(worker=False)
    app.allows_breaches = True
    turn_id = (await (await app.session()).start("go")).turn.id
    await app.sql("UPDATE turns SET state = 'running'")
    async with app.node.database.begin() as connection:
        cached = replace(await lock_turn(connection, turn_id), is_locked=False)

    def decision(draft):
        turn = draft.turn(turn_id)
        turn.row = turn.row._replace(write_id=1)
        turn.append(Guidance("text"))
        turn.emit(pb.Event(context_measured={}))
        ledger.post(draft, "acme", pb.BillingEvent(balance_adjusted={}), -5)

    await app.sql(meanwhile)
    [before] = await app.sql(WRITTEN)
    changes = decide(cached, decision).changes
    assert type(await commit(app.node.pool, cached, changes, Fence(turn_id, 0))) is outcome
    [after] = await app.sql(WRITTEN)
    assert [new != old for new, old in zip(after, before, strict=True)] == [
        outcome is Committed
    ] * 5


@pytest.mark.parametrize(("by", "expected"), [("the reconciler", 0), ("a caller", 1)])
async def test_only_a_real_change_counts_as_a_conflict(app, monkeypatch, by, expected):
    conflicts = []
    monkeypatch.setattr(telemetry, "conflicts", SimpleNamespace(add=conflicts.append))
    # Without text, no commit of deltas races with the step's.
    app.sim.script(Reply(finish="refusal", gate=(gate := Gate())))
    session = await app.session()
    run = await session.start("go")
    await gate.reached()
    if by == "the reconciler":
        await reconciling.check_now(app.node.pool, run.turn.id)
        await reconciling.take_due_turns(app.node.pool)
    else:
        await app.call("UpdateSession", session_id=session.id, title="New")
    gate.open()
    await run.wait()
    assert len(conflicts) == expected


@pytest.mark.parametrize(("micros", "terms"), [(10**8, {"max_concurrent_calls": 1}), (12_000, {})])
async def test_a_turn_does_not_conflict_with_its_own_hold(app, monkeypatch, micros, terms):
    conflicts = []
    monkeypatch.setattr(telemetry, "conflicts", SimpleNamespace(add=conflicts.append))
    app.sim.script(Reply(finish="refusal"))
    session = await app.session(client=await app.new_account("small", micros, **terms))
    turn = await (await session.start("go")).wait()
    assert (turn.state, conflicts) == (pb.TURN_STATE_COMPLETED, [])


async def test_a_commit_without_a_fence_notices_a_wake(deploy):
    app = await deploy(worker=False)
    turn_id = (await (await app.session()).start("go")).turn.id
    async with app.node.database.begin() as connection:
        cached = replace(await lock_turn(connection, turn_id), is_locked=False)
    changes = decide(cached, lambda draft: draft.turn(turn_id).wake()).changes
    await app.sql("UPDATE turns SET wake = wake + 1")
    assert await commit(app.node.pool, cached, changes) == Conflict()


async def test_a_lost_connection_is_an_outage_and_a_misused_one_is_not(app):
    pool = app.node.pool
    async with pool.acquire() as returned:
        with pytest.raises(asyncpg.InterfaceError, match="expects 1 argument"):
            await returned.fetch("SELECT $1::int")
    with pytest.raises(asyncpg.InterfaceError, match="released"):
        await returned.fetch("SELECT 1")
    async with pool.acquire() as lost:
        for query in ("SELECT pg_terminate_backend(pg_backend_pid())", "SELECT 1"):
            with pytest.raises(Outage):
                await lost.fetch(query)
    with pytest.raises(FileNotFoundError):
        async with app.node.database.begin():
            raise FileNotFoundError


async def test_a_missing_file_fails_its_turn_and_is_not_retried_as_an_outage(
    app, monkeypatch, logs
):
    monkeypatch.setattr(
        "turngate.rules.prompts.build", lambda *_: (app.folder / "missing").read_text()
    )
    assert (await app.run()).failure.code == "internal_error"
    assert "Postgres is unavailable" not in [record["event"] for record in logs]
    logs.clear()
