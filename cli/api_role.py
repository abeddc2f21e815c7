"""The API, as a part of a process."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from ..api.backend import Backend
from ..api.server import Server
from ..contracts.config import Config
from ..db.notifications import EVENTS
from ..providers.catalog import Catalog
from .node import Node

_GRACE_SECONDS = 2


@asynccontextmanager
async def serving_api(node: Node) -> AsyncIterator[None]:
    backend = Backend(node.database, node.bucket, node.config, node.catalog)
    server = Server(backend, node.settings)

    def reload(config: Config, catalog: Catalog) -> Callable[[], None]:
        def switch() -> None:
            backend.config, backend.catalog = config, catalog

        return switch

    async def report_health() -> None:
        await server.set_ready((await node.readiness())["postgres"] == "ok")

    node.reloaders.append(reload)
    node.api_port = server.port
    node.database.notifications.listen(EVENTS)
    await server.start()
    node.database.background.repeat("report health", report_health, 2)
    try:
        yield
    finally:
        await server.stop(_GRACE_SECONDS)
