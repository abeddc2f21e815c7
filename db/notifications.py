"""Hints between processes that something has changed. Losing one only delays its reader."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Literal

from ..isolation.background import Background
from .connector import Connector
from .direct import DirectConnection, hold_until_lost
from .pool import Pool

# API processes listen for events, by session or account. Workers listen for their attempts.
Channel = Literal["turngate_events", "turngate_attempts"]
EVENTS: Channel = "turngate_events"
ATTEMPTS: Channel = "turngate_attempts"

# Transactions that notify commit one at a time across the cluster. So notifications are sent
# apart from the writes, merged, and no more often than this.
_GAP_SECONDS = 0.004
# Keys have 128 bytes at most, and a payload 8,000.
_KEYS_PER_PAYLOAD = 60


class Notifications:
    def __init__(self, pool: Pool, direct: Connector, background: Background) -> None:
        self._pool = pool
        self._direct = direct
        self._background = background
        self._unsent: dict[Channel, set[str]] = {}
        self._is_sending = False
        self._subscribers: defaultdict[str, set[Callable[[], object]]] = defaultdict(set)

    def send(self, channel: Channel, key: str) -> None:
        self._unsent.setdefault(channel, set()).add(key)
        if not self._is_sending:
            self._is_sending = True
            self._background.spawn("notify", self._send_all())

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                unsent, self._unsent = self._unsent, {}
                for channel, keys in unsent.items():
                    rest = iter(keys)
                    while payload := " ".join(islice(rest, _KEYS_PER_PAYLOAD)):
                        await self._pool.execute("SELECT pg_notify($1, $2)", channel, payload)
                await asyncio.sleep(_GAP_SECONDS)
        finally:
            self._is_sending = False

    def listen(self, channel: Channel) -> None:
        async def prepare(connection: DirectConnection) -> None:
            await connection.add_listener(channel, self._heard)
            # Anything may have been missed while nobody was listening.
            self._tell(*self._subscribers)

        hold = partial(hold_until_lost, self._direct, prepare, ping_seconds=15, silence_seconds=10)
        self._background.repeat("listen", hold, 0.5)

    def _heard(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        self._tell(*str(payload).split())

    def _tell(self, *keys: str) -> None:
        for key in keys:
            for callback in self._subscribers.get(key, ()):
                callback()

    @contextmanager
    def subscribe(self, key: str, callback: Callable[[], object]) -> Iterator[None]:
        self._subscribers[key].add(callback)
        try:
            yield
        finally:
            self._subscribers[key].discard(callback)
            if not self._subscribers[key]:
                del self._subscribers[key]
