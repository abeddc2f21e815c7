"""What every worker does beside its attempts. Any number of workers may do it at once."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial

from temporalio import activity

from ..artifacts import store
from ..contracts import telemetry, temporal
from ..contracts.config import SinkConfig
from ..db import actions, claims, feed, reconcile, retention
from ..db.background import Background
from ..db.database import OUTAGES
from ..db.sinks import sink_status
from ..wakes.waker import Waker
from .services import Services
from .sinks import Sink

# A worker's holds lapse when it has been gone for this many attempt timeouts.
_LEASE_TIMEOUTS = 5


class Upkeep:
    def __init__(self, services: Services, waker: Waker) -> None:
        self._services = services
        self._database = services.database
        self._waker = waker
        self._loops = Background(OUTAGES)
        self._sinks: dict[tuple[str, str], asyncio.Task[None]] = {}

    @property
    def _timeout(self) -> float:
        return self._services.runtime.config.turns.attempt_timeout_seconds

    async def start(self) -> None:
        alive = partial(claims.show_alive, self._database, self._services.worker_id)
        await alive()
        repeat = self._loops.repeat
        repeat("show alive", alive, self._timeout / 6)
        repeat("reconcile", self._waker.reconcile, 1)
        repeat("settle lapsed holds", self._settle_lapsed_holds, self._timeout / 2)
        repeat("end lapsed claims", partial(actions.end_lapsed_claims, self._database), 1)
        repeat("serve sinks", self._serve_sinks, 1)
        repeat("measure", self._measure, 5)

    async def _settle_lapsed_holds(self) -> None:
        lease = timedelta(seconds=_LEASE_TIMEOUTS * self._timeout)
        await reconcile.settle_lapsed_holds(self._database, lease)

    async def _serve_sinks(self) -> None:
        """Keep a task for each configured sink, and none for any other."""
        config = self._services.runtime.config
        wanted = {(name, sink.model_dump_json()): sink for name, sink in config.sinks.items()}
        for key, task in list(self._sinks.items()):
            if task.done() or key not in wanted:
                self._sinks.pop(key).cancel()
        for key in wanted.keys() - self._sinks.keys():
            self._sinks[key] = self._loops.spawn("sink", self._sink(key[0], wanted[key]).serve())

    def _sink(self, name: str, sink: SinkConfig) -> Sink:
        retry_seconds = self._services.runtime.config.turns.retry_base_seconds
        return Sink(
            name, sink, self._database, self._services.runtimes.http, retry_seconds, self._timeout
        )

    async def stop(self) -> None:
        await self._loops.close()

    async def _measure(self) -> None:
        for topic in feed.TABLES:
            await feed.stamp(self._database, topic)
        holds, stalled_seconds = await reconcile.vital_signs(self._database.pool)
        telemetry.open_holds.set(holds)
        telemetry.stalled_age.set(stalled_seconds)
        for name, sink in self._services.runtime.config.sinks.items():
            status = await sink_status(self._database.pool, name, sink.topic)
            telemetry.sink_lag.set(status.lag_seconds, {"sink": name})
            telemetry.sink_parked.set(status.parked_count, {"sink": name})

    @activity.defn(name=temporal.SWEEP_ACTIVITY)
    async def sweep(self) -> None:
        sweeping = asyncio.create_task(self.enforce_retention())
        try:
            while not sweeping.done():
                activity.heartbeat()
                await asyncio.wait([sweeping], timeout=10)
            sweeping.result()
        finally:
            sweeping.cancel()

    async def enforce_retention(self) -> None:
        database, config = self._database, self._services.runtime.config
        kept = config.retention
        await _drain(
            partial(retention.prune_deltas, database, timedelta(seconds=kept.delta_seconds))
        )
        if kept.session_seconds:
            await _drain(
                partial(
                    retention.expire_sessions, database, timedelta(seconds=kept.session_seconds)
                )
            )
        for session_id in await retention.hidden_sessions(database):
            await retention.purge(database, session_id)
        sinks = [name for name, sink in config.sinks.items() if sink.topic == "turns"]
        await retention.prune_notices(database, timedelta(seconds=kept.notice_seconds), sinks)
        await retention.forget_workers(database)
        # Last, so that an outage of S3 holds up nothing else.
        await _drain(partial(store.sweep, database, self._services.bucket))


async def _drain(batch: Callable[[], Awaitable[int]]) -> None:
    while await batch():
        pass
