"""Noticing a stalled stream with one timer, however many frames come."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from ..contracts.config import ProviderConfig

_PAST_DEADLINE = "the call did not end within"


class Stalled(Exception):
    @property
    def is_past_deadline(self) -> bool:
        """The stream was still making progress."""
        return str(self).startswith(_PAST_DEADLINE)


class Watchdog:
    def __init__(self, config: ProviderConfig, can_settle: Callable[[], bool]) -> None:
        self._config = config
        self._can_settle = can_settle
        self._start = self._heard = time.monotonic()
        self._progressed: float | None = None
        self._cause = ""
        self._timer: asyncio.TimerHandle | None = None

    def heard(self, *, is_progress: bool) -> None:
        self._heard = time.monotonic()
        if is_progress:
            self._progressed = self._heard

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as scope:
                self._check(scope)
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise Stalled(self._cause) from None
        finally:
            if self._timer:
                self._timer.cancel()

    def _check(self, scope: asyncio.Timeout) -> None:
        config, now = self._config, time.monotonic()
        watches = [
            (self._start, config.total_seconds, _PAST_DEADLINE),
            (self._heard, config.idle_seconds, "nothing came for"),
        ]
        if self._progressed is None:
            watches.append((self._start, config.first_frame_seconds, "no first frame came within"))
        else:
            watches.append((self._progressed, config.progress_seconds, "no progress was made for"))
            if self._can_settle():
                watches.append((self._progressed, config.settle_seconds, "nothing more came for"))
        since, seconds, cause = min(watches, key=lambda watch: watch[0] + watch[1])
        if since + seconds <= now:
            self._cause = f"{cause} {seconds:g} s"
            scope.reschedule(0)
        else:
            # A watch that has not begun yet cannot fall due sooner than this.
            delay = min(since + seconds - now, config.settle_seconds, config.progress_seconds)
            self._timer = asyncio.get_running_loop().call_later(delay, self._check, scope)
