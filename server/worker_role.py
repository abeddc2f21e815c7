"""A worker, as a part of a process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from importlib.metadata import version

from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from ..activities.attempt import TurnActivities
from ..activities.guard import TICKS_PER_TIMEOUT
from ..activities.schedules import Firings
from ..activities.sweep import Sweep
from ..activities.upkeep import Upkeep
from ..contracts.errors import SetupError
from ..db.notifications import ATTEMPTS
from ..dispatch import connection
from ..process.node import Node
from ..workflows.firing import FiringWorkflow
from ..workflows.sweep import SweepWorkflow
from ..workflows.turn import LONGEST_ATTEMPT, TurnWorkflow

WORKFLOWS = [TurnWorkflow, SweepWorkflow, FiringWorkflow]


def _worker(node: Node) -> Worker:
    turns, activities = node.config.turns, TurnActivities(node)
    timeout = timedelta(seconds=turns.attempt_timeout_seconds)
    return Worker(
        node.temporal,
        task_queue=node.settings.temporal_task_queue,
        identity=node.id,
        # By default it is a hash of every loaded module, which is slow and tells an SRE nothing.
        build_id=version("turngate"),
        workflows=WORKFLOWS,
        activities=[
            activities.run_attempt,
            activities.cancel_turn,
            Sweep(node).run,
            Firings(node).fire,
        ],
        # The tests replay every path in the sandbox. Here it would only add CPU to each turn.
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=node.config.limits.attempts,
        max_heartbeat_throttle_interval=timeout / TICKS_PER_TIMEOUT / 2,
        # A dead worker's cached workflows must not hold up their turns' recovery.
        sticky_queue_schedule_to_start_timeout=max(timeout / 6, timedelta(seconds=1)),
        # The node's drain decides when attempts are cut short, since a second signal may do so too.
        graceful_shutdown_timeout=LONGEST_ATTEMPT,
    )


@asynccontextmanager
async def working(node: Node) -> AsyncIterator[None]:
    if missing := await connection.missing_attributes(node.temporal):
        raise SetupError(
            f"Temporal lacks the search attribute {missing[0]}: run `turngate migrate`"
        )
    node.database.notifications.listen(ATTEMPTS)
    upkeep = Upkeep(node)
    await upkeep.start()
    worker = _worker(node)
    polling = asyncio.create_task(worker.run())
    polling.add_done_callback(lambda _: node.stop())
    try:
        await asyncio.sleep(0)
        yield
    finally:
        await worker.shutdown()
        await node.drain.over.wait()
        await upkeep.stop()
        await polling
