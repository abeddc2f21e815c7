"""`turngate migrate`."""

import asyncio
from pathlib import Path

from ..artifacts.bucket import Bucket
from ..contracts.config import load_config
from ..contracts.errors import SetupError, StorageUnavailable
from ..contracts.settings import Settings, load_settings
from ..db.migrate import migrate
from ..dispatch import connection
from ..providers.catalog import Catalog


async def prepare(settings: Settings, create_bucket: bool) -> None:
    await migrate(settings.direct_database)
    await connection.register(await connection.connect(settings), settings.temporal_task_queue)
    if create_bucket:
        try:
            await Bucket(settings).create_if_missing()
        except StorageUnavailable as error:
            raise SetupError(f"cannot create bucket {settings.s3_bucket!r}: {error}") from None


def migrate_all(path: Path | None, create_bucket: bool) -> None:
    settings = load_settings()
    Catalog(load_config(path or settings.config))
    asyncio.run(prepare(settings, create_bucket))
