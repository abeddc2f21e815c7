"""How soon Turngate reacts: to a cancel, to a delta, and to being started."""

import asyncio
import os
import statistics
import time

import psutil
from rig import REFERENCE, Turngate, percentile

from turngate.testing import DevServer


async def first_delta(run):
    async for update in run:
        if update.delta:
            return


async def cancel(rig):
    async with Turngate(rig) as turngate:
        worker = psutil.Process(turngate.workers[0].pid)
        port = int(rig.provider_url.split(":")[2][:-3])
        times = []
        for _ in range(30):
            run = await (await turngate.client.create_session(model="1-120-1000")).start("go")
            await first_delta(run)
            started = time.perf_counter()
            await run.cancel()
            while any(c.raddr and c.raddr.port == port for c in worker.net_connections("tcp4")):
                await asyncio.sleep(0.002)
            times.append(1000 * (time.perf_counter() - started))
    print(
        f"CancelTurn to a closed provider stream: median {statistics.median(times):.0f} ms, "
        f"most {max(times):.0f} ms"
    )


async def warm_start(rig):
    (config := rig.folder / "empty.toml").touch()
    environ = {k: v for k, v in os.environ.items() if not k.startswith("TURNGATE_") or "CACHE" in k}
    times = []
    for _ in range(3):
        started = time.perf_counter()
        with DevServer(rig.folder / "dev", config, environ=environ):
            times.append(time.perf_counter() - started)
    print(f"`turngate dev` to ready: {min(times):.1f} to {max(times):.1f} s")


async def delta_lag(rig):
    async def lags(model):
        run = await (await turngate.client.create_session(model=model)).start("go")
        return [1000 * (time.time() - float(sent)) async for u in run for sent in u.delta.split()]

    async with Turngate(rig) as turngate:
        await turngate.load(REFERENCE, 64, 32)
        alone = [(await lags("1-3-20-clock"))[0] for _ in range(30)]
        print(f"Provider to watcher, a first chunk alone: median {statistics.median(alone):.1f} ms")
        for width in (50, 100):
            crowd = [
                lag
                for _ in range(10)
                for run in await asyncio.gather(*map(lags, ["1-200-20-clock"] * width))
                for lag in run
            ]
            print(
                f"Provider to watcher, {width} paced streams: "
                f"median {statistics.median(crowd):.0f} ms, p99 {percentile(crowd, 99):.0f} ms"
            )
