"""Following a log: a session's events, or the billing feed."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..contracts import limits, pb
from ..contracts.errors import Invalid, Throttled
from ..contracts.messages import FINAL_STATES
from ..db.queries.event_pages import EventReader
from ..db.queries.events import log_bounds
from ..isolation.shares import Share, Shares
from . import checks
from .access import Authenticator, Caller
from .handlers import Handlers

# How a transport writes a response. A stream that waits for its client keeps only those bytes.
Encode = Callable[[Any], Awaitable[bytes]]

# Covers a lost notification.
POLL_SECONDS = 3
KEEP_ALIVE_SECONDS = 10
# A response has about this much, or else one larger event.
RESPONSE_BYTES = 64 * limits.KIB
# Of one account's responses that clients have yet to take. gRPC keeps two copies of each.
_UNREAD_BYTES = 96 * limits.MIB
# A server cannot take a response back from gRPC, so only the clients can make room.
_ROOM_WAIT_SECONDS = 60

_unread = Shares(each=_UNREAD_BYTES)


async def room_for_response(size: int) -> Share:
    """To be taken before the response is read from Postgres, and held until it has been sent."""
    if share := _unread.try_take(size):
        return share
    try:
        async with asyncio.timeout(_ROOM_WAIT_SECONDS):
            return await _unread.take(size)
    except TimeoutError:
        unread = f"the account's other streams have left {_UNREAD_BYTES} bytes unread"
        raise Throttled(f"{unread}; close them, or slow down") from None


class Follower:
    """Tells a stream when to read again, and when to check that it may go on."""

    def __init__(self, authenticator: Authenticator, caller: Caller) -> None:
        self.news = asyncio.Event()
        self._authenticator = authenticator
        self._caller = caller
        self._checked = time.monotonic()

    async def wait(self) -> None:
        timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self.news.set)
        try:
            await self.news.wait()
        finally:
            timer.cancel()
        self.news.clear()

    async def is_keep_alive_due(self) -> bool:
        """Raises if the caller's key has expired or been revoked meanwhile."""
        if time.monotonic() - self._checked < KEEP_ALIVE_SECONDS:
            return False
        self._checked = time.monotonic()
        await self._authenticator.identify(self._caller.secret)
        return True


@contextmanager
def following(handlers: Handlers, caller: Caller, key: str) -> Iterator[Follower]:
    authenticator, node = handlers.authenticator, handlers.node
    follower = Follower(authenticator, caller)
    with (
        authenticator.streaming(caller),
        node.database.notifications.subscribe(key, follower.news.set),
    ):
        yield follower


@dataclass(slots=True)
class _Watch:
    """How far a stream of a session's events has come."""

    account_id: str
    session_id: str
    turn_id: str
    after: int
    # The watermark of pruned deltas, if the client has yet to be told of it.
    pruned: int
    # The bytes to read next.
    room: int = RESPONSE_BYTES
    has_next: bool = False
    is_over: bool = False


class Watching(Handlers):
    @cached_property
    def _reader(self) -> EventReader:
        return EventReader(self.node.database)

    async def watch_events(
        self, request: pb.WatchEventsRequest, caller: Caller, encode: Encode
    ) -> AsyncIterator[bytes]:
        checks.required(request, "session_id")
        session_id, after = request.session_id, request.after_sequence
        bounds = await log_bounds(self.pool, caller.account_id, session_id, request.turn_id)
        if not 0 <= after <= bounds.last_sequence:
            raise Invalid("after_sequence", f"must be from 0 to {bounds.last_sequence}")
        if bounds.end_sequence and after >= bounds.end_sequence:
            return
        after = max(after, (bounds.first_sequence or 1) - 1)
        pruned = bounds.deltas_pruned_through if after < bounds.deltas_pruned_through else 0
        watch = _Watch(caller.account_id, session_id, request.turn_id, after, pruned)
        with following(self, caller, session_id) as follower:
            while not watch.is_over:
                with await room_for_response(watch.room) as share:
                    is_due = await follower.is_keep_alive_due()
                    if (response := await self._next_response(watch, is_due, encode)) is not None:
                        share.shrink_to(len(response))
                        yield response
                        del response
                if not (watch.has_next or watch.is_over):
                    await follower.wait()

    async def _next_response(
        self, watch: _Watch, is_keep_alive_due: bool, encode: Encode
    ) -> bytes | None:
        page = await self._reader.read(watch.session_id, watch.after, watch.room)
        last = page.events[-1].sequence if page.events else watch.after
        # A gap means that pruning or deletion has overtaken this reader.
        if (has_gap := last != watch.after + len(page.events)) or is_keep_alive_due:
            bounds = await log_bounds(self.pool, watch.account_id, watch.session_id)
            watch.pruned = bounds.deltas_pruned_through if has_gap else watch.pruned
        events = [event for event in page.events if watch.turn_id in ("", event.turn_id)]
        response = pb.WatchEventsResponse(events=events, deltas_pruned_through=watch.pruned)
        is_wanted = bool(events or is_keep_alive_due or watch.pruned)
        watch.after, watch.pruned, watch.has_next = last, 0, page.has_next
        watch.room = RESPONSE_BYTES if page.events else max(page.size, RESPONSE_BYTES)
        if watch.turn_id and events:
            watch.is_over = events[-1].turn_changed.state in FINAL_STATES
        return await encode(response) if is_wanted else None
