"""Tool workers: how soon a function starts, and what idle ones cost."""

import asyncio
import statistics
import time

from rig import REFERENCE, REST_SECONDS, Turngate, cpu_seconds, percentile

from turngate.client import AsyncClient, ToolContext, caller_tool, pb

IDLE_SECONDS = 60


async def tool_workers(rig):
    started = {}

    def lookup(key: str, context: ToolContext) -> str:
        started[context.turn_id] = time.time()
        return "found"

    async def delays(count=50):
        """From the commit of the model's call to the first line of the function."""
        found, agent = [], pb.Agent(model="2-1-0", caller_tools=[caller_tool(lookup)])
        for _ in range(count):
            await asyncio.sleep(REST_SECONDS)
            run = await (await turngate.client.create_session(agent=agent)).start("go")
            [called] = [u.event.time async for u in run if u.event.HasField("tool_called")]
            found.append(1000 * started[run.turn.id] - called.ToMilliseconds())
        return f"median {statistics.median(found):.0f} ms, p95 {percentile(found, 95):.0f} ms"

    async def idle_cores():
        processes = (rig.stack.postgres, turngate.api)
        before = [cpu_seconds(process) for process in processes]
        await asyncio.sleep(IDLE_SECONDS)
        return [
            (cpu_seconds(p) - spent) / IDLE_SECONDS
            for p, spent in zip(processes, before, strict=True)
        ]

    def start_worker():
        clients.append(client := AsyncClient(turngate.address, turngate.key))
        serving.append(asyncio.create_task(client.serve([lookup], stop=stop)))

    async with Turngate(rig) as turngate:
        await turngate.load(REFERENCE, 16, 4)
        stop, clients, serving = asyncio.Event(), [], []
        without = await idle_cores()
        start_worker()
        print(f"A model's call to its function, one worker: {await delays()}")
        for _ in range(99):
            start_worker()
            # Real workers do not poll in step, which would let them share queries.
            await asyncio.sleep(0.2)
        print(f"A model's call to its function, 100 workers: {await delays()}")
        for name, before, after in zip(
            ("Postgres", "the API"), without, await idle_cores(), strict=True
        ):
            print(f"100 idle pollers take {name} from {before:.1%} to {after:.1%} of a core")
        stop.set()
        await asyncio.gather(*serving)
        await asyncio.gather(*(client.close() for client in clients))
