"""`turngate dev`: everything on one machine."""

import os
import secrets
import signal
import sys
from contextlib import suppress
from pathlib import Path

import uvloop

from ..billing.credit import grant
from ..contracts.config import load_config
from ..contracts.errors import AlreadyExists
from ..contracts.models import ProviderFailure
from ..contracts.proxies import loopback_exemption
from ..contracts.settings import Settings, load_settings
from ..db.queries import accounts, api_keys
from ..devstack.stack import EMBEDDED, Stack, embedded_variables, read_env, write_env
from ..process.node import Node
from ..providers.catalog import Catalog
from ..providers.keys import KeyRing
from .migration import prepare
from .observability import configure_logging, exporting
from .serving import Role, serve_until_stopped

DEV_ACCOUNT = "dev"
DEV_CREDIT_MICROS = 100_000_000
# Whoever presses Ctrl-C wants their prompt back, and the next start takes the turns up again.
_DRAIN_SECONDS = 2


def run_everything(path: Path | None, data_dir: Path, with_worker: bool) -> None:
    for name in embedded_variables(os.environ):
        del os.environ[name]
    given = load_settings()
    # Python tools, and shells that load the `env` file, bring HTTP clients of their own.
    os.environ.update(loopback_exemption())
    path = path or given.config
    config = load_config(path)
    catalog = Catalog(config)
    if catalog.default:
        try:
            KeyRing(catalog.providers[catalog.find("").provider], config.folder).pick("")
        except ProviderFailure as failure:
            print(f"Warning: {failure.message}, so {catalog.default} will fail.", file=sys.stderr)
    configure_logging(
        given.log_level if "log_level" in given.model_fields_set else "warning", as_json=False
    )
    # Until the node takes the signal over, it unwinds the stack that is starting.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Stack(data_dir, usual_ports=True) as stack:
        (data_dir / "env").unlink(missing_ok=True)
        kept = read_env(data_dir / "keys")
        env = stack.start() | {EMBEDDED: stack.embedded_addresses}
        admin_key = kept.get("TURNGATE_ADMIN_KEY") or f"tg_admin_{secrets.token_urlsafe(24)}"
        env["TURNGATE_ADMIN_KEY"] = given.require("admin_key") if given.admin_key else admin_key
        secret_keys = kept.get("TURNGATE_SECRET_KEYS") or secrets.token_hex(32)
        env["TURNGATE_SECRET_KEYS"] = (
            given.require("secret_keys") if given.secret_keys else secret_keys
        )
        # Before anything can be encrypted under it.
        write_env(data_dir / "keys", kept := kept | {"TURNGATE_SECRET_KEYS": secret_keys})
        if path:
            env["TURNGATE_CONFIG"] = str(path.resolve())
        listen = (
            given.listen if "listen" in given.model_fields_set else f"127.0.0.1:{stack.port(7470)}"
        )
        http_listen = given.http_listen or f"127.0.0.1:{stack.port(7480)}"
        settings = Settings.from_env(env, listen=listen, http_listen=http_listen)

        async def announce(node: Node) -> None:
            env["TURNGATE_ADDRESS"] = f"{listen.rpartition(':')[0]}:{node.api_port}"
            scheme, host = (
                "https" if settings.tls_cert_file else "http",
                http_listen.rpartition(":")[0],
            )
            env["TURNGATE_HTTP_URL"] = f"{scheme}://{host or '127.0.0.1'}:{node.http_port}"
            env["TURNGATE_API_KEY"] = await _dev_key(node, kept.get("TURNGATE_API_KEY", ""))
            write_env(
                data_dir / "keys",
                kept | {k: env[k] for k in ("TURNGATE_ADMIN_KEY", "TURNGATE_API_KEY")},
            )
            write_env(data_dir / "env", env | loopback_exemption())
            print(f"Turngate is ready on {env['TURNGATE_ADDRESS']}.", flush=True)
            print(f"For OpenAI's clients: {env['TURNGATE_HTTP_URL']}/v1")
            if ui := env.get("TURNGATE_TEMPORAL_UI"):
                print(f"Temporal UI: {ui}")
            print(
                f"In another shell: set -a; . {data_dir / 'env'}; set +a; turngate chat", flush=True
            )

        async def run() -> None:
            await prepare(settings, create_bucket=True)
            roles: list[Role] = ["api", "worker"] if with_worker else ["api"]
            await serve_until_stopped(settings, path, roles, announce, _DRAIN_SECONDS)

        try:
            with exporting(settings, "dev"):
                uvloop.run(run())
        finally:
            (data_dir / "env").unlink(missing_ok=True)


async def _dev_key(node: Node, kept: str) -> str:
    """The key of a funded account, which stays the same from one start to the next."""
    if await api_keys.authenticate(node.pool, kept):
        return kept
    with suppress(AlreadyExists):
        await accounts.create_account(node.pool, DEV_ACCOUNT)
    await node.writer.apply(
        lambda draft: grant(draft, DEV_ACCOUNT, DEV_CREDIT_MICROS, "turngate dev")
    )
    return (await api_keys.create_key(node.pool, DEV_ACCOUNT)).secret
