"""Noticing a stalled stream with one timer, however many frames come."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from ..contracts.config import ProviderConfig

_PAST_DEADLINE = "the call did not end within"


class Stalled(Exception):
    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(f"{cause} {seconds:g} s")
        # The stream was still making progress.
        self.is_past_deadline = cause == _PAST_DEADLINE


class Watchdog:
    def __init__(self, config: ProviderConfig, could_end: Callable[[], bool]) -> None:
        self._config = config
        self._could_end = could_end
        self._start = self._heard = time.monotonic()
        self._progressed: float | None = None
        self._cause = ("", 0.0)
        self._timer: asyncio.TimerHandle | None = None

    def heard(self, *, is_progress: bool) -> None:
        self._heard = time.monotonic()
        if is_progress:
            self._progressed = self._heard

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with anyio.CancelScope() as scope:
                self._check(scope)
                yield
        finally:
            if self._timer:
                self._timer.cancel()
        if scope.cancelled_caught:
            raise Stalled(*self._cause)

    def _check(self, scope: anyio.CancelScope) -> None:
        config, now = self._config, time.monotonic()
        watches = [
            (self._start, config.total_seconds, _PAST_DEADLINE),
            (self._heard, config.idle_seconds, "nothing came for"),
        ]
        if self._progressed is None:
            watches.append((self._start, config.first_frame_seconds, "no first frame came within"))
        else:
            watches.append((self._progressed, config.progress_seconds, "no progress was made for"))
            if self._could_end():
                watches.append((self._progressed, config.settle_seconds, "nothing more came for"))
        since, seconds, cause = min(watches, key=lambda watch: watch[0] + watch[1])
        if since + seconds <= now:
            self._cause = (cause, seconds)
            scope.cancel()
        else:
            # A watch that has not begun yet cannot fall due sooner than this.
            delay = min(since + seconds - now, config.settle_seconds, config.progress_seconds)
            self._timer = asyncio.get_running_loop().call_later(delay, self._check, scope)
