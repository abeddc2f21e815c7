"""How a worker shows that it lives, and notices that a peer does not.

A worker holds an advisory lock, which Postgres frees the moment that its process dies, and renews
a lease, which runs out if it freezes or is cut off. The fence makes a wrong verdict safe, but it
costs the calls in flight. So a worker that has lately had trouble with Postgres judges nobody.
"""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import version

import structlog

from ..contracts.errors import Outage
from ..db.direct import DirectConnection, hold_until_lost
from ..db.queries import workers
from ..dispatch.polls import end_polls
from ..isolation.background import Background
from ..process.node import Node
from . import reconciler

log = structlog.get_logger()
_RENEWALS_PER_LEASE = 6
# Between two looks at a few peers. A larger fleet looks no more often in all than four workers do.
_LOOK_SECONDS = 0.1
# A worker that has no peer only looks for a new one, which takes about as long to get ready.
_LOOK_ALONE_SECONDS = 1
# In this time a live worker takes a new lock, and Temporal sees a dead one's connection close.
_GRACE_SECONDS = 0.3
# Postgres ends any of our transactions after this long.
_LONGEST_LOCK_SECONDS = 30


class Liveness:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._loops = Background()
        self._version = version("turngate")
        self._max_attempts = node.config.limits.attempts
        self._lock_key: int | None = None
        self._renewing = asyncio.Lock()
        self._renewed = time.monotonic()
        self._abstains_until = 0.0

    @property
    def _lease(self) -> timedelta:
        return timedelta(seconds=self._node.config.turns.attempt_timeout_seconds)

    @property
    def _renewal_seconds(self) -> float:
        return self._lease.total_seconds() / _RENEWALS_PER_LEASE

    async def start(self) -> None:
        """Returns once a kill would be noticed, unless the lock is slow to come."""
        await self._renew()
        is_locked = asyncio.Event()
        self._loops.repeat("hold the lock", lambda: self._hold_lock(is_locked), after_failure=0.5)
        self._loops.repeat("renew the lease", self._renew_and_rest, after_failure=0.5)
        self._loops.repeat("watch peers", self._watch_peers, after_failure=1)
        self._loops.spawn("announce the drain", self._announce_drain())
        with suppress(TimeoutError):
            await asyncio.wait_for(is_locked.wait(), 1)

    async def stop(self) -> None:
        await self._loops.close()
        with suppress(Outage, TimeoutError):
            await asyncio.wait_for(workers.declare_gone(self._node.pool, self._node.id), 2)

    async def _renew(self) -> None:
        node = self._node
        async with self._renewing:
            about = (self._version, self._max_attempts, node.drain.begun.is_set())
            await workers.renew(
                node.pool, workers.Lease(node.id, self._lease, self._lock_key, *about)
            )
            if self._is_late:
                self._abstain()
            self._renewed = time.monotonic()

    async def _renew_and_rest(self) -> None:
        await self._renew()
        await asyncio.sleep(self._renewal_seconds)

    async def _announce_drain(self) -> None:
        await self._node.drain.begun.wait()
        await self._renew()

    async def _hold_lock(self, is_locked: asyncio.Event) -> None:
        async def lock(connection: DirectConnection) -> None:
            self._lock_key = await workers.take_lock(connection)
            if self._lock_key is None:
                log.warning("recovery is slow behind a pooler: set TURNGATE_DATABASE_DIRECT_URL")
            await self._renew()
            is_locked.set()

        try:
            await hold_until_lost(
                self._node.database.direct,
                lock,
                ping_seconds=self._renewal_seconds,
                # Giving the connection up frees the lock, so not before the lease would run out.
                silence_seconds=self._lease.total_seconds(),
            )
        except Outage:
            if self._lock_key is None:
                raise
        if self._lock_key is not None:
            # Peers wait only a moment, so say at once that the free lock means nothing.
            self._lock_key = None
            self._abstain()
            self._loops.spawn("renew the lease", self._renew())

    @property
    def _is_late(self) -> bool:
        return time.monotonic() - self._renewed > self._lease.total_seconds() / 2

    def _abstain(self) -> None:
        """What kept this worker from Postgres may be keeping its peers too."""
        self._abstains_until = time.monotonic() + self._lease.total_seconds()

    async def _watch_peers(self) -> None:
        seen = await workers.look(self._node.pool, self._lease)
        if missing := self._missing(seen):
            await asyncio.sleep(_GRACE_SECONDS)
            still = self._missing(await workers.look(self._node.pool, self._lease))
            await asyncio.gather(*(self._declare_lost(w) for w in still if w in missing))
        seconds = _LOOK_SECONDS * max(len(seen) / 4, 1) if len(seen) > 1 else _LOOK_ALONE_SECONDS
        await asyncio.sleep(min(seconds, self._renewal_seconds))

    def _missing(self, seen: list[workers.Sighting]) -> list[workers.Sighting]:
        missing = [worker for worker in seen if worker.is_missing]
        is_unsure = self._is_late or time.monotonic() < self._abstains_until
        return [] if is_unsure or self._node.id in (w.id for w in missing) else missing

    async def _declare_lost(self, worker: workers.Sighting) -> None:
        node = self._node
        if not worker.is_unlocked:
            await end_polls(node.temporal, node.settings.temporal_task_queue, worker.id)
        if await workers.declare_gone(node.pool, worker.id, worker.seen_time):
            sign = "its lock is free" if worker.is_unlocked else "its lease has run out"
            log.warning("a worker was lost", worker=worker.id, sign=sign)
            self._loops.spawn("take over", self._take_over(worker.id))

    async def _take_over(self, worker_id: str) -> None:
        await reconciler.check_workflows(self._node)
        # A turn that was locked at the verdict has been passed over.
        for _ in range(_LONGEST_LOCK_SECONDS):
            await asyncio.sleep(1)
            await workers.make_turns_due(self._node.pool, worker_id)
