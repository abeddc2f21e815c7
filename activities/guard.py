"""Heartbeats for an attempt, and stopping it once it has been superseded."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import anyio
from temporalio import activity

from ..db.database import Database
from ..db.fence import Fence
from ..db.queries.turns import read_generation
from ..turns.claimed import Superseded

# An attempt looks this often in each attempt timeout at whether it should send a heartbeat.
TICKS_PER_TIMEOUT = 2.5
# With nothing new to say it sends one after this many ticks, or 48 seconds by default. The answer
# is how it learns that its workflow has been terminated.
_QUIET_TICKS = 10
# A response that has already arrived may still be read, so that its real usage is recorded.
_LAST_READ_SECONDS = 0.03


class Guard:
    def __init__(self, database: Database, turn_id: str, timeout_seconds: float) -> None:
        # Shown in the Temporal UI, so it never holds content.
        self.doing = "claiming the turn"
        self.fence: Fence | None = None
        self._database = database
        self._turn_id = turn_id
        # Temporal's own timeout is shorter for an attempt that the last release has scheduled.
        backstop = (activity.info().heartbeat_timeout or timedelta.max).total_seconds()
        self._tick_seconds = min(timeout_seconds, backstop) / TICKS_PER_TIMEOUT
        self._quiet_ticks = min(_QUIET_TICKS, backstop / self._tick_seconds / 3)
        self._scope = anyio.CancelScope()
        self._is_doubted = False

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """Each heartbeat is a write for Temporal, so a short attempt sends none, and a long one few."""
        later = asyncio.get_running_loop().call_later
        timer: asyncio.TimerHandle

        def tick(number: int, said: str, quiet: int) -> None:
            nonlocal timer
            if self.doing != said or quiet >= self._quiet_ticks:
                activity.heartbeat(self.doing)
                said, quiet = self.doing, 0
            timer = later(self._tick_seconds, tick, number + 1, said, quiet + 1)
            # The notification that the attempt has been superseded can be lost.
            if number % 2 == 0:
                self.doubt()

        timer = later(self._tick_seconds, tick, 1, "", 1)
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises Superseded from wherever the attempt is, once it has lost the turn."""
        with (
            self._beating(),
            self._database.notifications.subscribe(self._turn_id, self.doubt),
            self._scope,
        ):
            yield
        if self._scope.cancelled_caught:
            raise Superseded

    def protect(self, fence: Fence) -> None:
        self.fence = fence
        if self._is_doubted:
            self.doubt()

    def doubt(self) -> None:
        """There is a hint that the attempt has been superseded, so look."""
        self._is_doubted = self.fence is None
        if self.fence:
            self._database.background.spawn("check the fence", self._check(self.fence))

    async def _check(self, fence: Fence) -> None:
        if await read_generation(self._database.pool, fence.turn_id) != fence.generation:
            self.stop()

    def stop(self) -> None:
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + _LAST_READ_SECONDS)
