"""One tick of a schedule. Postgres decides whether it starts a turn."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from ..contracts import temporal


@workflow.defn(name=temporal.FIRING_WORKFLOW)
class FiringWorkflow:
    @workflow.run
    async def run(self, schedule_id: str) -> str:
        info = workflow.info()
        time = info.typed_search_attributes.get(temporal.SCHEDULED_TIME) or info.start_time
        outcome: str = await workflow.execute_activity(
            temporal.FIRE_ACTIVITY,
            temporal.FiringArgs(schedule_id, time.isoformat()),
            result_type=str,
            start_to_close_timeout=timedelta(seconds=30),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
        )
        return outcome
