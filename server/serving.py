"""Running a server process in one or both roles, until a signal stops it."""

import asyncio
import gc
import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Literal

import structlog
import uvloop

from ..contracts.config import Config, load_config
from ..contracts.settings import Settings, load_settings
from ..dispatch.polls import until_polls_can_be_ended
from ..isolation.threads import BLOCKING_CALLS
from ..process.node import Node, open_node
from .observability import configure_logging, exporting, operations_endpoint

log = structlog.get_logger()
_LAST_SECONDS = 10
Role = Literal["api", "worker"]


@asynccontextmanager
async def running(settings: Settings, config: Config, *roles: Role) -> AsyncIterator[Node]:
    """Leaving the block drains the node."""
    async with (
        open_node(settings, config, runs_turns="worker" in roles) as node,
        AsyncExitStack() as stack,
    ):
        # Each role loads only its own libraries.
        if "api" in roles:
            from .api_role import serving_api

            await stack.enter_async_context(serving_api(node))
        if "worker" in roles:
            from .worker_role import working

            await stack.enter_async_context(working(node))
        stack.callback(node.stop)
        yield node


async def serve_until_stopped(
    settings: Settings,
    path: Path | None,
    roles: list[Role],
    on_ready: Callable[[Node], Awaitable[None]] | None = None,
    usual_drain_seconds: float | None = None,
) -> None:
    """`usual_drain_seconds` applies if the configuration sets no `drain_seconds`."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(BLOCKING_CALLS)
    started: list[Node] = []

    async def readiness() -> dict[str, str]:
        return await started[0].readiness() if started else {"process": "starting"}

    async with (
        operations_endpoint(settings.ops_listen, readiness),
        running(settings, load_config(path), *roles) as node,
    ):
        for stop in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(stop, _on_stop_signal, node, usual_drain_seconds)
        loop.add_signal_handler(
            signal.SIGHUP, lambda: node.database.background.spawn("reload", node.reload(path))
        )
        # What start-up has loaded is never garbage, so the collector need not look at it again.
        gc.freeze()
        if on_ready:
            await on_ready(node)
        if roles == ["worker"]:
            await until_polls_can_be_ended(node.temporal, node.id)
        started.append(node)
        log.info("ready", roles=roles, **({"port": node.api_port} if node.api_port else {}))
        await node.drain.begun.wait()
        log.info("draining")
        last_resort = asyncio.create_task(_abandon_if_stuck(node))
    last_resort.cancel()


def _on_stop_signal(node: Node, usual_drain_seconds: float | None) -> None:
    if node.drain.begun.is_set():
        log.warning("a second signal cuts the drain short")
        node.drain.cut_short()
    else:
        node.drain.begin(node.config.turns.drain_seconds or usual_drain_seconds)


async def _abandon_if_stuck(node: Node) -> None:
    """With Temporal away, its SDK would go on reporting attempts for minutes. Nothing is lost."""
    await node.drain.over.wait()
    await asyncio.sleep(_LAST_SECONDS)
    log.error("the drain did not end in time")
    os._exit(1)


def serve(role: Role, path: Path | None) -> None:
    settings = load_settings()
    configure_logging(settings.log_level)
    if role == "api":
        settings.require("admin_key")
    with exporting(settings, role):
        uvloop.run(serve_until_stopped(settings, path or settings.config, [role]))
    # Python waits at exit for any thread that an operator's tool has started and left running.
    last_resort = threading.Timer(_LAST_SECONDS, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()
