"""One request and its stream, over HTTP or a socket, under the watchdog."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable
from contextlib import closing, suppress
from typing import Any

import aiohttp
from pydantic_core import from_json

from ..contracts import limits
from ..contracts.config import ProviderConfig
from ..contracts.models import Delta, FailureClass, ModelRequest, ProviderFailure, Reply
from . import failures
from .anthropic import Anthropic
from .chat import Chat
from .pacing import Pacer, Rest
from .protocol import Json, Protocol, encode
from .replies import ReplyBuilder
from .responses import Responses
from .sockets import Socket
from .sse import EventParser
from .watchdog import Stalled, Watchdog

PROTOCOLS: dict[str, type[Protocol]] = {
    "openai-chat": Chat,
    "openai-responses": Responses,
    "anthropic": Anthropic,
}


def _parse(frame: str) -> Any:
    try:
        return from_json(frame)
    except ValueError:
        # The slower parser also takes the lone half of a character that is split across frames.
        return json.loads(frame)


class BrokenConnection(ProviderFailure):
    """The transport failed, and the provider said nothing of why."""

    def __init__(self, message: str, *, refused: bool = False) -> None:
        super().__init__(FailureClass.TRANSIENT, message, refused=refused)


def _merge(body: Json, extra: Json) -> Json:
    return body | {
        name: _merge(body[name], value)
        if isinstance(value, dict) and isinstance(body.get(name), dict)
        else value
        for name, value in extra.items()
    }


class Exchange:
    def __init__(
        self, config: ProviderConfig, request: ModelRequest, key: str, emit: Callable[[Delta], None]
    ) -> None:
        self.builder = ReplyBuilder(request, emit)
        self._config = config
        self._protocol = protocol = PROTOCOLS[config.api](config, request, self.builder)
        self._watchdog = Watchdog(config, self.builder.can_settle)
        self._received = 0
        self.url = config.base_url.rstrip("/") + protocol.path
        self.body = _merge(_merge(protocol.body(), config.extra_body), request.model.extra_body)
        self.headers = headers_for(config, key)

    async def over_http(self, http: aiohttp.ClientSession, rest: Rest) -> Reply:
        return await self._run(self._post(http, rest))

    async def over_socket(self, socket: Socket, *, allow_delta: bool) -> Reply:
        return await self._run(self._converse(socket, allow_delta))

    async def _run(self, transfer: Coroutine[Any, Any, None]) -> Reply:
        try:
            try:
                async with self._watchdog.watching():
                    await transfer
            except Stalled as stall:
                if not self.builder.can_settle():
                    raise BrokenConnection(str(stall)) from None
            except (aiohttp.ClientError, OSError) as error:
                if self.builder.finish is None:
                    refused = isinstance(error, aiohttp.ClientConnectorError)
                    # Some of aiohttp's messages quote the URL, whose query may hold a secret.
                    cause = error if refused else type(error).__name__
                    raise BrokenConnection(
                        f"the connection failed: {cause}", refused=refused
                    ) from None
            else:
                if self.builder.finish is None:
                    raise BrokenConnection("the stream ended without its terminal frame")
            return self.builder.build()
        except ProviderFailure as failure:
            failure.report = self.builder.report()
            failure.prompt_usage = self.builder.prompt_usage
            # An error in place of the first frame is a refusal, whatever status carried it.
            is_said = not isinstance(failure, BrokenConnection)
            failure.refused |= is_said and not self.builder.drafts and not failure.report
            raise

    async def _post(self, http: aiohttp.ClientSession, rest: Rest) -> None:
        async with http.post(
            self.url,
            data=encode(self.body),
            headers={"content-type": "application/json", **self.headers},
            params=self._config.query,
            allow_redirects=False,
        ) as response:
            if response.status != 200 or response.content_type == "application/json":
                try:
                    body = await response.content.readexactly(64 * limits.KIB)
                except asyncio.IncompleteReadError as whole:
                    body = whole.partial
                raise failures.from_response(response.status, body, response.headers)
            parser, transport = EventParser(), response.connection and response.connection.transport
            with closing(Pacer(transport, rest)) as pacer:
                while not self.builder.is_over:
                    if not (chunk := await response.content.readany()):
                        self._take(parser.feed(b"\n\n"), 0)
                        return
                    self._take(parser.feed(chunk), len(chunk))
                    pacer.has_read()
            if not response.content.is_eof():
                # The connection is reused only once the body's end has been read.
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.05):
                        await response.content.wait_eof()

    async def _converse(self, socket: Socket, allow_delta: bool) -> None:
        await socket.send(self.body, allow_delta=allow_delta)
        while not self.builder.is_over and (frame := await socket.receive()) is not None:
            self._take([frame], len(frame))

    def _take(self, frames: Iterable[str], size: int) -> None:
        self._received += size
        if self._received > limits.RESPONSE_BYTES:
            message = f"the response has more than {limits.RESPONSE_BYTES} bytes"
            raise ProviderFailure(FailureClass.REJECTED, message)
        is_progress = False
        try:
            for frame in frames:
                if self.builder.is_over:
                    break
                if frame == "[DONE]":
                    self._protocol.done()
                elif frame:
                    is_progress |= self._protocol.feed(_parse(frame))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BrokenConnection(f"a frame made no sense ({type(error).__name__})") from None
        self._watchdog.heard(is_progress=is_progress)


def headers_for(config: ProviderConfig, key: str) -> dict[str, str]:
    protocol = PROTOCOLS[config.api]
    if config.api_key_header and key:
        own = {**protocol.headers(""), config.api_key_header.lower(): key}
    else:
        own = protocol.headers(key)
    return own | {name.lower(): value for name, value in config.headers.items()}
