"""The way to a provider: a key and the connections that carry it."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import aiohttp

from ..contracts.config import ProviderConfig
from .http import http_client
from .sockets import IdleSockets

_IDLE_SECONDS = 300
# Where an operator may have put a key, or named the organisation that pays.
_OPERATORS_OWN = {
    *("authorization", "x-api-key", "api-key", "x-goog-api-key", "key"),
    *("openai-organization", "openai-project"),
}


@dataclass(slots=True)
class Line:
    config: ProviderConfig
    http: aiohttp.ClientSession
    sockets: IdleSockets = field(default_factory=IdleSockets)
    # A WebSocket has failed, so none is tried before this time.
    on_sse_until: float = 0


class CustomerLines:
    """Each account that has its own key also has its own connections, until they have been idle."""

    def __init__(self, config: ProviderConfig) -> None:
        left_out = {*_OPERATORS_OWN, (config.api_key_header or "").lower()}
        kept = {
            part: {name: value for name, value in given.items() if name.lower() not in left_out}
            for part, given in (("headers", config.headers), ("query", config.query))
        }
        self._config = config.model_copy(update=kept)
        self._lines: dict[str, Line] = {}
        self._users: Counter[str] = Counter()
        self._closing: dict[str, asyncio.Task[None]] = {}

    @contextmanager
    def using(self, account_id: str) -> Iterator[Line]:
        if account_id not in self._lines:
            self._lines[account_id] = Line(self._config, http_client())
        if closing := self._closing.pop(account_id, None):
            closing.cancel()
        self._users[account_id] += 1
        try:
            yield self._lines[account_id]
        finally:
            self._users[account_id] -= 1
            if not self._users[account_id]:
                del self._users[account_id]
                self._closing[account_id] = asyncio.create_task(self._close_later(account_id))

    async def _close_later(self, account_id: str) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        del self._closing[account_id]
        await _close(self._lines.pop(account_id))

    async def close(self) -> None:
        for task in self._closing.values():
            task.cancel()
        await asyncio.gather(*map(_close, self._lines.values()))


async def _close(line: Line) -> None:
    await line.sockets.close()
    await line.http.close()
