"""Many deltas share a row, and a watcher still gets each of them once, from any point."""

import asyncio
import random
from contextlib import aclosing
from itertools import groupby

import pytest

from support.waiting import until
from turngate.client import pb
from turngate.contracts.errors import Outage
from turngate.contracts.models import Delta
from turngate.db.queries import deltas
from turngate.testing import Gate, Reply
from turngate.turns.deltas import DeltaWriter

TEXTS = ["a", "word ", "\0", "é🙂\n", "x" * 124, "y" * 125, "z" * 128, "long " * 400]


@pytest.fixture
def streams(monkeypatch):
    """The streams that workers open. Rounds take no time, so that a test can store many deltas."""
    opened, original = [], DeltaWriter.open
    monkeypatch.setattr(
        DeltaWriter, "open", lambda *given: opened.append(original(*given)) or opened[-1]
    )
    monkeypatch.setattr("turngate.turns.deltas._ROUND_SECONDS", 0)
    return opened


async def silent_call(app):
    """A model call that says nothing until its gate opens, so that a test can speak for it."""
    app.sim.script(Reply("Done", gate=(gate := Gate())))
    run = await (await app.session()).start("go")
    await gate.reached()
    return run, gate


async def say(stream, *new):
    for delta in new:
        stream.add(delta)
    await until(lambda: not stream.waiting)


async def watched(app, session_id, after, last):
    async with aclosing(app.client.watch(session_id, after)) as events:
        return [await anext(events) for _ in range(last - after)]


def messages(said):
    """Given pairs of a message and a text, it joins the texts of each message in a row."""
    return [
        (key, "".join(text for _, text in pairs)) for key, pairs in groupby(said, lambda p: p[0])
    ]


@pytest.mark.parametrize("seed", range(3))
async def test_a_stream_resumed_at_any_point_is_the_remainder(app, streams, monkeypatch, seed):
    chance, append = random.Random(seed), deltas.append

    async def unreliable_append(*arguments):
        fate = chance.choice(["lost before", "lost after", *["answered"] * 12])
        accepted = fate != "lost before" and await append(*arguments)
        if fate != "answered":
            raise Outage
        return accepted

    monkeypatch.setattr(deltas, "append", unreliable_append)
    run, gate = await silent_call(app)
    [stream], session_id, said, message = streams, run.turn.session_id, [], 0
    live = asyncio.create_task(all_events(run))
    for _ in range(80):
        new = []
        for _ in range(chance.choice([1, 1, 1, 3])):
            message += chance.random() < 0.08
            text, about = chance.choice(TEXTS), (f"m{message}", message % 2 == 1)
            new.append(Delta(about[0], text, is_reasoning=about[1]))
            said.append((about, text))
        await say(stream, *new)
        if chance.random() < 0.05:
            # It is queued, and cancelled, and adds events between the deltas.
            await (await app.client.session(session_id).start("later")).cancel()
    gate.open()
    seen_live, stored = await live, await app.events(session_id)

    assert seen_live == [event for event in stored if event.turn_id == run.turn.id]
    assert [event.sequence for event in stored] == list(range(1, len(stored) + 1))
    for after in range(len(stored)):
        assert await watched(app, session_id, after, len(stored)) == stored[after:]
    shown = [
        ((delta.message_id, kind == "reasoning_delta"), delta.text)
        for event in stored
        if (kind := event.WhichOneof("kind")).endswith("_delta")
        for delta in [getattr(event, kind)]
    ]
    assert messages(shown)[:-1] == messages(said)
    assert await app.sql("SELECT FROM delta_runs WHERE later_count > 1")


async def all_events(run):
    return [update.event async for update in run]


async def test_a_message_takes_one_row_in_which_each_delta_keeps_its_time(app, streams):
    run, _ = await silent_call(app)
    bounds = []
    for number in range(40):
        [[before]] = await app.sql("SELECT now() - interval '1 ms'")
        await say(streams[0], Delta("message", f"{number} ", phase="commentary"))
        bounds.append((before, (await app.sql("SELECT now() + interval '1 ms'"))[0][0]))
    assert [row["later_count"] for row in await app.sql("SELECT * FROM delta_runs")] == [39]
    events = await watched(app, run.turn.session_id, 3, 43)
    for event, (before, after) in zip(events, bounds, strict=True):
        assert before <= event.time.ToDatetime(before.tzinfo) <= after
        assert event.text_delta.phase == pb.PHASE_COMMENTARY

    await run.cancel()
    [kept] = await app.events(run.turn.session_id, "message_completed")
    assert kept.content[0].text == "".join(f"{number} " for number in range(40))
    await app.call("DeleteSession", session_id=run.turn.session_id)
    assert await app.sql("SELECT FROM delta_runs") == []


async def test_a_run_ends_before_its_times_would_overflow(app, streams):
    await silent_call(app)
    for age in (0, 0, 32):
        if age:
            streams[0]._run.began -= age
        await say(streams[0], Delta("message", "a"))
    assert await app.sql("SELECT later_count FROM delta_runs ORDER BY sequence") == [(1,), (0,)]


async def test_messages_that_alternate_take_a_commit_each_and_not_one_for_each_chunk(app, streams):
    run, _ = await silent_call(app)
    await say(streams[0], *(Delta(f"m{number % 2}", str(number % 2)) for number in range(200)))
    assert [d.text for d in await app.events(run.turn.session_id, "text_delta")] == [
        "0" * 100,
        "1" * 100,
    ]


async def test_a_turn_that_anyone_marks_as_pruned_loses_its_runs(app, streams):
    run, _ = await silent_call(app)
    await say(streams[0], Delta("message", "old"))
    await run.cancel()
    await app.sql("UPDATE sessions SET deltas_pruned_through = last_sequence")
    await app.sql("UPDATE turns SET deltas_pruned = true")
    assert await app.sql("SELECT FROM delta_runs") == []


async def test_many_watchers_that_share_a_query_each_get_all_of_a_long_run(app, streams):
    run, _ = await silent_call(app)
    for _ in range(100):
        await say(streams[0], Delta("message", "a"))
    stored = await app.events(session_id := run.turn.session_id)
    pages = await asyncio.gather(
        *(watched(app, session_id, after, len(stored)) for after in range(64))
    )
    assert pages == [stored[after:] for after in range(64)]


async def test_a_locked_session_holds_up_only_its_own_deltas(app, streams):
    (locked, _), (free, _) = await silent_call(app), await silent_call(app)
    async with app.node.database.begin() as connection:
        await connection.execute(
            "SELECT FROM sessions WHERE id = $1 FOR UPDATE", locked.turn.session_id
        )
        streams[0].add(Delta("message", "late"))
        await say(streams[1], Delta("message", "prompt"))
        assert len(streams[0].waiting) == 1
    await say(streams[0])
    for run, text in ((locked, "late"), (free, "prompt")):
        assert [d.text for d in await app.events(run.turn.session_id, "text_delta")] == [text]


@pytest.mark.parametrize(
    "meanwhile", ["UPDATE turns SET generation = 2", "UPDATE sessions SET open_call_id = NULL"]
)
async def test_a_superseded_stream_adds_nothing_to_its_run(app, streams, meanwhile):
    run, _ = await silent_call(app)
    await say(streams[0], Delta("message", "kept"))
    await app.sql(meanwhile)
    streams[0].add(Delta("message", "refused"))
    await until(lambda: app.sql("SELECT FROM refused_writes WHERE name = 'deltas'"))
    assert [d.text for d in await app.events(run.turn.session_id, "text_delta")] == ["kept"]
