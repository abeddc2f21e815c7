"""What each other system's process shares: taking loads from the benchmark."""

import asyncio
import json
import os
import sys
import time

POSTGRES, TEMPORAL, QUEUE, PROVIDER = map(
    os.environ.get, ("POSTGRES", "TEMPORAL", "QUEUE", "PROVIDER")
)
MODELS = ("3-200-0", "3-200-20")


async def lookup(key: str) -> str:
    """Look a key up."""
    return "value"


async def read_all(_context, events):
    async for _ in events:
        pass


async def take_loads(turn):
    """`turn(model)` runs one turn and returns its answer."""

    async def lane(model, turns, seconds):
        for _ in turns:
            started = time.perf_counter()
            assert (await turn(model)).split() == ["word"] * 200
            seconds.append(time.perf_counter() - started)

    while line := await asyncio.to_thread(sys.stdin.readline):
        model, count, width = line.split()
        turns, seconds = iter(range(int(count))), []
        await asyncio.gather(*(lane(model, turns, seconds) for _ in range(int(width))))
        print("seconds", json.dumps(seconds), flush=True)
