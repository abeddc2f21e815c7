"""The API, as a part of a process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..api.grpc.server import Server as GrpcServer
from ..api.http.server import Server as HttpServer
from ..api.intake import Intake
from ..db.notifications import EVENTS
from ..process.node import Node
from ..service.operations import Service

_GRACE_SECONDS = 2


@asynccontextmanager
async def serving_api(node: Node) -> AsyncIterator[None]:
    """The transports share an account's limits."""
    service, intake = Service(node), Intake()
    grpc, http = GrpcServer(node, service, intake), None

    async def report_health() -> None:
        await grpc.set_ready((await node.readiness())["postgres"] == "ok")

    node.api_port = grpc.port
    node.database.notifications.listen(EVENTS)
    await grpc.start()
    node.database.background.repeat("report health", report_health, 2)
    try:
        if node.settings.http_listen:
            starting = HttpServer(node, service, intake)
            node.http_port, http = await starting.start(), starting
        yield
    finally:
        await asyncio.gather(grpc.stop(_GRACE_SECONDS), *([http.stop()] if http else []))
