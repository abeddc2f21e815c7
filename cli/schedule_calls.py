"""The work of the commands in `schedule_commands`."""

from collections.abc import Awaitable, Callable

from ..client import AsyncClient
from ..contracts import pb
from .remote import with_client
from .tables import Row, print_rows
from .terminal import printable

_KEY = "TURNGATE_API_KEY"


def _in_words(firing: pb.Firing) -> str:
    return f"{firing.outcome}: {firing.reason or firing.turn_id}" if firing.outcome else ""


def _row(schedule: pb.Schedule) -> Row:
    last = schedule.last_firing
    return {
        "id": schedule.id,
        "cron": schedule.cron,
        "time_zone": schedule.time_zone,
        "runs": schedule.session_id or schedule.agent_name,
        "user": schedule.user,
        "next": "paused" if schedule.paused else schedule.next_time.ToJsonString(),
        "last": last.time.ToJsonString() if last.outcome else "",
        "outcome": _in_words(last),
    }


def _print(found: list[pb.Schedule], output: str = "table") -> None:
    print_rows(list(_row(pb.Schedule())), [_row(schedule) for schedule in found], output)


def show(call: Callable[[AsyncClient], Awaitable[pb.Schedule]]) -> None:
    _print([with_client(call, _KEY)])


def list_schedules(output: str) -> None:
    _print(with_client(lambda client: client.list_schedules(), _KEY), output)


def trigger(schedule_id: str) -> None:
    firing = with_client(lambda client: client.trigger_schedule(schedule_id), _KEY)
    print(printable(_in_words(firing)))


def delete(schedule_id: str) -> None:
    with_client(lambda client: client.delete_schedule(schedule_id), _KEY)
    print(f"Deleted {schedule_id}.")
