"""Waiting on conditions."""

import asyncio
import inspect
from contextlib import contextmanager, suppress

import pytest

from turngate.client import TurngateError


async def until(condition, seconds=180, ignoring=()):
    """The condition's first true value."""
    async with asyncio.timeout(seconds):
        pause = 0.005
        while True:
            with suppress(ignoring):
                value = condition()
                if value := (await value if inspect.isawaitable(value) else value):
                    return value
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.1)


async def seen(run, kind, count=1):
    """Follow a run until it has had this many more events of a kind, and give the last."""
    async for update in run:
        count -= update.event.HasField(kind)
        if not count:
            return getattr(update.event, kind)
    raise AssertionError(f"the turn ended without {kind}: {run.turn}")


@contextmanager
def refused(code, naming=""):
    with pytest.raises(TurngateError) as caught:
        yield
    assert (caught.value.code.name, naming in str(caught.value)) == (code, True), caught.value
