"""The mechanisms that divide a process among accounts."""

import asyncio
import threading
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.waiting import until
from turngate.contracts.errors import Outage, TooCostly
from turngate.isolation import helpers
from turngate.isolation.background import Background
from turngate.isolation.shares import Shares, working_for
from turngate.isolation.threads import SharedThreads


def take_all(shares, account):
    with working_for(account):
        return list(iter(shares.try_take, None))


def waiting(shares, account, amount=1):
    with working_for(account):
        return asyncio.create_task(shares.take(amount))


@given(st.integers(2, 200), st.integers(1, 9))
def test_an_account_that_takes_all_it_can_leaves_room_for_another(total, greed):
    shares = Shares(total, greed=greed)
    assert len(take_all(shares, "greedy")) == total * greed // (greed + 1)
    assert take_all(shares, "other")


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(-3, 30)), max_size=60))
def test_no_more_is_out_than_there_is_and_every_waiter_is_served_in_the_end(moves):
    """A positive number asks for that much. Zero gives a waiter up, and less returns a share."""

    async def play():
        shares, asked, held = Shares(20, each=8), [], []
        for account, amount in [*moves, *[("", -1)] * len(moves)]:
            if amount > 0:
                asked.append((account, waiting(shares, account, amount)))
            elif amount == 0 and asked:
                asked.pop(0)[1].cancel()
            elif held:
                held.pop(0)[1].release()
            for _ in range(3):
                await asyncio.sleep(0)
            held += [(name, task.result()) for name, task in asked if task.done()]
            asked = [(name, task) for name, task in asked if not task.done()]
            totals = sum((Counter({name: share.amount}) for name, share in held), Counter())
            assert totals.total() <= 20 and max(totals.values(), default=0) <= 8
        assert (asked, held, len(take_all(shares, "a"))) == ([], [], 8)

    asyncio.run(play())


async def test_room_goes_to_the_account_that_holds_the_least():
    shares = Shares(3)
    [first], [second], _ = (take_all(shares, name) for name in "abc")
    earlier, later = waiting(shares, "a"), waiting(shares, "d")
    await asyncio.sleep(0)
    second.release()
    await later
    assert not earlier.done()
    first.release()
    await earlier


async def test_a_hung_call_counts_against_its_account_after_its_caller_has_given_up():
    threads, loop = SharedThreads("test", Shares(4)), asyncio.get_running_loop()
    begun, release = [], threading.Event()

    def hang():
        begun.append(True)
        release.wait()

    with working_for("greedy"):
        calls = [loop.run_in_executor(threads, hang) for _ in range(10)]
        await until(lambda: len(begun) == 2)
        for call in calls:
            call.cancel()
        own = loop.run_in_executor(threads, len, "own")
    with working_for("other"):
        assert await loop.run_in_executor(threads, len, "other") == 5
    assert not own.done()
    release.set()
    assert (await own, len(begun)) == (3, 2)


@pytest.mark.parametrize(
    ("work", "argument", "cause"),
    [
        (exec, "while True: pass", "CPU time"),
        # This one stays in C code, where no signal handler runs.
        (sum, range(10**15), "more time or memory"),
        (bytearray, 10**9, "MB of memory"),
    ],
)
async def test_a_helper_stops_work_at_its_limits_and_takes_the_next(work, argument, cause):
    with pytest.raises(TooCostly, match=cause):
        await helpers.run(work, argument, cpu_seconds=0.1)
    with pytest.raises(ValueError, match="invalid literal"):
        await helpers.run(int, "no number", cpu_seconds=1)
    assert await helpers.run(int, "7", cpu_seconds=1) == 7


async def test_stopping_ends_a_loop_whose_library_has_swallowed_the_cancellation():
    background, started = Background(), asyncio.Event()

    async def connect():
        started.set()
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            raise Outage from None

    background.repeat("connect", connect, 0)
    await started.wait()
    started.clear()
    await background.close()
    assert not started.is_set()
