"""Heartbeats for an attempt, and stopping it once it has been superseded."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from temporalio import activity

from ..db.fence import Fence, Superseded
from .services import Services

# The share of the attempt timeout between two heartbeats. Each is a write for Temporal, and so is
# the timer that looks at them; at just under a half, two beats share a timer.
BEAT_SHARE = 0.45
# A response that has already arrived may still be read, so that its real usage is recorded.
_LAST_READ_SECONDS = 0.03


class Guard:
    def __init__(self, services: Services, turn_id: str, timeout_seconds: float) -> None:
        # Shown in the Temporal UI, so it never holds content.
        self.doing = "claiming the turn"
        self.fence: Fence | None = None
        self._database = services.database
        self._turn_id = turn_id
        self._interval = timeout_seconds * BEAT_SHARE
        self._scope: asyncio.Timeout | None = None
        self._beats = 0
        self._is_doubted = False

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """The first beat is not sent at once, so a short attempt costs Temporal none."""
        later = asyncio.get_running_loop().call_later
        timer: asyncio.TimerHandle

        def beat() -> None:
            nonlocal timer
            timer = later(self._interval, beat)
            activity.heartbeat(self.doing)
            self._beats += 1
            # A notification can be lost.
            if self._beats % 2 == 0:
                self.doubt()

        timer = later(self._interval, beat)
        try:
            yield
        finally:
            timer.cancel()

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Raises Superseded from wherever the attempt is, once it has lost the turn."""
        with self._beating(), self._database.notifications.subscribe(self._turn_id, self.doubt):
            try:
                async with asyncio.timeout(None) as scope:
                    self._scope = scope
                    yield
            except TimeoutError:
                if scope.expired():
                    raise Superseded from None
                raise
            finally:
                self._scope = None

    def protect(self, fence: Fence | None) -> None:
        self.fence = fence
        if self._is_doubted:
            self.doubt()

    def doubt(self) -> None:
        """There is a hint that the attempt has been superseded."""
        self._is_doubted = self.fence is None
        if self.fence:
            self._database.background.spawn("check the fence", self._check(self.fence))

    async def _check(self, fence: Fence) -> None:
        if await fence.is_superseded():
            self._stop()

    def _stop(self) -> None:
        if self._scope and self._scope.when() is None:
            self._scope.reschedule(asyncio.get_running_loop().time() + _LAST_READ_SECONDS)

    def refuse_deltas(self) -> None:
        if self.fence:
            self._database.background.spawn("record a refusal", self.fence.record_refusal("deltas"))
        self._stop()
