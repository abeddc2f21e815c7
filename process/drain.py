"""How a process stops: it starts nothing new, and waits for the work in flight."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import anyio


class CutShort(Exception):
    """The process could not wait for this work any longer."""


class Drain:
    def __init__(self) -> None:
        self.begun = asyncio.Event()
        # The work in flight has ended, or has been told to.
        self.over = asyncio.Event()
        self._in_flight: set[anyio.CancelScope] = set()
        self._is_cut_short = False

    def begin(self, seconds: float | None) -> None:
        """Without `seconds`, it lasts as long as the work in flight, which has its own deadlines."""
        if seconds is not None:
            asyncio.get_running_loop().call_later(seconds, self.cut_short)
        self.begun.set()
        self._end_if_idle()

    def cut_short(self) -> None:
        self._is_cut_short = True
        for scope in self._in_flight:
            scope.cancel()
        self.over.set()

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """The drain waits for the block. Raises CutShort from wherever it is when the wait ends."""
        if self._is_cut_short:
            raise CutShort
        with anyio.CancelScope() as scope:
            self._in_flight.add(scope)
            try:
                yield
            finally:
                self._in_flight.remove(scope)
                self._end_if_idle()
        if scope.cancelled_caught:
            raise CutShort

    def _end_if_idle(self) -> None:
        if self.begun.is_set() and not self._in_flight:
            self.over.set()
