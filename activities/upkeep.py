"""What every worker does beside its attempts. Any number of workers may do it at once."""

import asyncio
from datetime import timedelta
from functools import partial

from ..contracts import telemetry
from ..db.queries import feed, reconciling
from ..db.queries.sinks import sink_status
from ..isolation.background import Background
from ..process.node import Node
from ..service.schedules import send_changes
from ..turns import credentials, erasure, responses
from . import job_cancels, reconciler, schedules
from .liveness import Liveness
from .sinks import Sink

# A worker's holds lapse when it has been gone for this many attempt timeouts.
_LEASE_TIMEOUTS = 5


class Upkeep:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._loops = Background()
        self._liveness = Liveness(node)
        self._sinks: dict[tuple[str, str], asyncio.Task[None]] = {}

    @property
    def _timeout(self) -> float:
        return self._node.config.turns.attempt_timeout_seconds

    async def start(self) -> None:
        node, repeat = self._node, self._loops.repeat
        await self._liveness.start()
        repeat("reconcile", partial(reconciler.check_workflows, node), 1)
        repeat("settle lapsed holds", self._settle_lapsed_holds, self._timeout / 2)
        repeat("end lapsed claims", partial(reconciler.end_lapsed_claims, node), 1)
        repeat("reckon due credit", partial(reconciler.reckon_due_credit, node), 1)
        repeat("cancel jobs", partial(job_cancels.start_due, node), 1)
        repeat("send schedules", partial(send_changes, node), 1)
        repeat("mend schedules", partial(schedules.mend, node), 2 * self._timeout)
        repeat("announce credentials", partial(credentials.announce, node.writer), 1)
        repeat("erase users", partial(erasure.run_due, node.writer, node.bucket), 1)
        repeat("delete unstored responses", self._delete_unstored, 1)
        repeat("serve sinks", self._serve_sinks, 1)
        repeat("measure", self._measure, 5)

    async def stop(self) -> None:
        await self._loops.close()
        if refresher := self._node.vault.refresher:
            await refresher.finish()
        await self._liveness.stop()

    async def _settle_lapsed_holds(self) -> None:
        lease = timedelta(seconds=_LEASE_TIMEOUTS * self._timeout)
        await reconciler.settle_lapsed_holds(self._node, lease)

    async def _delete_unstored(self) -> None:
        node = self._node
        kept_for = timedelta(seconds=node.config.retention.unstored_seconds)
        await responses.delete_unstored(node.writer, node.bucket, kept_for)

    async def _serve_sinks(self) -> None:
        """Keep a task for each configured sink, and none for any other."""
        node, config = self._node, self._node.config
        assert node.http
        wanted = {(name, sink.model_dump_json()): sink for name, sink in config.sinks.items()}
        for key, task in list(self._sinks.items()):
            if task.done() or key not in wanted:
                self._sinks.pop(key).cancel()
        for key in wanted.keys() - self._sinks.keys():
            times = (config.turns.retry_base_seconds, self._timeout)
            sink = Sink(key[0], wanted[key], node.database, node.http, *times)
            self._sinks[key] = self._loops.spawn("sink", sink.serve())

    async def _measure(self) -> None:
        node = self._node
        for topic in feed.TABLES:
            await feed.stamp(node.database, topic)
        holds, stalled_seconds = await reconciling.vital_signs(node.pool)
        telemetry.open_holds.set(holds)
        telemetry.stalled_age.set(stalled_seconds)
        for kind, seconds in (await reconciling.overdue_work(node.pool)).items():
            telemetry.overdue_work.set(seconds, {"kind": kind})
        for name, sink in node.config.sinks.items():
            status = await sink_status(node.pool, name, sink.topic)
            telemetry.sink_lag.set(status.lag_seconds, {"sink": name})
            telemetry.sink_parked.set(status.parked_count, {"sink": name})
