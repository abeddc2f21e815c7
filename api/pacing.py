"""Slowing an account whose traffic would keep the API's event loop from serving the others."""

import asyncio
import time
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, TypeVar

from ..contracts import limits
from ..isolation.shares import current_account

T = TypeVar("T")
# Of requests and responses together. Copying them takes about a quarter of a core.
BYTES_PER_SECOND = 64 * limits.MIB
# A step that blocks the loop for longer than this counts fourfold, so that a rest follows it.
_LONG_STEP_SECONDS = 0.005
_REST_FACTOR = 4
# Reading the CPU's clock is a system call, so steps that begin within this time share one reading.
_CPU_CLOCK_SECONDS = 0.001
# An account may be this far ahead of its pace.
_SLACK_SECONDS = 0.1
# An account with more calls than this in a burst waits for the burst's end.
_CALLS_IN_BURST = 8
_LONGEST_BURST_SECONDS = 0.5


class Pacer:
    """gRPC hands over new calls in order, and only one for each round of the event loop.

    So a call that arrives behind a burst is reached soon only if the rounds stay short, which is
    why the burst's own work is put off until all of it has been handed over.
    """

    def __init__(self) -> None:
        # By account: when it would be done with its work so far, at the pace that it is allowed.
        self._caught_up: dict[str, float] = {}
        # The thread's CPU time, and when that was read.
        self._cpu_seconds = self._read_at = 0.0
        self._arrivals = 0
        self._burst: asyncio.Task[None] | None = None
        self._calls_in_burst: Counter[str] = Counter()

    def count_arrival(self) -> None:
        self._arrivals += 1
        self._burst = self._burst or asyncio.create_task(self._watch_burst())

    async def _watch_burst(self) -> None:
        deadline, seen = time.monotonic() + _LONGEST_BURST_SECONDS, 0
        while seen != self._arrivals and time.monotonic() < deadline:
            seen = self._arrivals
            # Long enough for a waiting call to be handed over, however slow the rounds are.
            for seconds in (0.001, 0, 0):
                await asyncio.sleep(seconds)
        self._burst = None
        self._calls_in_burst.clear()

    def count_call(self) -> None:
        if self._burst:
            self._calls_in_burst[current_account()] += 1

    def count_bytes(self, size: int) -> None:
        self._count(size / BYTES_PER_SECOND)

    def _count(self, seconds: float) -> None:
        account_id = current_account()
        since = max(self._caught_up.get(account_id, 0), time.monotonic())
        self._caught_up[account_id] = since + seconds

    def _count_if_long(self, step_seconds: float) -> None:
        if step_seconds > _LONG_STEP_SECONDS:
            self._count(step_seconds * _REST_FACTOR)

    @types.coroutine
    def timed(self, work: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """Await the work, and count each long step that it takes between two waits."""
        resume: Callable[[], Any] = partial(work.send, None)
        while True:
            started = time.monotonic()
            if started - self._read_at > _CPU_CLOCK_SECONDS:
                self._read_at, self._cpu_seconds = started, time.thread_time()
            try:
                awaited = resume()
            except StopIteration as stop:
                result: T = stop.value
                return result
            finally:
                if time.monotonic() - started > _LONG_STEP_SECONDS:
                    self._count_if_long(time.thread_time() - self._cpu_seconds)
            try:
                yield awaited
                resume = partial(work.send, None)
            except BaseException as error:
                resume = partial(work.throw, error)

    async def wait(self) -> None:
        """Until the current account may read or parse a request, or make a response."""
        account_id = current_account()
        while (lead := self._caught_up.get(account_id, 0) - time.monotonic()) > _SLACK_SECONDS:
            await asyncio.sleep(lead)
        if self._burst and self._calls_in_burst[account_id] > _CALLS_IN_BURST:
            await asyncio.shield(self._burst)
