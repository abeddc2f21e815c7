"""A claimed turn: what its attempt knows, and its one way to change anything."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..artifacts.store import Store
from ..contracts.history import Entry
from ..contracts.models import Model
from ..contracts.turns import Progress, State
from ..db.fence import Committed, Fence, Superseded, Write
from ..db.history import read_context
from ..db.queue import Frozen
from ..db.rows import SessionRow, TurnRow
from ..rules.moves import Work
from ..tools.hooks import TurnInfo
from ..tools.toolbox import Toolbox
from .guard import Guard
from .runtime import Runtime
from .services import Services

T = TypeVar("T")


def turn_info(row: TurnRow, session: SessionRow, model: str) -> TurnInfo:
    who = (row.account_id, session.id, row.id, session.workspace, row.user_name)
    return TurnInfo(*who, model, row.progress.steps)


@dataclass(slots=True)
class ClaimedTurn:
    services: Services
    runtime: Runtime
    guard: Guard
    fence: Fence
    frozen: Frozen
    store: Store
    toolbox: Toolbox
    is_draining: Callable[[], bool]
    # As of the last commit.
    row: TurnRow
    session: SessionRow
    work: Work | None
    context: list[Entry]
    _writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def progress(self) -> Progress:
        return self.row.progress

    @property
    def model(self) -> Model:
        return self.frozen.plan.models[self.progress.model_index]

    @property
    def is_running(self) -> bool:
        return self.row.state is State.RUNNING

    @property
    def info(self) -> TurnInfo:
        return turn_info(self.row, self.session, self.model.name)

    async def write(self, name: str, write: Write[T]) -> T:
        """A fenced transaction. It may be tried more than once, so it must change nothing else."""
        async with self._writing:
            if not self.is_running:
                raise Superseded
            committed = await self.fence.write(name, write)
            await self._catch_up(committed)
        return committed.result

    async def _catch_up(self, committed: Committed[Any]) -> None:
        row, session = committed.turn, committed.tx.session_of(committed.turn)
        # Whoever else adds to history, such as a caller with a tool's result, raises the wake.
        now, before = session.context, self.session.context
        is_rebased = (now.start, now.skipped) != (before.start, before.skipped)
        is_stale = row.wake != self.row.wake or is_rebased
        if is_stale and row.state is State.RUNNING:
            self.context = await load_context(self.services, session)
        else:
            for entry in committed.tx.appended[session.id]:
                # Results arrive in any order, and belong in call order.
                index = len(self.context)
                while index > 1 and self.context[index - 1].position > entry.position:
                    index -= 1
                self.context.insert(index, entry)
        self.row, self.session, self.work = row, session, committed.work


async def load_context(services: Services, session: SessionRow) -> list[Entry]:
    reader, state = services.database.pool, session.context
    return await read_context(reader, session.id, state.start, session.last_position, state.skipped)
