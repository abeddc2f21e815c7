"""The arguments of the commands for schedules."""

from typing import Annotated

import typer

from .billing_commands import Format
from .session_commands import AgentName

schedules = typer.Typer(help="Start turns by the clock.", no_args_is_help=True)
GROUPS = {"schedules": schedules}
Schedule = Annotated[str, typer.Argument(metavar="SCHEDULE")]


@schedules.command()
def create(
    cron: Annotated[str, typer.Argument(help="Such as '0 9 * * MON-FRI'.")],
    input: Annotated[str, typer.Argument(help="What each turn is asked.")],
    session: Annotated[str, typer.Option(help="Run in this session, and not in new ones.")] = "",
    agent: AgentName = "",
    time_zone: Annotated[str, typer.Option(help="Such as Europe/Lisbon.")] = "UTC",
    user: Annotated[str, typer.Option(help="Whose turns they are.")] = "",
) -> None:
    """Create a schedule, for a session or for a stored agent."""
    from . import schedule_calls

    where = {"session_id": session, "agent_name": agent, "time_zone": time_zone, "user": user}
    schedule_calls.show(lambda client: client.create_schedule(cron, input, **where))


@schedules.command("list")
def list_schedules(output: Format = "table") -> None:
    """Show each schedule, with its last firing."""
    from . import schedule_calls

    schedule_calls.list_schedules(output)


@schedules.command()
def pause(schedule: Schedule) -> None:
    """Stop it from firing."""
    from . import schedule_calls

    schedule_calls.show(lambda client: client.pause_schedule(schedule))


@schedules.command()
def resume(schedule: Schedule) -> None:
    """Let it fire again, from its next time on."""
    from . import schedule_calls

    schedule_calls.show(lambda client: client.resume_schedule(schedule))


@schedules.command()
def trigger(schedule: Schedule) -> None:
    """Fire it now."""
    from . import schedule_calls

    schedule_calls.trigger(schedule)


@schedules.command()
def delete(schedule: Schedule) -> None:
    """Delete a schedule. A turn that it has started goes on."""
    from . import schedule_calls

    schedule_calls.delete(schedule)
