"""One worker with very many turns at once."""

import asyncio
import time

import psutil
from rig import REFERENCE, Turngate, cpu_seconds, interleaved_latency, many, open_rig

from turngate.client import pb
from turngate.contracts.settings import Settings
from turngate.dispatch.connection import connect


async def slow_streams(rig, count=1000):
    """Each stream has a chunk every two seconds for two and a half minutes, and a watcher."""
    endings = []

    async def start():
        run = await (await turngate.client.create_session(model="1-75-2000")).start("go")
        endings.append(asyncio.create_task(run.result()))

    async with Turngate(rig) as turngate:
        await turngate.load(REFERENCE, 16, 4)
        worker = psutil.Process(turngate.workers[0].pid)
        before = peak = worker.memory_info().rss
        await many(start, count, 32)
        while await turngate.sql.fetchval("SELECT open_calls FROM accounts") < count:
            await asyncio.sleep(0.1)
        ending, started = asyncio.gather(*endings), time.perf_counter()
        spent = cpu_seconds(rig.stack.temporal)
        await asyncio.wait(endings, timeout=100, return_when=asyncio.FIRST_COMPLETED)
        cores = (cpu_seconds(rig.stack.temporal) - spent) / (time.perf_counter() - started)
        while not ending.done():
            peak = max(peak, worker.memory_info().rss)
            await asyncio.wait([ending], timeout=1)
    lost = sum(turn.execution_generation != 1 for turn in ending.result())
    print(
        f"{count} slow streams were open at once and completed; {lost} lost an attempt; "
        f"{(peak - before) / count / 2**20:.2f} MiB each; Temporal used {cores:.2f} of a core"
    )


async def waiting_turns(rig, count=5000):
    ask, parked = pb.ToolRef(name="lookup", policy=pb.TOOL_POLICY_ASK), []

    async def park():
        run = await (await turngate.client.create_session(model="2-1-0", tools=[ask])).start("go")
        async for _ in run:
            if run.turn.wait_reason:
                break
        parked.append(run.turn.workflow_id)

    async def count_activities():
        described = await temporal.get_workflow_handle(parked.pop()).describe()
        activities.extend(described.raw_description.pending_activities)

    # The control has a stack of its own, so that Temporal's load counts too.
    async with Turngate(rig) as turngate, open_rig() as other, Turngate(other) as control:
        await many(park, count, 32)
        await control.load(REFERENCE, 64, 32)
        await turngate.load(REFERENCE, 64, 32)
        temporal, activities = await connect(Settings.from_env(turngate.env)), []
        await many(count_activities, count, 8)
        usual, crowded = await interleaved_latency(control, turngate)
        started, used = time.monotonic(), sum(map(cpu_seconds, turngate.processes.values()))
        await asyncio.sleep(10)
        used = sum(map(cpu_seconds, turngate.processes.values())) - used
    print(
        f"{count} turns waiting on actions: {len(activities)} activities; a new turn takes "
        f"{crowded:.0f} ms against {usual:.0f} ms ({crowded / usual:.2f}); "
        f"at rest, {used / (time.monotonic() - started):.0%} of a core"
    )
