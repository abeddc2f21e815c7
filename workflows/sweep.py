"""The scheduled sweep, which enforces retention."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from ..contracts import temporal


@workflow.defn(name=temporal.SWEEP_WORKFLOW)
class SweepWorkflow:
    @workflow.run
    async def run(self) -> None:
        # Whatever this run leaves, the next one takes.
        await workflow.execute_activity(
            temporal.SWEEP_ACTIVITY,
            start_to_close_timeout=timedelta(hours=1),
            heartbeat_timeout=timedelta(minutes=1),
            retry_policy=RetryPolicy(maximum_attempts=3),
        )
