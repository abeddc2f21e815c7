"""The Temporal Schedules that keep time. Each knows only its cron line and an id."""

from collections.abc import Iterable
from datetime import timedelta

from temporalio import client as temporal_client
from temporalio.client import Client, ScheduleCalendarSpec, ScheduleRange
from temporalio.common import Priority, SearchAttributePair, TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode

from ..contracts import temporal
from ..db.queries.schedules import Schedule

RPC_TIMEOUT = timedelta(seconds=5)


def _ranges(values: Iterable[int]) -> list[ScheduleRange]:
    ranges: list[ScheduleRange] = []
    for value in sorted(values):
        start = ranges.pop().start if ranges and ranges[-1].end == value - 1 else value
        ranges.append(ScheduleRange(start, value))
    return ranges


class Clocks:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue
        # Deployments that share a namespace must leave each other's schedules alone.
        self._prefix = f"{task_queue}/schedule/"

    def _definition(self, schedule: Schedule) -> temporal_client.Schedule:
        action = temporal_client.ScheduleActionStartWorkflow(
            temporal.FIRING_WORKFLOW,
            schedule.id,
            id=f"firing/{schedule.id}",
            task_queue=self._task_queue,
            typed_search_attributes=_labels(schedule),
            priority=Priority(fairness_key=schedule.account_id[-64:]),
        )
        # Temporal's own reading of a cron line wants both kinds of day to match.
        calendars = [
            ScheduleCalendarSpec(
                minute=_ranges(each.minutes),
                hour=_ranges(each.hours),
                day_of_month=_ranges(each.days),
                month=_ranges(each.months),
                day_of_week=_ranges(each.weekdays),
                comment=schedule.cron[:200],
            )
            for each in schedule.times.calendars()
        ]
        return temporal_client.Schedule(
            action,
            temporal_client.ScheduleSpec(calendars=calendars, time_zone_name=schedule.time_zone),
            temporal_client.SchedulePolicy(
                overlap=temporal_client.ScheduleOverlapPolicy.BUFFER_ONE
            ),
            temporal_client.ScheduleState(paused=schedule.is_paused),
        )

    async def put(self, schedule: Schedule) -> None:
        """Only whether it is paused can differ from what Temporal has."""
        name = self._prefix + schedule.id
        try:
            await self._client.create_schedule(
                name,
                self._definition(schedule),
                search_attributes=_labels(schedule),
                rpc_timeout=RPC_TIMEOUT,
            )
        except temporal_client.ScheduleAlreadyRunningError:
            handle = self._client.get_schedule_handle(name)
            change = handle.pause if schedule.is_paused else handle.unpause
            await change(note="Set through Turngate's API", rpc_timeout=RPC_TIMEOUT)

    async def delete(self, schedule_id: str) -> None:
        handle = self._client.get_schedule_handle(self._prefix + schedule_id)
        try:
            await handle.delete(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise

    async def list(self) -> dict[str, bool]:
        """Whether each is paused. Temporal's list lags a little behind its changes."""
        return {
            each.id.removeprefix(self._prefix): bool(each.schedule and each.schedule.state.paused)
            async for each in await self._client.list_schedules(rpc_timeout=RPC_TIMEOUT)
            if each.id.startswith(self._prefix)
        }


def _labels(schedule: Schedule) -> TypedSearchAttributes:
    return TypedSearchAttributes([SearchAttributePair(temporal.ACCOUNT, schedule.account_id)])
