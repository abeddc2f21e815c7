"""Reading requests, so that no account's take more than a bounded part of this process's memory."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import TypeVar

from ..contracts import limits
from ..contracts.errors import Invalid, Throttled
from ..isolation.shares import Share, Shares, working_for
from ..service.access import Caller
from .pacing import Pacer

T = TypeVar("T")
# Each may have a full page to answer with. Further requests of the account wait their turn.
REQUESTS_AT_ONCE = 24
# With those that wait. gRPC buffers up to 64 KiB of each.
REQUESTS_IN_LINE = 2_000
_REQUESTS_OF_USER = 20
# Room for two requests of unknown size to be read, beside small ones that are being served.
_REQUEST_BYTES_AT_ONCE = 2 * limits.REQUEST_BYTES + 8 * limits.MIB
# A request that is slow to arrive moves to one of a few other places, and frees that room.
_SLOW_SECONDS, _SLOW_REQUESTS = 0.5, 3
READ_SECONDS = 120


class Intake:
    def __init__(self) -> None:
        self._bytes = Shares(each=_REQUEST_BYTES_AT_ONCE)
        self.requests = Shares(each=REQUESTS_AT_ONCE)
        self._slow = Shares(each=_SLOW_REQUESTS)
        self._line = Shares(each=REQUESTS_IN_LINE)
        self._of_user, self._line_of_user = Shares(each=1), Shares(each=_REQUESTS_OF_USER)
        self.pacer = Pacer()

    @asynccontextmanager
    async def place_in_line(self, caller: Caller) -> AsyncIterator[None]:
        """A token's user is served one request at a time, and so cannot fill the account's room."""
        with ExitStack() as held:
            if holder := caller.token_holder:
                with working_for(holder):
                    held.enter_context(
                        _place(self._line_of_user, f"the user has {_REQUESTS_OF_USER}")
                    )
                    held.enter_context(await self._of_user.take())
            held.enter_context(_place(self._line, f"the account has {REQUESTS_IN_LINE}"))
            yield

    @asynccontextmanager
    async def request(
        self,
        read: Callable[[], Awaitable[bytes]],
        parse: Callable[[bytes], T],
        most_bytes: int = limits.REQUEST_BYTES,
    ) -> AsyncIterator[T]:
        """Until a request is read, flow control keeps most of it at the client."""
        with ExitStack() as held:
            share = held.enter_context(await self._bytes.take(most_bytes))

            def step_aside() -> None:
                if place := self._slow.try_take():
                    held.enter_context(place)
                    share.release()

            await self.pacer.wait()
            data = await _read(read, step_aside)
            share.shrink_to(len(data))
            # Requests that were read together must not all be worked on in one round of the loop.
            await self.pacer.wait()
            # Storing a request costs more than sending a response.
            self.pacer.count_bytes(2 * len(data))
            request = parse(data)
            del data
            yield request


def _place(line: Shares, who_has: str) -> Share:
    if share := line.try_take():
        return share
    raise Throttled(f"{who_has} requests waiting; slow down")


async def _read(read: Callable[[], Awaitable[bytes]], if_slow: Callable[[], None]) -> bytes:
    timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, if_slow)
    try:
        async with asyncio.timeout(READ_SECONDS):
            return await read()
    except TimeoutError:
        raise Invalid("request", f"did not arrive within {READ_SECONDS} s") from None
    finally:
        timer.cancel()
