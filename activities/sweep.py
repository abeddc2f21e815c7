"""The scheduled sweep, which removes what has had its time."""

import asyncio
from datetime import timedelta
from functools import partial

from temporalio import activity
from temporalio.exceptions import ApplicationError

from ..artifacts import store
from ..contracts import temporal
from ..db.queries import retention, workers
from ..process.node import Node
from ..turns.sessions import hide


class Sweep:
    def __init__(self, node: Node) -> None:
        self._node = node

    @activity.defn(name=temporal.SWEEP_ACTIVITY)
    async def run(self) -> None:
        sweeping = asyncio.create_task(self.enforce_retention())
        stopping = asyncio.create_task(activity.wait_for_worker_shutdown())
        try:
            while not sweeping.done():
                if stopping.done():
                    raise ApplicationError("its worker shut down")
                activity.heartbeat()
                await asyncio.wait([sweeping, stopping], timeout=10, return_when="FIRST_COMPLETED")
            sweeping.result()
        finally:
            sweeping.cancel()
            stopping.cancel()

    async def enforce_retention(self) -> None:
        node, database, kept = self._node, self._node.database, self._node.config.retention
        while await retention.prune_deltas(database, timedelta(seconds=kept.delta_seconds)):
            pass
        idle_for = timedelta(seconds=kept.session_seconds or 0)
        while idle_for and (idle := await retention.idle_sessions(database, idle_for)):
            for session_id in idle:
                if await node.writer.change_session(session_id, partial(hide, idle_for=idle_for)):
                    await retention.purge(database, session_id)
        for session_id in await retention.hidden_sessions(database):
            await retention.purge(database, session_id)
        sinks = [name for name, sink in node.config.sinks.items() if sink.topic == "turns"]
        await retention.prune_notices(database, timedelta(seconds=kept.notice_seconds), sinks)
        await retention.delete_expired(database)
        await retention.prune_file_versions(database, timedelta(seconds=kept.artifact_seconds))
        await workers.forget_old(node.pool)
        # Last, so that an outage of S3 holds up nothing else.
        while await store.sweep(database, node.bucket):
            pass
