"""The arguments of the commands for sessions, turns, stored agents and users."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from .billing_commands import Format

sessions = typer.Typer(help="Find, show, export and import sessions.", no_args_is_help=True)
turns = typer.Typer()
agents = typer.Typer(help="Store, list and delete agents.", no_args_is_help=True)
users = typer.Typer(help="Erase a user.", no_args_is_help=True)
GROUPS = {"sessions": sessions, "turns": turns, "agents": agents, "users": users}

Model = Annotated[str, typer.Option(help="A configured model. The default is the server's.")]
Tools = Annotated[list[str] | None, typer.Option("--tool", help="Offer this tool. Repeatable.")]
Instructions = Annotated[str, typer.Option(help="The agent's instructions.")]
AgentName = Annotated[
    str, typer.Option("--agent", help="A stored agent, such as support or support@3.")
]
Session = Annotated[str, typer.Argument(metavar="SESSION")]
Name = Annotated[str, typer.Argument(metavar="NAME")]
Account = Annotated[
    str,
    typer.Option(
        help="Read this account in Postgres, as an operator. The default is the API key's."
    ),
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY=VALUE", help="A label of the session. Repeatable."),
]
Count = Annotated[int, typer.Option(min=1, max=10_000, help="The most to show.")]
InputFile = Annotated[Path, typer.Argument(metavar="FILE", help="Or - for standard input.")]


def _labels(given: list[str] | None) -> dict[str, str]:
    if bad := [label for label in given or () if "=" not in label]:
        raise typer.BadParameter(f"{bad[0]!r} is not KEY=VALUE", param_hint="--label")
    return dict(label.split("=", 1) for label in given or ())


@sessions.command("list")
def list_sessions(
    account: Account = "",
    user: Annotated[str, typer.Option(help="Only those that this user owns.")] = "",
    label: Labels = None,
    workspace: Annotated[str | None, typer.Option(help="Only this workspace's.")] = None,
    order_by: Annotated[
        Literal["create_time", "update_time"], typer.Option(help="What makes one newer.")
    ] = "update_time",
    count: Count = 50,
    output: Format = "table",
) -> None:
    """List sessions, newest first."""
    from ..contracts import pb
    from . import finding

    request = pb.ListSessionsRequest(
        user=user, labels=_labels(label), workspace=workspace, order_by=order_by
    )
    finding.list_sessions(account, request, count, output)


@sessions.command()
def show(session: Session, account: Account = "") -> None:
    """Show a session and its turns, with links to their workflows."""
    from . import finding

    finding.show_session(account, session)


@sessions.command()
def files(session: Session, output: Format = "table") -> None:
    """List what is in a session's working folder."""
    from . import session_calls

    session_calls.list_files(session, output)


@sessions.command("file")
def file_url(session: Session, path: str) -> None:
    """Print a URL from which one of those files can be downloaded for five minutes."""
    from . import session_calls

    session_calls.print_file_url(session, path)


@sessions.command()
def export(
    session: Session,
    with_files: Annotated[
        bool, typer.Option("--with-files", help="Include the bytes of images and files.")
    ] = False,
) -> None:
    """Print the history of a session's ended turns, as JSON Lines."""
    from . import session_calls

    session_calls.export(session, with_files)


@sessions.command("import")
def import_(
    file: InputFile,
    model: Model = "",
    tool: Tools = None,
    instructions: Instructions = "",
    agent: AgentName = "",
    user: Annotated[str, typer.Option(help="Who owns the session.")] = "",
    workspace: Annotated[str, typer.Option(help="The session's workspace.")] = "",
    title: Annotated[str, typer.Option(help="The session's title.")] = "",
    label: Labels = None,
) -> None:
    """Make a session from an export or from Chat Completions messages, and print its id."""
    from ..contracts import pb
    from . import session_calls

    given = pb.Agent(
        model=model, instructions=instructions, tools=[pb.ToolRef(name=t) for t in tool or ()]
    )
    request = pb.CreateSessionRequest(
        agent=given,
        agent_name=agent,
        user=user,
        workspace=workspace,
        title=title,
        labels=_labels(label),
    )
    session_calls.import_file(file, request)


@turns.callback(invoke_without_command=True)
def stillest(
    context: typer.Context,
    session: Annotated[
        str | None, typer.Option(help="Only this session's, queued ones too.")
    ] = None,
    count: Count = 50,
) -> None:
    """List the active turns that have stood still longest. `turns list` finds a user's."""
    from . import inspection

    if not context.invoked_subcommand:
        inspection.list_active(session, count)


@turns.command("list")
def list_turns(
    account: Account = "",
    user: Annotated[str, typer.Option(help="Only this user's.")] = "",
    state: Annotated[
        list[str] | None,
        typer.Option(help="queued, running, waiting, completed, failed or cancelled. Repeatable."),
    ] = None,
    session: Annotated[str, typer.Option(help="Only this session's, oldest first.")] = "",
    count: Count = 50,
    output: Format = "table",
) -> None:
    """List an account's turns, newest first, with links to their workflows."""
    from ..contracts import pb
    from . import finding

    request = pb.ListTurnsRequest(session_id=session, user=user)
    for name in state or ():
        if (value := f"TURN_STATE_{name.upper()}") not in pb.TurnState.keys()[1:]:
            raise typer.BadParameter(f"{name!r} is not the state of a turn", param_hint="--state")
        request.states.append(pb.TurnState.Value(value))
    finding.list_turns(account, request, count, output)


@agents.command()
def put(
    file: InputFile,
    name: Annotated[
        str, typer.Option(help="The default is the file's `name`, or else its own.")
    ] = "",
) -> None:
    """Store an agent from a TOML or JSON file, and print its name and version."""
    from . import session_calls

    session_calls.put_agent(file, name)


@agents.command("list")
def list_agents(output: Format = "table") -> None:
    """List the latest version of each."""
    from . import session_calls

    session_calls.list_agents(output)


@agents.command("show")
def show_agent(name: Name) -> None:
    """Print an agent as JSON, which `put` reads."""
    from . import session_calls

    session_calls.show_agent(name)


@agents.command("delete")
def delete_agent(name: Name) -> None:
    """Withdraw a name. Sessions that use it go on."""
    from . import session_calls

    session_calls.delete_agent(name)


@users.command()
def erase(user: Annotated[str, typer.Argument(metavar="USER")]) -> None:
    """Remove every session that the user owns or has spoken in, and all else of theirs. Waits for that."""
    from . import session_calls

    session_calls.erase_user(user)
