"""The `turngate` command. Commands import what they need when they run, so `--help` is quick."""

import asyncio
import gc
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..contracts.errors import Outage, Refusal, SetupError
from . import billing_commands, credential_commands, schedule_commands, session_commands
from .session_commands import AgentName, Instructions, Model, Tools

app = typer.Typer(
    help="Durable, fenced, billed turns for LLM agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", help="The configuration file. The default is TURNGATE_CONFIG."),
]
SessionId = Annotated[str, typer.Option("--session", help="Go on with this session.")]
User = Annotated[str, typer.Option(help="Whose turns they are, for notes, credentials and limits.")]
TurnId = Annotated[str, typer.Argument(help="A turn's id, or its workflow's.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"turngate {version('turngate')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command()
def dev(
    config: ConfigFile = None,
    data_dir: Annotated[Path, typer.Option(help="Keeps the data, logs and `env`.")] = Path(
        ".turngate"
    ),
    worker: Annotated[bool, typer.Option(help="Run a worker too.")] = True,
) -> None:
    """Run everything on this machine: Postgres, Temporal, S3, the API and a worker.

    If a usual port is taken, it chooses another and keeps it across restarts.
    """
    from ..server.dev import run_everything

    run_everything(config, data_dir, worker)


@app.command()
def simulate(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8089,
) -> None:
    """Serve a model that echoes, and print its configuration. `/TOOL {...}` makes it call a tool."""
    from . import simulation

    simulation.simulate(port)


@app.command()
def api(config: ConfigFile = None) -> None:
    """Serve the API, over gRPC and HTTP."""
    from ..server import serving

    serving.serve("api", config)


@app.command()
def worker(config: ConfigFile = None) -> None:
    """Run turns."""
    from ..server import serving

    serving.serve("worker", config)


@app.command()
def migrate(
    config: ConfigFile = None,
    create_bucket: Annotated[
        bool, typer.Option(help="Also create the S3 bucket if it is missing.")
    ] = False,
) -> None:
    """Bring Postgres and Temporal up to date."""
    from ..server import migration

    migration.migrate_all(config, create_bucket)
    print("The schema, the search attributes and the sweep's schedule are up to date.")


@app.command()
def run(
    prompt: Annotated[str, typer.Argument(help="The input, or - to read it from standard input.")],
    model: Model = "",
    session: SessionId = "",
    tool: Tools = None,
    instructions: Instructions = "",
    agent: AgentName = "",
    user: User = "",
    attach: Annotated[
        list[Path] | None, typer.Option(help="A file to send. Repeat for more.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the ended turn.")] = False,
) -> None:
    """Run one turn and stream its answer. Exits 1 unless it completes."""
    from . import conversation

    setup = conversation.Setup(session, model, instructions, tool or [], agent, user)
    raise typer.Exit(
        conversation.run(
            setup, sys.stdin.read() if prompt == "-" else prompt, attach or [], as_json
        )
    )


@app.command()
def chat(
    model: Model = "",
    session: SessionId = "",
    tool: Tools = None,
    instructions: Instructions = "",
    agent: AgentName = "",
    user: User = "",
) -> None:
    """Talk to an agent.

    `/attach FILE` adds a file to the next message, and the up arrow brings back earlier ones.
    Alt-Enter starts a new line. Typing during a turn steers it, Ctrl-C cancels it, and Ctrl-D leaves.
    """
    from . import conversation

    conversation.chat(conversation.Setup(session, model, instructions, tool or [], agent, user))


@app.command()
def cancel(turn: TurnId) -> None:
    """Cancel any account's turn."""
    from . import inspection

    inspection.cancel(turn.removeprefix("turn/"))


@app.command()
def inspect(
    turn: TurnId,
    step: Annotated[
        int | None, typer.Option(help="Print what the model was shown in this step.")
    ] = None,
) -> None:
    """Print a turn's timeline: attempts, calls, waits, refused writes and cost."""
    from . import inspection

    inspection.inspect(turn.removeprefix("turn/"), step)


@app.command()
def audit() -> None:
    """Check the promises against the stored data. Exits 1 and names each breach."""
    from ..contracts.settings import load_settings
    from ..ops.audit import find_breaches

    found = asyncio.run(find_breaches(load_settings()))
    for breach in found:
        print(f"BREACH {breach.check}: {breach.subject}: {breach.problem}")
    print(f"{len(found)} breaches." if found else "No breaches.")
    raise typer.Exit(int(bool(found)))


@app.command()
def workers(output: billing_commands.Format = "table") -> None:
    """List the live workers, with their version and the attempts that each runs."""
    from ..contracts.settings import load_settings
    from ..ops.fleet import live_workers
    from .tables import print_rows

    rows = [
        {
            "id": worker.id,
            "version": worker.version or "unknown",
            "state": "draining" if worker.is_draining else "ready",
            "attempts": worker.attempts,
            "max_attempts": worker.max_attempts or "unknown",
            "seen_time": f"{worker.seen_time:%Y-%m-%dT%H:%M:%SZ}",
        }
        for worker in asyncio.run(live_workers(load_settings()))
    ]
    columns = ("id", "version", "state", "attempts", "max_attempts", "seen_time")
    print_rows(columns, rows, output)


@app.command()
def doctor(
    config: ConfigFile = None,
    models: Annotated[
        bool,
        typer.Option(
            "--models", help="Also make a real tool round trip on each model. It costs a little."
        ),
    ] = False,
) -> None:
    """Check each dependency, and say how to fix it."""
    from ..contracts.settings import load_settings
    from ..ops.diagnosis import diagnose

    settings, report = load_settings(), partial(print, flush=True)
    is_well = asyncio.run(diagnose(settings, config or settings.config, models, report))
    raise typer.Exit(int(not is_well))


app.command()(billing_commands.usage)
for name, group in (
    session_commands.GROUPS
    | schedule_commands.GROUPS
    | credential_commands.GROUPS
    | billing_commands.GROUPS
).items():
    app.add_typer(group, name=name)


def main() -> None:
    # At the usual threshold, collections take a good part of the time that imports and turns do.
    gc.set_threshold(20_000)
    try:
        app(prog_name="turngate")
    except (SetupError, Refusal, Outage) as error:
        sys.exit(f"turngate: {error}")
