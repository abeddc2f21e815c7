"""WebSockets for Responses: kept between a session's steps, so that a step sends only what is new."""

import asyncio
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from .protocol import Json, encode

# The provider closes a connection after an hour.
_MAX_AGE_SECONDS = 50 * 60
_IDLE_SECONDS = 300
_MAX_IDLE_SOCKETS = 2_000


def _digest(items: Sequence[Json]) -> bytes:
    return hashlib.sha256(encode(items)).digest()


@dataclass(frozen=True, slots=True)
class _Chain:
    """What the server remembers on one socket."""

    response_id: str
    fields: Json
    length: int
    digest: bytes


class Socket:
    def __init__(self, connection: aiohttp.ClientWebSocketResponse) -> None:
        self.is_reused = False
        self._connection = connection
        self._opened = time.monotonic()
        self._chain: _Chain | None = None
        self._frames: asyncio.Queue[str | None] = asyncio.Queue()
        # Reading between steps too answers pings, and notices a close.
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            async for message in self._connection:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._frames.put_nowait(message.data)
        finally:
            self._frames.put_nowait(None)
            await self._connection.close()

    @property
    def is_usable(self) -> bool:
        is_young = time.monotonic() - self._opened < _MAX_AGE_SECONDS
        return is_young and self._frames.empty() and not self._reader.done()

    async def send(self, body: Json, *, allow_delta: bool) -> None:
        fields = {name: value for name, value in body.items() if name not in ("input", "stream")}
        items, chain, self._chain = body["input"], self._chain, None
        frame = {"type": "response.create", **fields, "input": items}
        if (
            allow_delta
            and chain
            and chain.fields == fields
            and chain.digest == _digest(items[: chain.length])
        ):
            frame |= {"previous_response_id": chain.response_id, "input": items[chain.length :]}
        await self._connection.send_frame(encode(frame), aiohttp.WSMsgType.TEXT)

    async def receive(self) -> str | None:
        """None once the socket has closed."""
        return await self._frames.get()

    def remember(self, response_id: str, body: Json, output: list[Json]) -> None:
        fields = {name: value for name, value in body.items() if name not in ("input", "stream")}
        items = [*body["input"], *output]
        self._chain = _Chain(response_id, fields, len(items), _digest(items))

    def close(self) -> asyncio.Task[None]:
        self._reader.cancel()
        return self._reader


class IdleSockets:
    """Keyed by cache key, which is one session's, and so never shared between accounts."""

    def __init__(self) -> None:
        self._idle: dict[tuple[str, str], tuple[Socket, asyncio.TimerHandle]] = {}

    def take(self, key: tuple[str, str]) -> Socket | None:
        if key not in self._idle:
            return None
        socket, timer = self._idle.pop(key)
        timer.cancel()
        if not socket.is_usable:
            socket.close()
            return None
        socket.is_reused = True
        return socket

    def put(self, key: tuple[str, str], socket: Socket) -> None:
        self._discard(key)
        if len(self._idle) >= _MAX_IDLE_SOCKETS:
            self._discard(next(iter(self._idle)))
        timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._discard, key)
        self._idle[key] = (socket, timer)

    def _discard(self, key: tuple[str, str]) -> None:
        if socket := self.take(key):
            socket.close()

    async def close(self) -> None:
        sockets = filter(None, [self.take(key) for key in list(self._idle)])
        await asyncio.gather(*(socket.close() for socket in sockets), return_exceptions=True)
