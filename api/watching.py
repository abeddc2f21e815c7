"""Following a log: a session's events, or the billing feed."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from ..contracts import pb
from ..contracts.errors import Invalid
from ..contracts.messages import FINAL_STATES
from ..db.events import EventReader
from ..db.sessions import log_bounds
from . import checks
from .access import Caller, Door
from .backend import Backend

# Covers a lost notification.
POLL_SECONDS = 3
KEEP_ALIVE_SECONDS = 10


class Follower:
    """Tells a stream when to read again, and when to check that it may go on."""

    def __init__(self, door: Door, caller: Caller) -> None:
        self.news = asyncio.Event()
        self._door = door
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
        """Raises if the caller's key has been revoked meanwhile."""
        if time.monotonic() - self._checked < KEEP_ALIVE_SECONDS:
            return False
        self._checked = time.monotonic()
        await self._door.identify(self._caller.secret)
        return True


@contextmanager
def following(backend: Backend, door: Door, caller: Caller, key: str) -> Iterator[Follower]:
    follower = Follower(door, caller)
    with door.streaming(caller), backend.database.notifications.subscribe(key, follower.news.set):
        yield follower


class Watching:
    def __init__(self, backend: Backend, door: Door) -> None:
        self._backend = backend
        self._door = door
        self._reader = EventReader(backend.database)

    async def watch_events(
        self, request: pb.WatchEventsRequest, caller: Caller
    ) -> AsyncIterator[pb.WatchEventsResponse]:
        checks.required(request, "session_id")
        session_id, turn_id, after = request.session_id, request.turn_id, request.after_sequence
        where = (self._backend.pool, caller.account_id, session_id)
        bounds = await log_bounds(*where, turn_id)
        if not 0 <= after <= bounds.last_sequence:
            raise Invalid("after_sequence", f"must be from 0 to {bounds.last_sequence}")
        if bounds.end_sequence and after >= bounds.end_sequence:
            return
        after = max(after, (bounds.first_sequence or 1) - 1)
        pruned = bounds.deltas_pruned_through if after < bounds.deltas_pruned_through else 0
        with following(self._backend, self._door, caller, session_id) as follower:
            while True:
                page = await self._reader.read(session_id, after)
                last = page.events[-1].sequence if page.events else after
                is_due = await follower.is_keep_alive_due()
                # A gap means that pruning or deletion has overtaken this reader.
                if (has_gap := last != after + len(page.events)) or is_due:
                    watermark = (await log_bounds(*where)).deltas_pruned_through
                    pruned = watermark if has_gap else pruned
                events = [event for event in page.events if turn_id in ("", event.turn_id)]
                if events or is_due or pruned:
                    yield pb.WatchEventsResponse(events=events, deltas_pruned_through=pruned)
                if turn_id and events and events[-1].turn_changed.state in FINAL_STATES:
                    return
                after, pruned = last, 0
                if not page.has_next:
                    await follower.wait()
