"""What the handlers share."""

from dataclasses import dataclass

from ..artifacts.bucket import Bucket
from ..artifacts.store import Store
from ..contracts.config import Config
from ..db.database import Database
from ..db.pool import Pool
from ..providers.catalog import Catalog


@dataclass
class Backend:
    database: Database
    bucket: Bucket
    # Replaced together by a reload.
    config: Config
    catalog: Catalog

    @property
    def pool(self) -> Pool:
        return self.database.pool

    def store(self, account_id: str, root_session_id: str) -> Store:
        return Store(self.database, self.bucket, self.config, account_id, root_session_id)
