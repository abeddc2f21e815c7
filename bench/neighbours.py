"""What one account's worst costs another's turns, and the processes' memory.

Run as a program, this is the neighbour: it prints the seconds of one turn after another.
"""

import asyncio
import io
import json
import os
import statistics
import sys
import threading
import time
from contextlib import suppress

import psutil
from PIL import Image as Picture
from rig import REST_SECONDS, Turngate, many

from turngate.client import AsyncClient, Client, Image, TurngateError, pb

CONFIG = """
[models.obedient]
provider = "bench"
price = { input = 1, output = 5 }
context_window = 100_000_000
max_output_tokens = 300_000
[tools.hang]
function = "reference_tool:hang"
timeout_seconds = 2
[tools.blocking]
function = "reference_tool:blocking"
"""


def png(side, shade=0):
    Picture.new("RGB", (side, side), (shade, 0, 0)).save(data := io.BytesIO(), "PNG")
    return Image(data.getvalue())


def agent(text="Done", calls=(), **fields):
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    order = json.dumps({"text": text, "calls": functions})
    return pb.Agent(model="obedient", instructions=order, **fields)


async def turns(client, count, agent, input="go"):
    async def one():
        await (await (await client.create_session(agent=agent)).start(input)).wait()

    await many(one, count, count)


async def doubling_schemas(client):
    twice = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": twice | {"40": {}}})
    await turns(client, 8, agent("{}", output_schema_json=schema))


async def unique_items(client):
    answer = json.dumps([{"n": number} for number in range(6000)])
    await turns(client, 8, agent(answer, output_schema_json='{"uniqueItems": true}'))


async def wide_schemas(client):
    async def create(count):
        schema = json.dumps({"properties": {str(n): {} for n in range(count)}})
        with suppress(TurngateError):
            await turns(client, 1, agent("{}", output_schema_json=schema))

    await asyncio.gather(*map(create, [40_000, 9_000] * 4))


async def idle_watchers(client):
    session = await client.create_session(agent=agent("x" * 800_000))
    for _ in range(10):
        await session.run("go")
    request = pb.WatchEventsRequest(session_id=session.id)
    metadata = [("authorization", f"Bearer {client.key}")]
    streams = [client.turns.WatchEvents(request, metadata=metadata) for _ in range(500)]
    await asyncio.sleep(20)
    for stream in streams:
        stream.cancel()


async def large_lists(client):
    await many(lambda: client.create_session(agent=agent("x" * 10**6)), 150, 8)
    request = pb.ListSessionsRequest(page_size=500)
    await many(lambda: client.call(client.turns.ListSessions, request), 200, 50)


async def large_images(client):
    images = await asyncio.to_thread(lambda: [png(8000, shade) for shade in range(20)])
    await turns(client, 1, agent(), images)


async def large_requests(client):
    async def refused():
        with suppress(TurngateError):
            await client.call(client.turns.StartTurn, request)

    request = pb.StartTurnRequest(session_id="none", input=[{"text": "x" * 30_000_000}])
    await many(refused, 60, 30)


async def request_flood(client):
    schema = json.dumps({"properties": {str(n): {"type": "string"} for n in range(9000)}})
    request = pb.CreateSessionRequest(agent=agent(output_schema_json=schema))
    metadata, calls = [("authorization", f"Bearer {client.key}")], []
    for _ in range(60):
        calls += [client.turns.CreateSession(request, metadata=metadata) for _ in range(120)]
        await asyncio.sleep(0.15)
    for call in calls:
        call.cancel()


async def large_inputs(client):
    await turns(client, 100, agent(), "x" * 900_000)


async def many_images(client):
    def noise():
        Picture.effect_noise((1000, 1000), 100).save(data := io.BytesIO(), "PNG")
        return Image(data.getvalue())

    await turns(client, 24, agent(), [noise() for _ in range(20)])


async def hung_tools(client):
    calls = [("hang", {"number": number}) for number in range(16)]
    await turns(client, 20, agent(calls=calls, tools=[{"name": "hang"}]))


async def delegation_tree(client):
    sleep, tools = [("sleep", {"seconds": 600})], [{"name": "sleep"}]
    tree = agent(calls=sleep, tools=tools)
    for _ in range(4):
        calls = [("delegate", {"agent": "next", "task": "go"})] * 16 + sleep
        tree = agent(calls=calls, tools=tools, sub_agents=[{"name": "next", "agent": tree}])
    run = await (await client.create_session(agent=tree)).start("go")
    await asyncio.sleep(15)
    started = time.monotonic()
    await run.cancel()
    print(f"  the tree's cancel took {time.monotonic() - started:.2f} s")


async def many_turns(client):
    await turns(client, 300, agent())


CASES = [
    *(doubling_schemas, unique_items, wide_schemas, idle_watchers, large_lists),
    *(large_images, many_images, large_requests, request_flood, large_inputs),
    *(hung_tools, delegation_tree, many_turns),
]


class Memory:
    """The most that the API, the worker and any one helper process grow, sampled in a thread."""

    def __init__(self, turngate):
        self.growth = {"API": 0, "worker": 0, "helper": 0}
        self._servers = {n: psutil.Process(turngate.processes[n].pid) for n in ("API", "worker")}
        self._first, self._done = {}, threading.Event()

    def __enter__(self):
        threading.Thread(target=self._sample).start()
        return self

    def __exit__(self, *_):
        self._done.set()

    def _sample(self):
        while not self._done.wait(0.05):
            for name, server in self._servers.items():
                for process in (server, *server.children(recursive=True)):
                    with suppress(psutil.Error):
                        size, kind = (
                            process.memory_info().rss,
                            name if process is server else "helper",
                        )
                        growth = size - self._first.setdefault(process.pid, size)
                        self.growth[kind] = max(self.growth[kind], growth)


async def measure(turngate, case):
    key = await turngate.new_account("neighbour")
    env = {"TURNGATE_ADDRESS": turngate.address, "TURNGATE_API_KEY": key}
    neighbour = await asyncio.create_subprocess_exec(
        sys.executable, __file__, stdout=asyncio.subprocess.PIPE, env=os.environ | env
    )
    usual = statistics.median([float(await neighbour.stdout.readline()) for _ in range(15)])
    key = await turngate.new_account("greedy")
    async with AsyncClient(turngate.address, key) as client:
        client.key = key
        with Memory(turngate) as memory:
            await case(client)
            await asyncio.sleep(2)
    neighbour.terminate()
    seconds = [float(line) for line in (await neighbour.stdout.read()).split()]
    grown = ", ".join(f"{name} {size / 10**6:.0f}" for name, size in memory.growth.items())
    print(
        f"{case.__name__}: the slowest of {len(seconds)} turns took {max(seconds) - usual:.2f} s "
        f"more than the usual {usual:.2f} s; growth in MB: {grown}"
    )


async def neighbours(rig):
    for case in CASES:
        async with Turngate(rig, CONFIG) as turngate:
            await measure(turngate, case)


if __name__ == "__main__":
    with Client() as neighbour:
        while True:
            started = time.monotonic()
            session = neighbour.create_session(model="2-1-0", tools=["blocking"])
            session.run(["What is this?", png(64)])
            print(time.monotonic() - started, flush=True)
            time.sleep(REST_SECONDS)
