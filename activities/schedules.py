"""A worker's part in schedules: firing them, and keeping Temporal's list the same as Postgres's."""

from datetime import UTC, datetime, timedelta

import structlog
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from ..contracts import temporal
from ..db.queries import schedules
from ..process.node import Node
from ..service.firing import fire_due

log = structlog.get_logger()
# By then Temporal's tick is not coming: it lacked the schedule, or the clocks have skipped that time.
_GRACE = timedelta(minutes=1)


class Firings:
    def __init__(self, node: Node) -> None:
        self._node = node

    @activity.defn(name=temporal.FIRE_ACTIVITY)
    async def fire(self, args: temporal.FiringArgs) -> str:
        tick = datetime.fromisoformat(args.time).astimezone(UTC)
        try:
            firing = await fire_due(self._node, args.schedule_id, tick)
        except Exception as error:
            log.warning("a schedule did not fire", schedule=args.schedule_id, exc_info=True)
            # The message may quote content, which never goes to Temporal.
            raise ApplicationError("see the worker's log", type=type(error).__name__) from None
        return f"{firing.outcome} {firing.turn_id}".strip() if firing else "nothing was due"


async def mend(node: Node) -> None:
    """A row is committed before Temporal hears of it. So with Temporal read first, a stray is one."""
    try:
        paused = await node.clocks.list()
        overdue = await schedules.lateness(node.pool, _GRACE)
        if missing := overdue.keys() - paused.keys():
            await schedules.mark_unsent(node.pool, sorted(missing))
        for stray in paused.keys() - overdue.keys():
            await node.clocks.delete(stray)
    except RPCError as error:
        log.warning("schedules could not be compared with Temporal's", error=str(error))
        return
    for schedule_id, is_overdue in overdue.items():
        # An SRE who has paused it in Temporal means it to stay still.
        if is_overdue and not paused.get(schedule_id):
            await fire_due(node, schedule_id, None)
