"""Erasing a user leaves nothing of what they said, and all of what others did."""

from datetime import timedelta

import pytest

from support.files import pdf
from support.stored import everything_stored, places_of
from support.waiting import refused, seen, until
from turngate.artifacts.bucket import Bucket
from turngate.client import File, pb
from turngate.contracts.errors import StorageUnavailable
from turngate.testing import Call, Gate, Reply
from turngate.turns import erasure

SECRET, KEPT = "xyzzy-of-ada", "plugh-of-bob"


async def erased(client, user):
    async def is_done():
        return (await client.get_erasure(user)).done

    await until(is_done)


async def test_nothing_of_the_user_is_left_in_postgres_the_bucket_or_temporal(deploy):
    app = await deploy(turns={"tool_output_tokens": 100})
    client, helper = app.client, pb.SubAgent(name="helper", agent=pb.Agent())
    agent = {"tools": ["echo", "memory_write", "ask_user"], "agent": pb.Agent(sub_agents=[helper])}

    # Her own session, with everything in it. Its turns do not name her.
    own = await client.create_session(user="ada", title=SECRET, labels={SECRET: SECRET}, **agent)
    calls = [
        Call("echo", {"text": SECRET * 99}),
        Call("delegate", {"agent": "helper", "task": SECRET}),
    ]
    app.sim.script(Reply(SECRET, calls, reasoning=SECRET))
    await own.run(
        [SECRET, File(pdf(SECRET), f"{SECRET}.pdf"), File(SECRET.encode("utf-16"), "a.txt")]
    )
    # Bob's session, in which she speaks later. One fork has her words, and one has not.
    shared = await client.create_session(user="bob", workspace="w", **agent)
    await shared.run([KEPT, File(KEPT.encode(), "b.txt")], user="bob")
    innocent = await shared.fork()
    app.sim.script(Reply(calls=[Call("memory_write", {"name": SECRET, "text": SECRET})]))
    await shared.run([SECRET, File(SECRET.encode(), "c.txt")], user="ada")
    forks = [fork := await shared.fork(), await fork.fork(), await own.fork()]
    imported = await client.create_session(history=await shared.history())
    # Turns of others that she steers, or is queued behind. Neither has taken her input yet.
    app.sim.script(
        Reply("Some more words", gate=Gate(2)), Reply(calls=[Call("ask_user", {"question": "?"})])
    )
    steered, blocked = await client.create_session(**agent), await client.create_session(**agent)
    await seen(await steered.start("Go", user="bob"), "text_delta")
    await steered.start(f"\0{SECRET}", user="ada", if_busy=pb.IF_BUSY_STEER)
    await app.waiting(await blocked.start("Go"), pb.WAIT_REASON_ACTION)
    await blocked.start(SECRET, user="ada")
    await client.put_note("drink", SECRET, user="ada")
    await client.put_note("drink", KEPT, user="bob")
    namesake = await (await app.new_account("other", 10**8)).create_session(user="ada")
    workflows = [
        f"turn/{row[0]}" for row in await app.sql("SELECT id FROM turns WHERE state <> 'queued'")
    ]
    assert places_of(SECRET, await everything_stored(app, workflows)) == {"Postgres", "S3"}
    ledger = await app.billing()

    await client.erase_user("ada")
    await erased(client, "ada")
    stored = await everything_stored(app, workflows)
    assert (places_of(SECRET, stored), places_of(KEPT, stored)) == (set(), {"Postgres", "S3"})
    for session in (own, shared, *forks, imported, steered, blocked):
        with refused("NOT_FOUND"):
            await session.get()
    await namesake.get()
    await innocent.run("Again")
    assert app.sim.requests[-1].messages[0].text.count(KEPT) == 2
    assert (await app.billing())[: len(ledger)] == ledger


