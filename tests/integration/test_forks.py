"""A fork goes on exactly as its source would have, and each outlives the other."""

import asyncio
import random

import pytest

from support.deployment import model
from support.files import download, pdf
from support.tools import long_output, picture
from support.waiting import refused, seen, until
from turngate.artifacts.bucket import key_of
from turngate.client import Client, File, Image, pb
from turngate.testing import Call, Reply

TOOLS = ("lookup", "screenshot", "long_output")
LOOKUP = Call("lookup", {"key": "a"})


def said(request):
    return [message.text for message in request.messages]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_forks_first_request_is_the_one_that_its_source_sent(deploy, api):
    app = await deploy(
        api,
        providers={
            "sim": {"dialect": "openai" if api != "anthropic" else None, "transport": "http-sse"}
        },
        turns={"tool_output_tokens": 200},
        context={"images_kept": 1, "images_batch": 2},
    )
    chance, session, turns = random.Random(api), await app.session(*TOOLS), []
    calls = [
        LOOKUP,
        Call("screenshot"),
        Call("long_output", {"lines": 500}),
        Call("screenshot", {"seed": 2}),
    ]
    for number, call in enumerate([None, *calls, None, LOOKUP, None]):
        if number in (3, 6):
            compacting = (await app.call("CompactSession", session_id=session.id)).turn
            await (await session.attach(compacting.id)).result()
        first = len(app.sim.requests)
        app.sim.script(
            *[Reply(calls=[call], reasoning="Hm.")] * bool(call),
            Reply("Done. " * 200, reasoning="So."),
        )
        attached = chance.choice([[], [Image(picture(seed=number))], [File(b"a,b", "t.csv")]])
        turn = await session.run([f"Turn {number}", *attached])
        turns.append((turn.id, app.sim.requests[first].body))
    assert len(await app.events(session.id, "context_compacted")) == 2
    # A fork of a fork has all the same points to go back to.
    for source in (session, await session.fork()):
        for turn_id, body in turns:
            first = len(app.sim.requests)
            await (await source.regenerate(turn_id)).result()
            assert app.sim.requests[first].body == body
    fork = await session.fork()
    for each in (session, fork):
        await each.run("Next")
    assert app.sim.requests[-1].body == app.sim.requests[-2].body


async def test_edit_regenerate_and_another_model_leave_the_source_as_it_was(deploy):
    app = await deploy(models={"other": model()})

    def use():
        with Client(app.env["TURNGATE_ADDRESS"], app.client.key) as client:
            session = client.create_session(instructions="Be brief.", tools=["lookup"], user="ada")
            first, _ = session.run("One", user="ada"), session.run("Two", user="bob")
            before = session.history()
            edited = session.edit(first.id, "Uno")
            assert (edited.result().output, edited.turn.user) == ("You said: Uno", "ada")
            assert said(app.sim.requests[-1]) == ["Uno"]
            again = session.regenerate(model="other")
            assert (again.result().model, again.turn.user) == ("other", "bob")
            request, fork = app.sim.requests[-1], again.session.get()
            assert said(request) == ["One", "You said: One", "Two"]
            assert (request.instructions, request.tools) == ("Be brief.", ["lookup"])
            assert (fork.forked_from_session_id, fork.user) == (session.id, "ada")
            assert session.history() == before

    await asyncio.to_thread(use)


async def test_a_fork_of_a_running_session_has_only_its_ended_turns(app):
    session = await app.session("ask_user")
    await session.run("One")
    app.sim.script(Reply(calls=[Call("ask_user", {"question": "Which?"})]))
    waiting, queued = await session.start("Two"), await session.start("Three")
    never = await session.start("Four")
    await app.waiting(waiting, pb.WAIT_REASON_ACTION)
    await never.cancel()
    for before in ("", waiting.turn.id, queued.turn.id, never.turn.id):
        await (await session.fork(before)).run("Other")
        assert said(app.sim.requests[-1]) == ["One", "You said: One", "Other"]
    await waiting.cancel()
    await queued.result()
    # It was cancelled while the second turn had not ended.
    assert len(await (await session.fork(never.turn.id)).history()) == 2
    assert await (await session.fork()).history() == await session.history()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
