"""One request and its stream, over HTTP or a socket, under the watchdog."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable
from contextlib import closing, suppress
from typing import Any

import aiohttp
from pydantic_core import from_json

from ..contracts import limits
from ..contracts.config import Api, ProviderConfig
from ..contracts.models import Delta, FailureClass, ModelRequest, ProviderFailure, Reply
from . import anthropic, chat, completions, failures, provider_tools, responses
from .http import RequestTrace
from .pacing import Pacer, Rest
from .protocol import Json, Protocol, encode, merged
from .replies import ReplyBuilder
from .sockets import Socket
from .sse import EventParser
from .watchdog import Stalled, Watchdog

PROTOCOLS: dict[Api, Protocol] = {
    "openai-chat": chat.PROTOCOL,
    "openai-responses": responses.PROTOCOL,
    "openai-completions": completions.PROTOCOL,
    "anthropic": anthropic.PROTOCOL,
}
# A model may be silent for minutes, but a server that is there takes a connection at once.
_CONNECTING = aiohttp.ClientTimeout(connect=30)
# After an error in a stream, how long the rest of it is read for the failed call's usage.
_USAGE_SECONDS = 2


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


class Exchange:
    def __init__(
        self,
        config: ProviderConfig,
        request: ModelRequest,
        body: Json,
        key: str,
        emit: Callable[[Delta], None],
    ) -> None:
        """`body` is the protocol's, to which the operator's extra fields are added."""
        protocol = PROTOCOLS[config.api]
        self.builder = ReplyBuilder(request, emit)
        if provider_tools.always_searches(config, request.model):
            self.builder.shown_uses[provider_tools.meter_of("web_search")] = 1
        self._config = config
        self._reader = protocol.reader(config, request, self.builder)
        self._watchdog = Watchdog(config, self.builder.could_end)
        self._received = 0
        self._failure: ProviderFailure | None = None
        self.url = config.base_url.rstrip("/") + protocol.path
        self.body = merged(merged(body, config.extra_body), request.model.extra_body)
        self.headers = headers_for(config, key)
        for name, value in protocol.feature_headers(self.body).items():
            self.headers[name] = ",".join(filter(None, (self.headers.get(name), value)))

    async def over_http(self, http: aiohttp.ClientSession, rest: Rest) -> Reply:
        return await self._run(self._post(http, rest))

    async def over_socket(self, socket: Socket, *, allow_delta: bool) -> Reply:
        return await self._run(self._converse(socket, allow_delta))

    async def _run(self, transfer: Coroutine[Any, Any, None]) -> Reply:
        try:
            try:
                with self._watchdog.watching():
                    await transfer
            except Stalled as stall:
                if self._failure or not self.builder.could_end():
                    stalled = self._failure or BrokenConnection(str(stall))
                    stalled.is_past_deadline = stall.is_past_deadline and not self._failure
                    raise stalled from None
            except (aiohttp.ClientError, OSError) as error:
                if self.builder.finish is None:
                    has_cause = isinstance(error, aiohttp.ClientConnectorError)
                    refused = has_cause or isinstance(error, aiohttp.ConnectionTimeoutError)
                    # Some of aiohttp's messages quote the URL, whose query may hold a secret.
                    cause = error if has_cause else type(error).__name__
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
            failure.output_bytes, failure.uses = self.builder.output_bytes, +self.builder.shown_uses
            # An error in place of the first frame is a refusal, whatever status carried it.
            is_said = not isinstance(failure, BrokenConnection)
            failure.refused |= is_said and not self.builder.segments and not failure.report
            raise

    async def _send(self, http: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        trace = RequestTrace()
        try:
            return await http.post(
                self.url,
                data=encode(self.body),
                headers={"content-type": "application/json", **self.headers},
                params=self._config.query,
                allow_redirects=False,
                timeout=_CONNECTING,
                trace_request_ctx=trace,
            )
        except aiohttp.ClientConnectionError:
            if not trace.reused_connection:
                raise
            # A server may close a kept connection at any time. llama.cpp does after each stream.
            failure = BrokenConnection("the server closed a connection that had been kept")
            failure.resend = True
            raise failure from None

    async def _post(self, http: aiohttp.ClientSession, rest: Rest) -> None:
        async with await self._send(http) as response:
            if response.status != 200 or response.content_type == "application/json":
                try:
                    body = await response.content.readexactly(64 * limits.KIB)
                except asyncio.IncompleteReadError as whole:
                    body = whole.partial
                raise failures.from_response(response.status, body, response.headers)
            parser = EventParser()
            try:
                await self._read(response, parser, rest)
            except ProviderFailure:
                with suppress(ProviderFailure, aiohttp.ClientError, OSError):
                    async with asyncio.timeout(_USAGE_SECONDS):
                        await self._read(response, parser, lambda: None)
                raise
            if not response.content.is_eof():
                # The connection is reused only once the body's end has been read.
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.05):
                        await response.content.wait_eof()

    async def _read(
        self, response: aiohttp.ClientResponse, parser: EventParser, rest: Rest
    ) -> None:
        transport = response.connection and response.connection.transport
        with closing(Pacer(transport, rest)) as pacer:
            while not self.builder.is_over:
                if not (chunk := await response.content.readany()):
                    self._take(parser.feed(b"\n\n"), 0)
                    return
                self._take(parser.feed(chunk), len(chunk))
                pacer.has_read()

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
        has_failed = bool(self._failure)
        for frame in frames:
            try:
                is_progress |= self._feed(frame)
            except ProviderFailure as error:
                self._failure = self._failure or error
        if self._failure and not has_failed:
            raise self._failure
        self._watchdog.heard(is_progress=is_progress)

    def _feed(self, frame: str) -> bool:
        if self.builder.is_over or not frame:
            return False
        if frame == "[DONE]":
            self._reader.done()
            return False
        try:
            return self._reader.feed(_parse(frame))
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            raise BrokenConnection(f"a frame made no sense ({type(error).__name__})") from None


def headers_for(config: ProviderConfig, key: str) -> dict[str, str]:
    protocol = PROTOCOLS[config.api]
    if config.api_key_header and key:
        own = {**protocol.headers(""), config.api_key_header.lower(): key}
    else:
        own = protocol.headers(key)
    return own | {name.lower(): value for name, value in config.headers.items()}
