"""All that lives as long as a server process does, whether it is the API, a worker or both."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import structlog
from temporalio.client import Client

from ..artifacts.bucket import Bucket
from ..artifacts.store import Store
from ..contracts.config import Config, load_config
from ..contracts.errors import SetupError
from ..contracts.settings import Settings
from ..credentials.refreshing import Refresher
from ..credentials.sealing import SecretKeys
from ..credentials.vault import Vault
from ..db.database import Database, open_database
from ..dispatch import connection
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.schedules import Clocks
from ..dispatch.workflows import Workflows
from ..providers.http import http_client
from ..tools.mcp_pool import McpPool
from ..tools.sandbox.cache import FolderCache
from ..turns.deltas import DeltaWriter
from ..turns.writer import Writer
from .drain import Drain
from .runtime import load_runtime

log = structlog.get_logger()


class Node:
    def __init__(
        self,
        settings: Settings,
        config: Config,
        database: Database,
        temporal: Client,
        http: aiohttp.ClientSession | None,
    ) -> None:
        """Only a node that runs turns has `http`, for providers and sinks."""
        self.id = f"{os.getpid()}@{socket.gethostname()}/{secrets.token_hex(4)}"
        self.settings, self.database, self.temporal, self.http = settings, database, temporal, http
        self.runtime = load_runtime(config, http, bwrap=settings.bwrap)
        self.pool = database.pool
        self.bucket = Bucket(settings)
        timeout = config.turns.attempt_timeout_seconds
        self.workflows = Workflows(temporal, settings.temporal_task_queue, timeout)
        self.clocks = Clocks(temporal, settings.temporal_task_queue)
        self.writer = Writer(database, Dispatcher(database, self.workflows))
        self.deltas = DeltaWriter(database, settings.busy_streams)
        self.mcp = McpPool()
        self.folders = FolderCache(config.limits)
        keys = SecretKeys(settings)
        refresher = Refresher(database, keys, http, self.id) if http else None
        self.vault = Vault(self.pool, keys, refresher)
        self.drain = Drain()
        self.api_port = self.http_port = 0
        self._reloading = asyncio.Lock()

    @property
    def config(self) -> Config:
        return self.runtime.config

    def store(self, account_id: str, root_session_id: str) -> Store:
        return Store(self.database, self.bucket, self.config, account_id, root_session_id)

    def stop(self) -> None:
        self.drain.begin(self.config.turns.drain_seconds)

    async def readiness(self) -> dict[str, str]:
        """The API needs only Postgres: turns that it accepts wait for Temporal."""
        pings = {"postgres": self.database.ping()}
        if self.http:
            pings["temporal"] = connection.ping(self.temporal)
        results = await asyncio.gather(*pings.values(), return_exceptions=True)
        found = {
            name: type(error.__cause__ or error).__name__ if error else "ok"
            for name, error in zip(pings, results, strict=True)
        }
        return found | {"process": "draining" if self.drain.begun.is_set() else "ok"}

    async def reload(self, path: Path | None) -> None:
        """Reloads that find the file as it is being served change nothing, so they merge."""
        async with self._reloading:
            try:
                config = load_config(path)
                if config == self.config:
                    log.info("the configuration is unchanged")
                    return
                runtime = await asyncio.to_thread(
                    load_runtime, config, self.http, self.runtime, self.settings.bwrap
                )
                await runtime.check_sandboxes()
                self.runtime = runtime
            except SetupError as error:
                log.error("the old configuration stays in use", error=str(error))
                return
            self.workflows.attempt_timeout_seconds = config.turns.attempt_timeout_seconds
            log.info("the configuration was reloaded")


@asynccontextmanager
async def open_node(settings: Settings, config: Config, *, runs_turns: bool) -> AsyncIterator[Node]:
    async with AsyncExitStack() as stack:
        temporal = await connection.connect(settings, lazy=not runs_turns)
        database = await stack.enter_async_context(open_database(settings))
        http = await stack.enter_async_context(http_client()) if runs_turns else None
        node = Node(settings, config, database, temporal, http)
        stack.push_async_callback(lambda: node.runtime.aclose())
        stack.push_async_callback(node.mcp.close)
        stack.callback(node.folders.close)
        await node.runtime.check_sandboxes()
        yield node
