"""How long a turn stands still when its worker is lost, until text comes from another."""

import asyncio
import signal
import statistics
import time

from reactions import first_delta
from rig import Turngate


async def streaming(turngate):
    run = await (await turngate.client.create_session(model="1-120-1000")).start("go")
    await first_delta(run)
    return run


async def until_they_go_on(runs, since):
    async def goes_on(run):
        async for update in run:
            if update.event.HasField("output_discarded"):
                break
        await first_delta(run)

    await asyncio.gather(*map(goes_on, runs))
    seconds = time.perf_counter() - since
    await asyncio.gather(*(run.cancel() for run in runs))
    return seconds


async def killed(turngate, turns):
    runs = await asyncio.gather(*(streaming(turngate) for _ in range(turns)))
    victim = turngate.workers.pop()
    await turngate.add_worker()
    started = time.perf_counter()
    victim.stop(signal.SIGKILL)
    return await until_they_go_on(runs, started)


async def frozen(turngate):
    """The spare starts only at the freeze, so the frozen worker's polls are first in line."""
    run, victim = await streaming(turngate), turngate.workers.pop()
    started = time.perf_counter()
    victim.send(signal.SIGSTOP)
    await turngate.add_worker()
    seconds = await until_they_go_on([run], started)
    victim.stop(signal.SIGKILL)
    return seconds


async def restarted(turngate):
    run = await streaming(turngate)
    turngate.workers.pop().stop(signal.SIGKILL)
    await turngate.add_worker()
    return await until_they_go_on([run], time.perf_counter())


async def recovery(rig):
    async with Turngate(rig) as turngate:
        for fault, count, measure in (
            ("kill -9", 20, lambda: killed(turngate, 1)),
            ("kill -9 with 200 turns, to the last", 3, lambda: killed(turngate, 200)),
            ("A frozen worker", 3, lambda: frozen(turngate)),
            ("The only worker, from being ready again", 3, lambda: restarted(turngate)),
        ):
            times = [await measure() for _ in range(count)]
            print(
                f"{fault}: median {statistics.median(times):.2f} s, "
                f"most {max(times):.2f} s, of {count}",
                flush=True,
            )
