"""Waiting out an outage of Postgres."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from ..contracts.errors import Outage

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Patience:
    seconds: float
    pause_seconds: float

    async def run(
        self, work: Callable[P, Awaitable[T]], *arguments: P.args, **named: P.kwargs
    ) -> T:
        """The work must be safe to repeat. Raises Outage once the time is up."""
        deadline = time.monotonic() + self.seconds
        while True:
            try:
                return await work(*arguments, **named)
            except Outage:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(self.pause_seconds)
