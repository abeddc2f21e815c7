"""Sending an answer that follows a session's events, within bounds on memory and on slow readers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress

from aiohttp import web

from ...contracts import limits, pb
from ...contracts.errors import Outage, Throttled
from ...isolation.shares import Shares
from ...service.access import Caller
from ...service.operations import Service
from ..pacing import Pacer
from . import errors
from .exchange import Follow

# How long a stream's status waits for the first output, so that an early failure can be that status.
HOLD_SECONDS = 2
# A client that takes nothing for this long is cut off. Its turn goes on.
WRITE_SECONDS = 60
# Most clients cannot resume, so an outage of Postgres is waited out for this long.
_OUTAGE_SECONDS = 60
# Of the text that one account's unfinished responses keep for their last events, beside a little each.
KEPT_BYTES = 256 * limits.MIB
_LITTLE = 16 * limits.KIB
_KEEP_ALIVE = b": keep-alive\n\n"
_DONE = b"data: [DONE]\n\n"
_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class Follower:
    """Shared by all the requests of a process."""

    def __init__(self, service: Service, pacer: Pacer) -> None:
        self._watch, self._pacer = service.operations["WatchEvents"], pacer
        self._kept = Shares(each=KEPT_BYTES)

    async def until_over(
        self, follow: Follow, caller: Caller, send: Callable[[bytes], Awaitable[None]] | None = None
    ) -> None:
        """If this is cancelled, a later call goes on from the same place."""
        failing_since = None

        async def encode(batch: pb.WatchEventsResponse) -> bytes:
            nonlocal failing_since
            failing_since = None
            if not batch.events:
                return _KEEP_ALIVE
            data = await follow.feed(batch.events)
            follow.watch.after_sequence = batch.events[-1].sequence
            return data

        while not follow.is_over:
            try:
                await self._pass_on(follow, caller, encode, send)
            except Outage:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _OUTAGE_SECONDS:
                    raise
                await asyncio.sleep(0.5)

    async def _pass_on(
        self,
        follow: Follow,
        caller: Caller,
        encode: Callable[[pb.WatchEventsResponse], Awaitable[bytes]],
        send: Callable[[bytes], Awaitable[None]] | None,
    ) -> None:
        with ExitStack() as held:
            room = _LITTLE
            async with aclosing(await self._watch.stream(follow.watch, caller, encode)) as stream:
                async for data in stream:
                    if (lacking := follow.kept_bytes - room) > 0:
                        if not (share := self._kept.try_take(lacking + _LITTLE)):
                            raise Throttled(
                                f"the account's open responses have over {KEPT_BYTES} bytes"
                            )
                        room += held.enter_context(share).amount
                    self._pacer.count_bytes(len(data))
                    if send and data:
                        await send(data)
                    del data
                    if follow.is_over:
                        return
                    await self._pacer.wait()
        raise AssertionError("a turn has ended before the answer that follows it")

    async def stream(
        self, follow: Follow, caller: Caller, request: web.Request
    ) -> web.StreamResponse:
        """Raises only while the status has yet to be sent."""
        response = web.StreamResponse(headers=_HEADERS | follow.headers)
        unsent = [follow.opening()]

        async def write(data: bytes) -> None:
            async with asyncio.timeout(WRITE_SECONDS):
                if not response.prepared:
                    await response.prepare(request)
                    data = b"".join([*unsent, data])
                    unsent.clear()
                await response.write(data)

        async def hold(data: bytes) -> None:
            if not response.prepared and follow.may_be_refused:
                unsent.append(data)
            else:
                holding.reschedule(None)
                await write(data)

        try:
            if follow.may_be_refused:
                holding = asyncio.timeout(HOLD_SECONDS)
                try:
                    async with holding:
                        await self.until_over(follow, caller, hold)
                except TimeoutError:
                    if not holding.expired():
                        raise
                if follow.is_over and not response.prepared:
                    follow.result()
            await write(b"")
            await self.until_over(follow, caller, write)
            await write(_DONE)
        except (ConnectionError, TimeoutError):
            cut_off(request)
        except Exception as error:
            if not response.prepared:
                raise
            with suppress(ConnectionError, TimeoutError):
                await write(follow.failure(errors.of_exception(error)))
        except asyncio.CancelledError:
            # A stream that simply ended would pass for a whole one.
            if response.prepared:
                cut_off(request)
            raise
        return response


def cut_off(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()
