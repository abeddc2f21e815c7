"""A configured provider: its keys, its choice of transport, and what it knows of its models."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp

from ..contracts import limits
from ..contracts.config import ProviderConfig
from ..contracts.history import Step
from ..contracts.models import Delta, Finish, Model, ModelRequest, ProviderFailure, Reply
from . import failures, families
from .concessions import Concessions
from .dialects import dialect_of
from .exchange import PROTOCOLS, BrokenConnection, Exchange, headers_for
from .keys import KeyRing
from .lines import CustomerLines, Line
from .open_models import escape_request
from .pacing import Rest
from .protocol import replayable
from .responses import step_input
from .schema_work import with_schemas_of
from .sockets import Socket
from .windows import FALLBACK_WINDOW, Windows

_STALE_SOCKET = ("previous_response_not_found", "websocket_connection_limit_reached")


class Provider:
    def __init__(self, config: ProviderConfig, folder: Path, http: aiohttp.ClientSession) -> None:
        self.config = config
        self.keys = KeyRing(config, folder)
        self._line, self._customers = Line(config, http), CustomerLines(config)
        self._concessions = Concessions()
        self._windows = Windows(config, self.keys, http)

    @property
    def binds_reasoning(self) -> bool:
        return self.config.api == "anthropic"

    @property
    def moves_tool_images(self) -> bool:
        return self.config.api == "openai-chat"

    def can_force(self, model: Model, choice: str) -> bool:
        """Whether a request can make the model call a tool. `choice` is `required`, or its name."""
        dialect = dialect_of(self.config)
        if self.config.api == "openai-completions" or dialect == "ollama":
            return False
        if dialect == "llama.cpp":
            return choice == "required"
        return model.upstream != "deepseek-reasoner" and families.can_force_claude(model.upstream)

    @property
    def truncates_silently(self) -> bool:
        """Whether it answers a prompt that is too long from a part of it, without an error."""
        return dialect_of(self.config) == "ollama"

    async def call(
        self,
        request: ModelRequest,
        emit: Callable[[Delta], None],
        rest: Rest,
        customer_key: str = "",
    ) -> Reply:
        """Send one request, once. Raises ProviderFailure; whoever retries must be admitted again."""
        if customer_key:
            with self._customers.using(request.account_id) as line:
                return await self._call(line, customer_key, request, emit, rest)
        return await self._call(self._line, self.keys.pick(request.cache_key), request, emit, rest)

    async def _call(
        self, line: Line, key: str, request: ModelRequest, emit: Callable[[Delta], None], rest: Rest
    ) -> Reply:
        profile = request.model.profile
        if profile and profile.escape_control_tokens:
            request = escape_request(request)
        body = await with_schemas_of(request, PROTOCOLS[self.config.api].body, self.config, request)
        # A refusal can depend on the organisation behind the key, and on whether there are tools.
        scope = (request.account_id, request.model.upstream, key, "tools" in body)
        sent = self._concessions.apply(scope, body)
        exchange = Exchange(line.config, request, sent, key, emit)
        try:
            if socket := await self._socket(line, (request.cache_key, key)):
                return await self._over_socket(line, socket, exchange, request, key)
            return await exchange.over_http(line.http, rest)
        except ProviderFailure as failure:
            if line is self._line:
                self.keys.report(key, failure)
            failure.resend |= self._concessions.learn(scope, body, sent, failure)
            self._windows.learn(request.model, failure)
            raise

    async def _socket(self, line: Line, pool_key: tuple[str, str]) -> Socket | None:
        """None means SSE."""
        config = line.config
        has_sockets = config.api == "openai-responses" and config.websocket != "none"
        if (
            not has_sockets
            or config.transport == "http-sse"
            or time.monotonic() < line.on_sse_until
        ):
            return None
        if socket := line.sockets.take(pool_key):
            return socket
        try:
            async with asyncio.timeout(min(config.first_frame_seconds, 10)):
                connection = await line.http.ws_connect(
                    f"{config.base_url.rstrip('/')}/responses",
                    headers=headers_for(config, pool_key[1]),
                    params=config.query,
                    max_msg_size=limits.RESPONSE_BYTES,
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                )
        except (aiohttp.ClientError, OSError) as error:
            if self._cool_down(line):
                return None
            if isinstance(error, aiohttp.WSServerHandshakeError):
                reason = b"the WebSocket handshake was refused"
                raise failures.from_response(error.status, reason, error.headers or {}) from None
            cause = type(error).__name__
            raise BrokenConnection(f"the socket did not open: {cause}", refused=True) from None
        return Socket(connection)

    def _cool_down(self, line: Line) -> bool:
        """Stay on SSE for a while, if the transport is not pinned."""
        if self.config.transport == "auto":
            line.on_sse_until = time.monotonic() + self.config.websocket_cooldown_seconds
        return self.config.transport == "auto"

    async def _over_socket(
        self, line: Line, socket: Socket, exchange: Exchange, request: ModelRequest, key: str
    ) -> Reply:
        builder = exchange.builder
        allow_delta = self.config.transport != "ws-full" and self.config.websocket == "delta"
        try:
            reply = await exchange.over_socket(socket, allow_delta=allow_delta)
        except BaseException as error:
            socket.close()
            if isinstance(error, BrokenConnection) and not builder.segments:
                error.resend = socket.is_reused or self._cool_down(line)
            elif isinstance(error, ProviderFailure) and error.code in _STALE_SOCKET:
                error.resend = True
            raise
        # A call that is its own cache key, such as a summary, has no next step to keep a socket for.
        if not builder.is_over or request.cache_key == request.call_id:
            socket.close()
            return reply
        # The server's memory must be what a full request would say of this reply.
        step = Step("", "", reply.blocks)
        calls = [segment for segment in builder.segments.values() if segment.kind == "call"]
        sent = [(segment.name, segment.text) for segment in calls]
        is_rewritten = builder.is_rewritten or request.model.profile
        is_as_sent = sent == [replayable(call) for call in step.calls] and not is_rewritten
        if allow_delta and is_as_sent and reply.finish is Finish.STOP:
            socket.remember(reply.response_id, exchange.body, step_input(step))
        line.sockets.put((request.cache_key, key), socket)
        return reply

    async def context_window(self, model: Model) -> int:
        return await self._windows.of(model)

    async def close(self) -> None:
        await self._line.sockets.close()
        await self._customers.close()


class Unconfigured(Provider):
    """Stands in for a provider that a turn was accepted with, and that this worker lacks."""

    def __init__(self, name: str) -> None:
        self.config = ProviderConfig(
            api="openai-chat", base_url="http://unconfigured.invalid", customer_keys=True
        )
        self._name = name

    async def call(
        self,
        request: ModelRequest,
        emit: Callable[[Delta], None],
        rest: Rest,
        customer_key: str = "",
    ) -> Reply:
        raise BrokenConnection(f"provider {self._name!r} is not configured here", refused=True)

    async def context_window(self, model: Model) -> int:
        return model.context_window or FALLBACK_WINDOW
