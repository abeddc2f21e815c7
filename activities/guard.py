"""Heartbeats for an attempt, and stopping it once it has been superseded."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from temporalio import activity

from ..db.database import Database
from ..db.fence import Fence
from ..db.queries.turns import read_generation
from ..turns.claimed import Superseded

# The share of the attempt timeout between two heartbeats. Each is a write for Temporal, and so is
# the timer that looks at them; at just under a half, two beats share a timer.
BEAT_SHARE = 0.45
# A response that has already arrived may still be read, so that its real usage is recorded.
_LAST_READ_SECONDS = 0.03


class Guard:
    def __init__(self, database: Database, turn_id: str, timeout_seconds: float) -> None:
        # Shown in the Temporal UI, so it never holds content.
        self.doing = "claiming the turn"
        self.fence: Fence | None = None
        self._database = database
        self._turn_id = turn_id
        self._interval = timeout_seconds * BEAT_SHARE
        self._scope = anyio.CancelScope()
        self._is_doubted = False

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """The first beat is not sent at once, so a short attempt costs Temporal none."""
        later = asyncio.get_running_loop().call_later
        timer: asyncio.TimerHandle

        def beat(number: int) -> None:
            nonlocal timer
            timer = later(self._interval, beat, number + 1)
            activity.heartbeat(self.doing)
            # The notification that the attempt has been superseded can be lost.
            if number % 2 == 0:
                self.doubt()

        timer = later(self._interval, beat, 1)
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