async def test_artifacts_last_until_the_last_session_that_shows_them_is_deleted(deploy, order):
    app = await deploy(turns={"tool_output_tokens": 200})
    source = await app.session(*TOOLS)
    app.sim.script(Reply(calls=[Call("long_output", {"lines": 500})]), "Done")
    await source.run(["Look", Image(picture()), File(pdf("A page"), "a.pdf")])
    later = await source.run(["And this", Image(picture(seed=1))])
    sessions = [source, fork := await source.fork(later.id), await fork.fork()]
    history = await fork.history()
    image, stored = (
        history[0].user_message.input[1].artifact,
        history[2].tool_result.result.content[1].artifact,
    )
    for index in order[:2]:
        await sessions[index].delete()
    await app.sweep()

    app.sim.script(Reply(calls=[Call("read_artifact", {"artifact_id": stored.id})]), "Read")
    await sessions[order[2]].run("Again")
    request = app.sim.requests[-1]
    assert request.messages[0].images == [picture()] and "A page" in request.messages[0].text
    assert request.last.text.startswith("line 0 é")
    assert (await download(app, stored.id))[1] == long_output(500).encode()
    assert len(await app.sql("SELECT FROM artifacts WHERE state = 'ready'")) == 4 + (order[2] == 0)
    await sessions[order[2]].delete()
    await app.sweep()
    assert not await app.node.bucket.exists(key_of("acme", image.id))
    assert ((await app.account()).artifact_bytes, await app.sql("SELECT FROM artifact_shares")) == (
        0,
        [],
    )


async def test_forks_that_race_with_deletions_are_whole_or_refused(app):
    for _ in range(5):
        sessions = [await app.session()]
        await sessions[0].run(["Look", Image(picture())])
        sessions.append(await sessions[0].fork())
        work = [each for session in sessions for each in (session.fork(), session.delete())]
        for fork in (await asyncio.gather(*work, return_exceptions=True))[::2]:
            if isinstance(fork, Exception):
                assert fork.code.name == "NOT_FOUND"
            else:
                await fork.run("Again")
                assert app.sim.requests[-1].messages[0].images == [picture()]
                await fork.delete()
    assert (await app.account()).artifact_bytes == 0


async def test_a_fork_has_neither_the_ceiling_nor_the_charges_of_its_source(app):
    session = await app.client.create_session(max_cost_micros=4000, labels={"a": "b"}, title="Tea")
    await session.run("One")
    fork = await session.fork(request_id="once")
    assert (await session.fork(request_id="once")).id == fork.id
    made = await fork.get()
    assert (made.charged_micros, dict(made.labels), made.title) == (0, {"a": "b"}, "Tea")
    assert [limit.subject for limit in (await app.call("ListLimits")).limits] == [session.id]
    assert dict((await (await session.fork(labels={"c": "d"})).get()).labels) == {"c": "d"}


async def test_what_cannot_be_forked_is_refused(app, monkeypatch):
    helper = pb.SubAgent(name="helper", agent=pb.Agent())
    app.sim.script(Reply(calls=[Call("delegate", {"agent": "helper", "task": "Go"})]))
    session = await app.session(sub_agents=[helper])
    run = await session.start("One")
    child = await seen(run, "delegated")
    await run.result()
    with refused("FAILED_PRECONDITION", "delegate"):
        await app.client.session(child.session_id).fork()
    with refused("NOT_FOUND", "turn"):
        await session.fork(child.turn_id)
    with refused("NOT_FOUND", "session"):
        await (await app.new_account("other", 1)).session(session.id).fork()
    with refused("INVALID_ARGUMENT", "agent.model"):
        await session.fork(model="unknown")
    monkeypatch.setattr("turngate.contracts.limits.FORK_BYTES", 100)
    with refused("RESOURCE_EXHAUSTED", "a fork may have"):
        await session.fork()


async def test_an_upload_that_ends_after_its_sessions_deletion_is_swept(app):
    session = await app.session()
    await session.delete()
    late = await app.node.store("acme", session.id).put(b"late", "text/plain")
    await app.sweep()
    await until(lambda: app.sql("SELECT FROM artifacts WHERE sweep_time IS NULL"))
    assert late.unavailable_reason and not await app.node.bucket.exists(key_of("acme", late.id))