async def test_what_was_refused_retitled_or_regenerated_does_not_outlast_its_user(app):
    client, secret = app.client, File(SECRET.encode(), "a.txt")
    app.sim.script(Reply("Some more words", gate=Gate(2)))
    bobs, steered = await client.create_session(user="bob"), await client.create_session()
    await seen(run := await bobs.start("Go", user="bob"), "text_delta")
    with refused("FAILED_PRECONDITION", "busy"):
        await bobs.start([secret], user="ada", if_busy=pb.IF_BUSY_REJECT)
    await run.cancel()

    app.sim.script(Reply("Some more words", gate=(gate := Gate(2))))
    await seen(run := await steered.start("Go", user="bob"), "text_delta")
    await steered.start(SECRET, user="ada", if_busy=pb.IF_BUSY_STEER)
    gate.open()
    await run.result()
    await (await steered.regenerate()).result()
    later = await steered.run(SECRET, user="ada")
    await steered.update(title=SECRET)
    assert (await (await steered.fork(later.id)).get()).title == SECRET
    greeted = await client.create_session(history=[pb.HistoryItem(note="Greet.")], title=SECRET)
    await greeted.fork((await greeted.run(SECRET, user="ada")).id)

    await app.sql("UPDATE accounts SET artifact_quota_bytes = 20")
    blobs = [{"blob": {"data": secret.data, "name": secret.name}}] * 2
    with refused("RESOURCE_EXHAUSTED", "quota"):
        await client.create_session(
            history=[pb.HistoryItem(user_message={"input": blobs})], user="ada"
        )
    assert (await app.account()).artifact_bytes == 0

    await client.erase_user("ada")
    await erased(client, "ada")
    assert places_of(SECRET, await everything_stored(app, [])) == set()
    assert len(await client.list_sessions()) == 3


async def test_workers_finish_an_erasure_that_its_api_process_did_not(deploy, monkeypatch):
    app = await deploy(worker=False)
    monkeypatch.setattr(erasure, "SESSIONS_PER_BATCH", 2)
    for _ in range(7):
        await app.client.create_session(user="ada")
    await app.client.put_note("drink", "tea", user="ada")
    with refused("NOT_FOUND", "erasure"):
        await app.client.get_erasure("ada")
    assert not (await app.client.erase_user("ada")).done
    assert len(await app.client.list_sessions()) == 5

    async def die(*_):
        pass

    monkeypatch.setattr("turngate.service.users.run_batch", die)
    monkeypatch.setattr("turngate.db.queries.erasures.LEASE", timedelta(seconds=0.2))
    await app.client.erase_user("ada")
    await app.start_node("worker")
    await erased(app.client, "ada")
    assert await app.sql("SELECT FROM sessions") == await app.client.list_notes(user="ada") == []


@pytest.mark.parametrize("deleted_before", [False, True])
async def test_an_erasure_is_not_done_while_the_bucket_is_away_and_spares_later_sessions(
    app, monkeypatch, deleted_before
):
    session = await app.client.create_session(user="ada")
    await app.closed(await session.run(["Look", File(b"text", "a.txt")]))

    async def away(*_):
        raise StorageUnavailable("away")

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "delete", away)
        if deleted_before:
            await session.delete()
        assert not (await app.client.erase_user("ada")).done
        later = await app.client.create_session(user="ada")
    await erased(app.client, "ada")
    await later.get()
    assert await app.sql("SELECT FROM artifacts WHERE sweep_time IS NOT NULL") == []


async def test_the_command_erases_and_a_user_who_is_unknown_is_done_at_once(app):
    assert (await app.client.erase_user("nobody")).done
    with refused("INVALID_ARGUMENT", "user"):
        await app.client.erase_user("")
    await app.client.create_session(user="ada")
    assert (await app.cli("users", "erase", "ada"))[:2] == (0, "Erased.\n")
    assert await app.client.list_sessions() == []


async def test_the_api_and_the_tools_work_on_the_same_notes(app):
    client, name = app.client, "é" * 100
    await client.put_note(name, "tea\0" * 100, workspace="w", user="ada")
    await client.put_note("hours", "9 to 5", workspace="w")
    session = await client.create_session(workspace="w", tools=["memory_read", "memory_write"])
    calls = [
        Call("memory_read", {"names": [name, "hours"]}),
        Call("memory_write", {"name": "a", "text": "b"}),
    ]
    app.sim.script(Reply(calls=calls), "Done")
    await session.run("Go", user="ada")
    assert all(text in app.sim.requests[-1].messages[-2].text for text in ("tea", "9 to 5"))
    request = pb.ListNotesRequest(workspace="w", user="ada", page_size=1)
    assert [
        note.name for note in await client.list_all(client.turns.ListNotes, request, "notes")
    ] == ["a", name]
    assert await client.list_notes(workspace="w") == [
        pb.Note(workspace="w", name="hours", text="9 to 5")
    ]
    assert await (await app.new_account("other", 1)).list_notes(workspace="w") == []
    with refused("NOT_FOUND", "hours"):
        await client.delete_note("hours", workspace="w", user="ada")
    with refused("INVALID_ARGUMENT", "16384 bytes"):
        await client.put_note("long", "x" * 17_000)
    await client.delete_note("a", workspace="w", user="ada")
    assert len(await client.list_notes(workspace="w", user="ada")) == 1
