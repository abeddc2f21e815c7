"""A turn in the hands of an attempt: its rows and context as of the last commit, and fenced writes."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import structlog

from ..contracts import telemetry
from ..contracts.errors import NotFound, Outage
from ..contracts.history import Entry
from ..contracts.models import Model
from ..contracts.progress import Progress
from ..contracts.turns import State, TurnSetup
from ..db.fence import Fence
from ..db.pool import Reader
from ..db.queries import history, turns
from ..db.rows import SessionRow
from ..db.snapshots import Snapshot, lock_turn
from ..rules.moves import Work
from .advance import advance
from .drafts import Decided, TreeDraft, TurnDraft
from .writer import InDoubt, Writer, Written

T = TypeVar("T")
log = structlog.get_logger()

# A result in hand is worth waiting out a failover for.
PATIENCE_SECONDS = 120


class Superseded(Exception):
    """The turn belongs to another attempt now, or to none."""


async def load_context(reader: Reader, session: SessionRow) -> list[Entry]:
    state = session.context
    return await history.read_context(
        reader, session.id, state.start, session.last_position, state.skipped
    )


class ClaimedTurn:
    def __init__(
        self, writer: Writer, claim: Written[Work | None], setup: TurnSetup, context: list[Entry]
    ) -> None:
        self.row, self.session = claim.after.rows
        self.id = self.row.id
        self.work, self.setup, self.context = claim.result, setup, context
        self.fence = Fence(self.id, self.row.generation)
        self._writer = writer
        self._writing = asyncio.Lock()
        # The rows are cached between writes, and updated optimistically.
        self._cached: Snapshot | None = claim.after
        # The sequence of the newest delta that the attempt has stored.
        self.last_delta = 0

    @property
    def progress(self) -> Progress:
        return self.row.progress

    @property
    def model(self) -> Model:
        return self.setup.terms.models[self.progress.steps.model_index]

    async def write(
        self, name: str, decision: Callable[[TurnDraft], T], *more: Callable[[TurnDraft], object]
    ) -> T:
        """Commit the decisions together and exactly once, or raise Superseded.

        The same commit advances the turn, which gives the next `work`. Returns the first one's result.
        """

        def decide(turn: TurnDraft) -> tuple[T, Work | None]:
            turn.row = turn.row._replace(write_id=turn.draft.random_id(), progress_time=turn.now)
            result = decision(turn)
            for further in more:
                further(turn)
            return result, advance(turn)

        async with self._writing:
            if self.row.state is not State.RUNNING:
                raise Superseded
            written = await self._commit_patiently(name, decide)
            await self._catch_up(written)
            result, self.work = written.result
        return result

    async def _commit_patiently(self, name: str, decision: Callable[[TurnDraft], T]) -> Written[T]:
        deadline, delay = time.monotonic() + PATIENCE_SECONDS, 0.05
        # By write id: the tries that may have been committed without our hearing of it.
        in_doubt: dict[int, Decided[T]] = {}
        while True:
            try:
                return await self._commit(decision, in_doubt)
            except (Superseded, NotFound):
                await self.record_refusal(name)
                raise Superseded from None
            except Outage as outage:
                if isinstance(outage, InDoubt) and (turn := outage.decided.turn):
                    in_doubt.setdefault(turn.write_id, outage.decided)
                if time.monotonic() > deadline:
                    raise
                log.warning("retrying a write", write=name, error=str(outage))
                await asyncio.sleep(delay)
                delay = min(delay * 2, 2)

    async def _commit(
        self, decision: Callable[[TurnDraft], T], in_doubt: dict[int, Decided[T]]
    ) -> Written[T]:
        def unless_done(draft: TreeDraft) -> Any:
            """If the row shows that a try in doubt was committed, only its effects are left to do."""
            turn = draft.turn(self.id)
            if turn.row.generation == self.fence.generation and turn.row.write_id in in_doubt:
                return draft.after_commit(*in_doubt[turn.row.write_id].changes.effects)
            if not self.fence.admits(turn.row):
                raise Superseded
            return decision(turn)

        lock = partial(lock_turn, turn_id=self.id)
        written = await self._writer.apply(unless_done, lock, self._take_cached(), self.fence)
        if earlier := in_doubt.get(written.after.rows[0].write_id):
            rows = Snapshot(session=earlier.session, turn=earlier.turn)
            return Written(earlier.result, rows, earlier.entries)
        self._cached = written.after
        return written

    def _take_cached(self) -> Snapshot | None:
        """Brought up to date with the clock and with the deltas that have been stored since."""
        if not (cached := self._cached):
            return None
        self._cached, session = None, cached.session
        if session and session.last_sequence < self.last_delta:
            session = session._replace(last_sequence=self.last_delta)
        now = cached.now + timedelta(seconds=time.monotonic() - cached.monotonic)
        return Snapshot(now, session, cached.turn, cached.funds, seed=cached.seed)

    async def _catch_up(self, written: Written[Any]) -> None:
        row, session = written.after.rows
        now, before = session.context, self.session.context
        is_rebased = (now.start, now.skipped) != (before.start, before.skipped)
        # Whoever else adds to history, such as a caller with a tool's result, raises the wake.
        if (row.wake != self.row.wake or is_rebased) and row.state is State.RUNNING:
            self.context = await load_context(self._writer.database.pool, session)
        else:
            for entry in written.entries:
                # Results arrive in any order, and belong in call order.
                index = len(self.context)
                while index > 1 and self.context[index - 1].position > entry.position:
                    index -= 1
                self.context.insert(index, entry)
        self.row, self.session = row, session

    async def record_refusal(self, name: str) -> None:
        log.info("a write was fenced out", write=name)
        telemetry.fenced_writes.add(1, {"write": name})
        await turns.record_refused_write(self._writer.database.pool, self.row, name)
