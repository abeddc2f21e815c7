"""Requests that were told to try again, counted by a digest, for any API process to see."""

from collections import Counter

from ..db.database import Database
from ..db.queries import responses

_MOST_UNWRITTEN = 10_000


class RefusedTries:
    """Refusing must stay cheap, so one statement at a time writes all that has gathered."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: Counter[bytes] = Counter()
        self._is_writing = False

    def note(self, digest: bytes) -> None:
        if len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten[digest] += 1
        if not self._is_writing:
            self._is_writing = True
            self._database.background.spawn("note refused requests", self._write())

    async def _write(self) -> None:
        try:
            while counts := self._unwritten:
                self._unwritten = Counter()
                await responses.add_refused(self._database.pool, counts)
        finally:
            self._is_writing = False

    async def take(self, digest: bytes) -> bool:
        return await responses.take_refused(self._database.pool, digest)
