"""The fence that every write of an attempt goes through."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog

from ..contracts import telemetry
from ..contracts.errors import NotFound
from ..rules.moves import Work
from .advance import advance
from .database import OUTAGES, Database
from .rows import TurnRow
from .transaction import Transaction, transaction

T = TypeVar("T")
Write = Callable[[Transaction, TurnRow], Awaitable[T]]
log = structlog.get_logger()

# A result in hand is worth waiting out a failover for.
PATIENCE_SECONDS = 120


class Superseded(Exception):
    """The turn belongs to another attempt now, or to none."""


@dataclass(frozen=True, slots=True)
class Committed(Generic[T]):
    tx: Transaction
    turn: TurnRow
    work: Work | None
    result: T


@dataclass(frozen=True, slots=True)
class Fence:
    database: Database
    session_id: str
    turn_id: str
    generation: int
    worker_id: str

    async def write(self, name: str, write: Write[T]) -> Committed[T]:
        """Commit `write` exactly once, or raise Superseded. An attempt runs one at a time."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        # The last try that got as far as its commit, which may have happened unacknowledged.
        doubtful: Committed[T] | None = None
        delay = 0.05
        while True:
            try:
                async with transaction(self.database) as tx:
                    turn, is_ours = await tx.fenced_turn(self.turn_id, self.generation)
                    if doubtful and self._has(turn, doubtful.turn.writes):
                        tx.forget()
                        tx.after_commit(doubtful.tx.publish)
                        return doubtful
                    if not is_ours:
                        raise Superseded
                    turn.writes += 1
                    turn.progress_time = tx.now
                    result = await write(tx, turn)
                    doubtful = Committed(tx, turn, await advance(tx, turn), result)
                return doubtful  # noqa: RET504 (it is read again if the commit raises)
            except (Superseded, NotFound):
                await self.record_refusal(name)
                raise Superseded from None
            except OUTAGES as error:
                if time.monotonic() > deadline:
                    raise
                log.warning("retrying a write", write=name, error=repr(error))
                await asyncio.sleep(delay)
                delay = min(delay * 2, 2)

    def _has(self, turn: TurnRow, writes: int) -> bool:
        return turn.generation == self.generation and turn.writes == writes

    async def is_superseded(self) -> bool:
        query = "SELECT generation FROM turns WHERE id = $1"
        return bool(await self.database.pool.fetchval(query, self.turn_id) != self.generation)

    async def record_refusal(self, name: str) -> None:
        log.info("a write was fenced out", write=name)
        telemetry.fenced_writes.add(1, {"write": name})
        await self.database.pool.execute(
            """INSERT INTO refused_writes SELECT id, $2, $3, $4, $5 FROM sessions
               WHERE id = $1 AND delete_time IS NULL""",
            *(self.session_id, self.turn_id, self.generation, name, self.worker_id),
        )
