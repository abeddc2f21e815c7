"""The API, as a part of a process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..api.grpc.server import Server
from ..db.notifications import EVENTS
from ..process.node import Node

_GRACE_SECONDS = 2


@asynccontextmanager
async def serving_api(node: Node) -> AsyncIterator[None]:
    server = Server(node)

    async def report_health() -> None:
        await server.set_ready((await node.readiness())["postgres"] == "ok")

    node.api_port = server.port
    node.database.notifications.listen(EVENTS)
    await server.start()
    node.database.background.repeat("report health", report_health, 2)
    try:
        yield
    finally:
        await server.stop(_GRACE_SECONDS)
