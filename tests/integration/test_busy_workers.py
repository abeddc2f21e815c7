"""A busy worker reads and commits its streams in rounds."""

import asyncio
from types import SimpleNamespace

from turngate.contracts.models import Delta
from turngate.db.fence import Fence
from turngate.db.rows import SessionRow
from turngate.testing import Reply
from turngate.turns.deltas import DeltaStream, DeltaWriter

WORDS = [f"{number} " for number in range(60)]


async def test_watchers_get_all_of_each_stream_once(deploy, monkeypatch):
    rests, rest = [], DeltaStream.rest
    monkeypatch.setattr(DeltaStream, "rest", lambda stream: rests.append(rest(stream)) or rests[-1])
    app = await deploy(worker=False)
    await app.start_node("worker", busy_streams=0)
    app.sim.respond = lambda request: Reply(WORDS, delay=0.01)

    async def watch():
        run = await (await app.session()).start("go")
        return "".join([update.delta async for update in run])

    assert await asyncio.gather(*(watch() for _ in range(3))) == ["".join(WORDS)] * 3
    assert any(rests)


async def test_a_commit_that_hangs_keeps_no_stream_from_being_read(app):
    database = app.node.database
    turn = SimpleNamespace(id="turn", fence=Fence("turn", 1), session=SessionRow("session", *"abc"))
    stream = DeltaWriter(database, busy_streams=0).open(turn, "call", lambda: None)
    async with database.begin() as connection:
        await connection.execute("LOCK events")
        stream.add(Delta("message", "first"))
        await asyncio.sleep(0)
        stream.add(Delta("message", "second"))
        await stream.rest()
        assert (stream.position.stored, len(stream.waiting), stream.rest()) == (0, 2, None)
        stream.close()
