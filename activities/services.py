"""What a worker's attempts share."""

import os
import secrets
import socket

from ..artifacts.bucket import Bucket
from ..contracts.settings import Settings
from ..db.database import Database
from ..db.deltas import DeltaWriter
from ..tools.mcp_pool import McpPool
from .runtime import Runtime, Runtimes


class Services:
    def __init__(self, settings: Settings, database: Database, bucket: Bucket) -> None:
        self.worker_id = f"{os.getpid()}@{socket.gethostname()}/{secrets.token_hex(4)}"
        self.settings = settings
        self.database = database
        self.bucket = bucket
        self.deltas = DeltaWriter(database, settings.busy_streams)
        self.mcp = McpPool()
        self.runtimes = Runtimes()

    @property
    def runtime(self) -> Runtime:
        return self.runtimes.current

    async def aclose(self) -> None:
        await self.mcp.close()
        await self.runtimes.aclose()
