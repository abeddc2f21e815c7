"""Slowing an account that would keep the API's loop from the others."""

import asyncio
import time

import pytest

from turngate.api.pacing import BYTES_PER_SECOND, Pacer
from turngate.isolation.shares import working_for


async def test_an_account_that_is_ahead_of_its_pace_waits_alone():
    pacer = Pacer()
    with working_for("greedy"):
        pacer.count_bytes(1000 * BYTES_PER_SECOND)
        greedy = asyncio.create_task(pacer.wait())
    with working_for("other"):
        await asyncio.create_task(pacer.wait())
    assert not greedy.done()
    greedy.cancel()


async def test_the_work_of_a_burst_comes_after_a_call_that_arrived_behind_it():
    pacer, served = Pacer(), []

    async def call(account):
        pacer.count_arrival()
        with working_for(account):
            pacer.count_call()
            await pacer.wait()
        served.append(account)

    await asyncio.gather(*map(call, [*["greedy"] * 100, "other"]))
    assert served.index("other") == 8


async def test_a_step_that_blocks_the_loop_is_followed_by_a_rest():
    pacer = Pacer()

    async def heavy():
        await asyncio.sleep(0)
        started = time.thread_time()
        while time.thread_time() - started < 0.3:
            pass
        raise LookupError

    with working_for("greedy"):
        with pytest.raises(LookupError):
            await pacer.timed(heavy())
        resting = asyncio.create_task(pacer.wait())
    await asyncio.create_task(pacer.wait())
    assert not resting.done()
    resting.cancel()
