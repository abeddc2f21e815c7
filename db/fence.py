"""The fence that every write of an attempt goes through."""

import asyncio
import random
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
from .optimistic import optimistic
from .rows import Snapshot, TurnRow
from .transaction import NeedsLocks, Transaction, transaction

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


@dataclass(slots=True)
class Fence:
    database: Database
    session_id: str
    turn_id: str
    generation: int
    worker_id: str
    # The rows as this attempt left them. While nobody else changes them, writes are optimistic.
    snapshot: Snapshot | None

    async def write(self, name: str, write: Write[T]) -> Committed[T]:
        """Commit `write` exactly once, or raise Superseded. An attempt runs one at a time."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        # The tries that got as far as their commits, which may have happened unacknowledged.
        doubtful: dict[int, Committed[T]] = {}
        delay = 0.05
        while True:
            try:
                return await self._try(write, doubtful)
            except NeedsLocks:
                continue
            except (Superseded, NotFound):
                await self.record_refusal(name)
                raise Superseded from None
            except OUTAGES as error:
                if time.monotonic() > deadline:
                    raise
                log.warning("retrying a write", write=name, error=repr(error))
                await asyncio.sleep(delay)
                delay = min(delay * 2, 2)

    async def _try(self, write: Write[T], doubtful: dict[int, Committed[T]]) -> Committed[T]:
        snapshot, self.snapshot = self.snapshot, None
        opened = optimistic(self.database, snapshot) if snapshot else transaction(self.database)
        async with opened as tx:
            turn, is_ours = await tx.fenced_turn(self.turn_id, self.generation)
            if turn.generation == self.generation and (earlier := doubtful.get(turn.write_id)):
                tx.forget()
                tx.after_commit(earlier.tx.publish)
                return earlier
            if not is_ours:
                raise Superseded
            turn.write_id, turn.progress_time = random.getrandbits(63), tx.now
            result = await write(tx, turn)
            doubtful[turn.write_id] = Committed(tx, turn, await advance(tx, turn), result)
        self.snapshot = tx.snapshots[turn.id]
        return doubtful[turn.write_id]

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
