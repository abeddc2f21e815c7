"""Notes, titles, deletion and retention."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest

from support.tools import picture
from support.waiting import refused, seen, until
from turngate.artifacts.bucket import key_of
from turngate.client import Image, pb
from turngate.contracts import limits
from turngate.contracts.errors import Outage
from turngate.db.database import Database
from turngate.testing import Call, Fault, Gate, Reply, Tokens
from turngate.turns import claimed

MEMORY = [{"name": "memory_read"}, {"name": "memory_write"}]


async def use_memory(app, tool, arguments, client=None, **session):
    app.sim.script(Reply(calls=[Call(f"memory_{tool}", arguments)], usage=Tokens()))
    made = await app.call(
        "CreateSession", client, agent={"tools": MEMORY}, **{"workspace": "team"} | session
    )
    await (client or app.client).session(made.session.id).run("go")
    result = app.sim.requests[-1].last.text
    return json.loads(result) if tool == "read" else result


async def test_notes_outlive_sessions_within_a_workspace_and_can_be_muted(app):
    for name in ("plan", "secret"):
        assert await use_memory(app, "write", {"name": name, "text": f"the {name}"}) == "Saved."
    assert await use_memory(app, "read", {}) == {"notes": ["plan", "secret"]}
    assert await use_memory(app, "read", {}, workspace="elsewhere") == {"notes": []}
    assert await use_memory(app, "read", {}, await app.new_account("other", 10**6)) == {"notes": []}
    assert await use_memory(app, "read", {}, muted_notes=["secret"]) == {"notes": ["plan"]}
    assert await use_memory(
        app, "read", {"names": ["secret", "plan", "none"]}, muted_notes=["secret"]
    ) == {
        "secret": {"error": "muted in this session"},
        "plan": {"text": "the plan"},
        "none": {"error": "no such note"},
    }
    assert "muted" in await use_memory(
        app, "write", {"name": "secret", "text": ""}, muted_notes=["secret"]
    )


async def test_notes_are_bounded(app, monkeypatch):
    monkeypatch.setattr(limits, "NOTES", 1)
    assert "bytes at most" in await use_memory(app, "write", {"name": "a", "text": "x" * 20_000})
    writes = [("a", "1"), ("a", "2"), ("b", "1"), ("a", ""), ("b", "1")]
    said = [await use_memory(app, "write", {"name": name, "text": text}) for name, text in writes]
    assert [text.split()[0] for text in said] == [
        "Saved.",
        "Saved.",
        "Error:",
        "Deleted.",
        "Saved.",
    ]


async def titled(app, reply):
    app.sim.respond = lambda request: (
        reply if "title" in request.instructions else Reply("An answer", delay=0.02)
    )
    session = await app.client.create_session(generate_title=True)
    assert (await session.run("Plan my trip")).output == "An answer"
    return session


async def title_records(app, count):
    return await until(
        lambda: app.sql(
            "SELECT FROM model_calls WHERE terms->>'purpose' = 'title' HAVING count(settle_time) = $1",
            count,
        )
    )


async def test_a_title_is_billed_and_never_delays_or_fails_its_turn_or_replaces_the_callers(app):
    session = await titled(app, Reply('"A trip"\n', gate=(gate := Gate())))
    gate.open()
    await title_records(app, 1)
    await session.run("More")
    assert ((await session.get()).title, len(await app.events(session.id, "title_generated"))) == (
        "A trip",
        1,
    )
    assert [(r.purpose, r.charged_micros > 0) for r in await app.usage()] == [
        ("step", True),
        ("title", True),
        ("step", True),
    ]
    session = await titled(app, Reply("Theirs", gate=(gate := Gate())))
    await app.call("UpdateSession", session_id=session.id, title="Mine")
    gate.open()
    await title_records(app, 2)
    assert (await session.get()).title == "Mine"
    session = await titled(app, Fault("server_error"))
    await title_records(app, 3)
    assert (await session.get()).title == ""


async def test_a_title_that_was_settled_by_estimate_is_corrected(app):
    session = await titled(app, Reply("A trip", gate=(gate := Gate()), usage=Tokens(30, 2)))
    await gate.reached()
    await app.call("DeleteSession", session_id=session.id)
    gate.open()
    [correction] = await until(lambda: app.billing("usage_corrected"))
    [record] = [r for r in await app.usage() if r.purpose == "title"]
    assert (record.estimated, record.model_call_id) == (True, correction.model_call_id)
    assert correction.cost_micros == 30 + 5 * 2


@pytest.mark.parametrize("is_committed", [True, False])
@pytest.mark.parametrize("then", ["is superseded", "gives up"])
async def test_a_title_whose_admission_is_in_doubt_keeps_no_hold(
    app, monkeypatch, is_committed, then
):
    transaction, titling = Database.begin, asyncio.Future()

    @asynccontextmanager
    async def unacknowledged(database):
        is_hit = asyncio.current_task().get_name() == "title" and not titling.done()
        with suppress(InterruptedError):
            async with transaction(database) as connection:
                yield connection
                if is_hit and not is_committed:
                    raise InterruptedError
        if is_hit:
            if then == "is superseded":
                [[turn_id]] = await app.sql("SELECT id FROM turns")
                await app.call("CancelTurn", turn_id=turn_id)
            titling.set_result(asyncio.current_task())
            raise Outage

    monkeypatch.setattr(Database, "begin", unacknowledged)
    if then == "gives up":
        monkeypatch.setattr(claimed, "PATIENCE_SECONDS", 0)
    app.sim.script(Reply("Answer", gate=(gate := Gate())))
    # Under a ceiling, admission takes a transaction.
    session = await app.client.create_session(generate_title=True, max_cost_micros=10**6)
    run = await session.start("Plan a trip")
    await asyncio.wait([await titling])
    gate.open()
    await run.wait()
    assert await app.sql("SELECT open_calls, held_micros FROM accounts") == [(0, 0)]
    titles = [(r.outcome, r.cost_micros) for r in await app.usage() if r.purpose == "title"]
    assert titles == [("lost", 0)] * is_committed


async def test_deleting_a_session_removes_its_content_and_artifacts_and_keeps_the_ledger(app):
    task = Call("delegate", {"agent": "a", "task": "private task"})
    app.sim.script(Reply(calls=[task]), Reply("private words", gate=(gate := Gate(1))))
    session = await app.session(instructions="private orders", sub_agents=[{"name": "a"}])
    run = await session.start(
        ["private input", Image(picture())], request_id="r", max_cost_micros=10**6
    )
    await session.start("private and queued")
    [artifact] = [part.artifact for part in (await seen(run, "input_taken")).input[1:]]
    await gate.reached()
    await app.call("DeleteSession", session_id=session.id)
    for rpc, fields in (
        ("GetSession", {"session_id": session.id}),
        ("GetTurn", {"turn_id": run.turn.id}),
    ):
        with refused("NOT_FOUND"):
            await app.call(rpc, **fields)
    for (table,) in await app.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        assert "private" not in str(
            [tuple(row) for row in await app.sql(f"SELECT * FROM {table}")]
        ), table
    assert await app.closed(run.turn) == "CANCELED"
    await until(lambda: app.sql("SELECT FROM turns HAVING count(check_time) = 0"))
    await app.sweep()
    assert not await app.node.bucket.exists(key_of("acme", artifact.id))
    assert [await app.sql(f"SELECT FROM {table}") for table in ("sessions", "turns", "limits")] == [
        []
    ] * 3
    account = await app.account()
    assert (account.artifact_bytes, account.held_micros, len(await app.usage())) == (0, 0, 2)


async def test_deltas_are_pruned_behind_a_watermark_and_a_late_watcher_is_told(deploy):
    app = await deploy(retention={"delta_seconds": 0.001})
    session = await app.session()
    old = await session.run("old")
    app.sim.script(Reply("Still running", gate=Gate(1)))
    await seen(await session.start("new"), "text_delta")
    await app.sweep()
    assert [delta.text for delta in await app.events(session.id, "text_delta")] == ["Still "]
    request = pb.WatchEventsRequest(session_id=session.id, turn_id=old.id)
    [response] = [
        r
        async for r in app.client.turns.WatchEvents(
            request, metadata=[("authorization", f"Bearer {app.client.key}")]
        )
    ]
    assert response.deltas_pruned_through == response.events[-1].sequence > len(response.events)
    assert (
        "".join([update.delta async for update in await session.attach(old.id)]) == "You said: old"
    )


async def test_idle_sessions_expire_and_busy_ones_do_not(deploy):
    app = await deploy(retention={"session_seconds": 0.001})
    await app.run()
    app.sim.script(Reply("busy", gate=Gate()))
    busy = await app.session()
    await busy.start("go")
    await app.sweep()
    assert [session.id for session in (await app.call("ListSessions")).sessions] == [busy.id]
