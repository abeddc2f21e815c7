"""The commands that run servers: `api`, `worker`, `migrate` and `dev`."""

import asyncio
import gc
import secrets
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import structlog
import uvloop

from ..artifacts.bucket import Bucket
from ..contracts import pb
from ..contracts.config import load_config
from ..contracts.errors import AlreadyExists
from ..contracts.settings import Settings, load_settings
from ..db import accounts
from ..db.database import Database
from ..db.migrate import migrate
from ..db.transaction import transaction
from ..providers.catalog import Catalog
from ..testing.stack import Stack, free_port, read_env, write_env
from ..wakes import connection
from .node import Node, Role, running
from .observability import configure_logging, exporting, operations_endpoint

log = structlog.get_logger()
DEV_ACCOUNT = "dev"
DEV_CREDIT_MICROS = 100_000_000


async def _serve(
    settings: Settings,
    path: Path | None,
    roles: list[Role],
    on_ready: Callable[[Node], Awaitable[None]] | None = None,
) -> None:
    loop = asyncio.get_running_loop()
    started: list[Node] = []

    async def readiness() -> dict[str, str]:
        return await started[0].readiness() if started else {"process": "starting"}

    async with (
        operations_endpoint(settings.ops_listen, readiness),
        running(settings, load_config(path), *roles) as node,
    ):
        for stop in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(stop, node.stopping.set)
        loop.add_signal_handler(
            signal.SIGHUP, lambda: node.database.background.spawn("reload", node.reload(path))
        )
        started.append(node)
        # What start-up has loaded is never garbage, so the collector need not look at it again.
        gc.freeze()
        gc.set_threshold(20_000)
        if on_ready:
            await on_ready(node)
        log.info("ready", roles=roles, **({"port": node.api_port} if node.api_port else {}))
        await node.stopping.wait()
        log.info("draining")


def serve(role: Role, path: Path | None) -> None:
    settings = load_settings()
    configure_logging(settings.log_level)
    if role == "api":
        settings.require("admin_key")
    with exporting(settings, role):
        uvloop.run(_serve(settings, path or settings.config, [role]))


async def prepare(settings: Settings) -> None:
    await migrate(settings.direct_database)
    await connection.register(await connection.connect(settings), settings.temporal_task_queue)


def migrate_all(path: Path | None) -> None:
    settings = load_settings()
    Catalog(load_config(path or settings.config))
    asyncio.run(prepare(settings))
    print("The schema, the search attributes and the sweep's schedule are up to date.")


def dev(path: Path | None, data_dir: Path, with_worker: bool) -> None:
    given = load_settings()
    path = path or given.config
    Catalog(load_config(path))
    configure_logging(
        given.log_level if "log_level" in given.model_fields_set else "warning", as_json=False
    )
    # Until the node takes the signal over, it unwinds the stack that is starting.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Stack(data_dir) as stack:
        (data_dir / "env").unlink(missing_ok=True)
        kept = read_env(data_dir / "keys")
        env = stack.start(usual_ports=True)
        admin_key = kept.get("TURNGATE_ADMIN_KEY") or f"tg_admin_{secrets.token_urlsafe(24)}"
        env["TURNGATE_ADMIN_KEY"] = given.require("admin_key") if given.admin_key else admin_key
        if path:
            env["TURNGATE_CONFIG"] = str(path.resolve())
        listen = (
            given.listen if "listen" in given.model_fields_set else f"127.0.0.1:{free_port(7470)}"
        )
        settings = Settings.from_env(env, listen=listen)

        async def announce(node: Node) -> None:
            env["TURNGATE_ADDRESS"] = f"{listen.rpartition(':')[0]}:{node.api_port}"
            env["TURNGATE_API_KEY"] = await _dev_key(
                node.database, kept.get("TURNGATE_API_KEY", "")
            )
            write_env(
                data_dir / "keys", {k: env[k] for k in ("TURNGATE_ADMIN_KEY", "TURNGATE_API_KEY")}
            )
            write_env(data_dir / "env", env)
            print(f"Turngate is ready on {env['TURNGATE_ADDRESS']}.", flush=True)
            if ui := env.get("TURNGATE_TEMPORAL_UI"):
                print(f"Temporal UI: {ui}")
            print(
                f"In another shell: set -a; . {data_dir / 'env'}; set +a; turngate chat", flush=True
            )

        async def run() -> None:
            await prepare(settings)
            if stack.s3:
                await Bucket(settings).create_if_missing()
            await _serve(settings, path, ["api", "worker"] if with_worker else ["api"], announce)

        try:
            with exporting(settings, "dev"):
                uvloop.run(run())
        finally:
            (data_dir / "env").unlink(missing_ok=True)


async def _dev_key(database: Database, kept: str) -> str:
    """The key of a funded account, which stays the same from one start to the next."""
    if await accounts.authenticate(database.pool, kept):
        return kept
    with suppress(AlreadyExists):
        await accounts.create_account(database, DEV_ACCOUNT, {})
    granted = pb.CreditGranted(amount_micros=DEV_CREDIT_MICROS, request_id="turngate dev")
    async with transaction(database) as tx:
        await accounts.move_money(
            tx, DEV_ACCOUNT, pb.BillingEvent(credit_granted=granted), DEV_CREDIT_MICROS
        )
    return (await accounts.create_key(database.pool, DEV_ACCOUNT)).secret
