"""`turngate workers`."""

from datetime import timedelta

from ..contracts.config import TurnsConfig
from ..contracts.settings import Settings
from ..db.database import open_database
from ..db.queries.workers import LiveWorker, list_live


async def live_workers(settings: Settings) -> list[LiveWorker]:
    async with open_database(settings) as database:
        usual_lease = timedelta(seconds=TurnsConfig().attempt_timeout_seconds)
        return await list_live(database.pool, usual_lease)
