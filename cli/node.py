"""The wiring of a server process, which runs the API, a worker or both."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Literal

import structlog
from temporalio.client import Client

from ..artifacts.bucket import Bucket
from ..contracts.config import Config, load_config
from ..contracts.errors import SetupError
from ..contracts.settings import Settings
from ..db.database import Database, open_database
from ..providers.catalog import Catalog
from ..wakes import connection
from ..wakes.waker import Waker

log = structlog.get_logger()
Role = Literal["api", "worker"]
# Given a new configuration: raises SetupError, or returns what puts it to use.
Reloader = Callable[[Config, Catalog], Callable[[], None]]


class Node:
    def __init__(
        self,
        settings: Settings,
        config: Config,
        database: Database,
        temporal: Client,
        roles: Collection[Role],
    ) -> None:
        self.settings = settings
        self.config = config
        self.catalog = Catalog(config)
        self.database = database
        self.temporal = temporal
        self.bucket = Bucket(settings)
        self.waker = Waker(
            database,
            temporal,
            settings.temporal_task_queue,
            lambda: self.config.turns.attempt_timeout_seconds,
        )
        database.deliver_wakes = self.waker.deliver_soon
        self.reloaders: list[Reloader] = []
        # The API needs only Postgres: turns that it accepts wait for Temporal.
        self._pings: dict[str, Callable[[], Awaitable[None]]] = {"postgres": database.ping}
        if "worker" in roles:
            self._pings["temporal"] = partial(connection.ping, temporal)
        self.stopping = asyncio.Event()
        self.api_port = 0
        self._reloading = asyncio.Lock()

    async def readiness(self) -> dict[str, str]:
        results = await asyncio.gather(
            *(ping() for ping in self._pings.values()), return_exceptions=True
        )
        found = {
            name: type(result).__name__ if result else "ok"
            for name, result in zip(self._pings, results, strict=True)
        }
        return found | {"process": "draining" if self.stopping.is_set() else "ok"}

    async def reload(self, path: Path | None) -> None:
        """Reloads that find the file as it is being served change nothing, so they merge."""
        async with self._reloading:
            try:
                config = load_config(path)
                if config == self.config:
                    log.info("the configuration is unchanged")
                    return
                catalog = await asyncio.to_thread(Catalog, config)
                switches = [await asyncio.to_thread(r, config, catalog) for r in self.reloaders]
            except SetupError as error:
                log.error("the old configuration stays in use", error=str(error))
                return
            self.config, self.catalog = config, catalog
            for switch in switches:
                switch()
            log.info("the configuration was reloaded")


@asynccontextmanager
async def running(settings: Settings, config: Config, *roles: Role) -> AsyncIterator[Node]:
    """Leaving the block drains the node."""
    async with AsyncExitStack() as stack:
        temporal = await connection.connect(settings, lazy="worker" not in roles)
        database = await stack.enter_async_context(open_database(settings))
        node = Node(settings, config, database, temporal, roles)
        # Each role loads only its own libraries.
        if "api" in roles:
            from .api_role import serving_api

            await stack.enter_async_context(serving_api(node))
        if "worker" in roles:
            from .worker_role import working

            await stack.enter_async_context(working(node))
        stack.callback(node.stopping.set)
        yield node
