"""The faults that are injected while the load runs."""

import asyncio
import random
import signal
import time
from collections import Counter

from ..waiting import until

TURNS_PER_FAULT = 20


class Faults:
    """Each method is a fault, which lasts for a while and is then healed."""

    def __init__(self, app, proxy, apis, workers, seed):
        self.app, self.proxy, self.apis, self.workers = app, proxy, apis, workers
        self.chance = random.Random(f"{seed} faults")
        self.injected = Counter()
        # From when to when each restart of a worker lasted.
        self.worker_restarts = []

    async def run(self, load):
        """Even the shortest run has each kind once."""
        verbs = ("kill", "freeze", "crash", "stop", "drop", "roll")
        kinds = [name for name in vars(Faults) if name.startswith(verbs)]
        count = max(load.turns // TURNS_PER_FAULT, len(kinds))
        plan = []
        while len(plan) < count:
            plan += self.chance.sample(kinds, len(kinds))
        for number, kind in enumerate(plan[:count], 1):
            due = number * load.turns // (count + 3)
            await until(lambda due=due: load.started >= due, seconds=600)
            await getattr(self, kind)()
            self.injected[kind] += 1

    async def _restart(self, process, number, down=0.0):
        began = time.monotonic()
        await asyncio.to_thread(process.stop, number, 4)
        await asyncio.sleep(down)
        await asyncio.to_thread(process.start)
        if process in self.workers:
            self.worker_restarts.append((began, time.monotonic()))

    async def _freeze(self, process, seconds):
        process.send(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        process.send(signal.SIGCONT)

    async def kill_worker(self):
        await self._restart(self.chance.choice(self.workers), signal.SIGKILL)

    async def stop_worker(self):
        await self._restart(self.chance.choice(self.workers), signal.SIGTERM)

    async def freeze_worker(self):
        await self._freeze(self.chance.choice(self.workers), self.chance.uniform(3, 7))

    async def kill_api(self):
        await self._restart(self.chance.choice(self.apis), signal.SIGKILL)

    async def freeze_api(self):
        await self._freeze(self.chance.choice(self.apis), self.chance.uniform(0.5, 3))

    async def roll_deploy(self):
        for process in (*self.apis, *self.workers):
            await self._restart(process, signal.SIGTERM)

    async def crash_postgres(self):
        await self._restart(self.app.stack.postgres, signal.SIGQUIT, self.chance.uniform(0, 1))

    async def crash_temporal(self):
        await self._restart(self.app.stack.temporal, signal.SIGKILL, self.chance.uniform(0, 1))

    async def stop_s3(self):
        await self._restart(self.app.stack.s3, signal.SIGTERM, self.chance.uniform(0, 1))

    async def drop_connections(self):
        self.proxy.drop_all()

    async def drop_acknowledgements(self):
        self.proxy.commits_to_lose += 20
