"""A busy worker reads and commits its streams in rounds."""

import asyncio

from support.providers import Wire
from support.waiting import until
from turngate.contracts.models import Delta
from turngate.db.deltas import DeltaWriter
from turngate.db.fence import Fence
from turngate.providers import exchange
from turngate.testing import Fault, Gate, Reply

WORDS = [f"{number} " for number in range(60)]


async def test_watchers_get_all_of_each_stream_once(deploy, monkeypatch):
    rests, leave_unread = [], exchange._leave_unread
    monkeypatch.setattr(exchange, "_leave_unread", lambda *a: rests.append(a) or leave_unread(*a))
    app = await deploy(worker=False)
    await app.start_node("worker", busy_streams=0)
    app.sim.respond = lambda request: Reply(WORDS, delay=0.01)

    async def watch():
        run = await (await app.session()).start("go")
        return "".join([update.delta async for update in run])

    assert await asyncio.gather(*(watch() for _ in range(3))) == ["".join(WORDS)] * 3
    assert rests


async def test_what_came_during_a_rest_is_read_though_the_connection_was_cut():
    async with Wire("openai-chat") as wire:
        over, gate = asyncio.Event(), Gate(1)
        wire.rest = lambda: over if wire.deltas and not over.is_set() else None
        call = asyncio.create_task(wire.failure(Reply(WORDS, gate=gate, fault=Fault("drop", 9))))
        await until(lambda: wire.deltas)
        gate.open()
        await until(lambda: wire.sim.requests[0].is_over)
        assert wire.streamed() == WORDS[0]
        over.set()
        await call
        assert wire.streamed() == "".join(WORDS[:9])


async def test_a_commit_that_hangs_keeps_no_stream_from_being_read(app):
    database = app.node.database
    fence = Fence(database, "session", "turn", 1, "worker", None)
    stream = DeltaWriter(database, busy_streams=0).open(fence, "call", lambda: None)
    async with database.pool.acquire() as connection, connection.transaction():
        await connection.execute("LOCK events")
        stream.add(Delta("message", "first"))
        await asyncio.sleep(0)
        stream.add(Delta("message", "second"))
        await stream.rest().wait()
        assert (stream.stored, len(stream.sealed), stream.rest()) == (0, 1, None)
