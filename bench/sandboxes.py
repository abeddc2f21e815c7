"""What a sandbox's call costs in a large folder, warm and cold."""

import asyncio
import statistics
import time
from itertools import pairwise

from rig import Turngate, percentile

from turngate.testing import Call, Reply, Simulator

FILES, FILE_BYTES = 2_000, 25_000
FILL = f"""for d in $(seq 40); do mkdir $d
    head -c {FILES // 40 * FILE_BYTES} /dev/urandom | split -b {FILE_BYTES} - $d/; done"""


async def sandbox(rig):
    async def seconds(*commands):
        """For each: from the model's call to its next request, so with the commit of the result."""
        times, left = [], list(commands)

        def respond(request):
            times.append(time.perf_counter())
            assert "[" not in request.last.text.removeprefix("[no output]"), request.last.text
            return Reply(calls=[Call("shell", {"command": left.pop(0)})]) if left else "Done"

        simulator.respond = respond
        await session.run("go")
        return [end - start for start, end in pairwise(times)]

    async def stored_bytes():
        return await turngate.sql.fetchval("SELECT artifact_bytes FROM accounts")

    with Simulator() as simulator:
        config = f"""[providers.sim]\napi = "openai-chat"\nbase_url = "{simulator.url}"
            [models.sim]\nprovider = "sim"\ncontext_window = 1000000\nprice = {{ input = 1, output = 5 }}
            [sandboxes.box]"""
        async with Turngate(rig, config) as turngate:
            session = await turngate.client.create_session(model="sim", tools=["box"])
            [filling] = await seconds(FILL)
            size = await stored_bytes()
            print(f"Making and saving {FILES} files, {size / 10**6:.0f} MB: {filling:.1f} s")
            warm = [1000 * each for each in await seconds(*["true"] * 50)]
            median, slow = statistics.median(warm), percentile(warm, 95)
            print(f"A trivial command in that folder: median {median:.0f} ms, p95 {slow:.0f} ms")
            [editing] = await seconds("echo line >> 7/aa")
            more = await stored_bytes() - size
            print(
                f"Adding a line to a file of {FILE_BYTES} bytes: {more} uploaded, {1000 * editing:.0f} ms"
            )
            cold = []
            for _ in range(5):
                await turngate.add_worker()
                await asyncio.to_thread(turngate.workers.pop(0).stop)
                cold += await seconds("true")
            median, most = statistics.median(cold), max(cold)
            print(f"The first command on a new worker: median {median:.2f} s, most {most:.2f} s")
