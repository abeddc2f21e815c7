"""The HTTP server: it authenticates requests, hands them to their routes, and sends the answers."""

import asyncio
import ssl
import time
from contextlib import AsyncExitStack
from functools import partial

from aiohttp import web
from opentelemetry.trace import SpanKind
from pydantic_core import to_json

from ...contracts import telemetry
from ...contracts.errors import SetupError
from ...contracts.settings import Settings
from ...isolation.shares import working_for
from ...process.drain import CutShort
from ...process.node import Node
from ...service.access import Caller
from ...service.operations import Service
from ..intake import Intake
from . import cors, errors, following
from .bodies import Json
from .exchange import Exchange, Follow, Handler
from .following import Follower
from .responses import conversations, models
from .responses import routes as responses
from .retries import SdkTry
from .ui import routes as ui

# Longer than a load balancer's, so that it never sends a request on a connection that is closing.
_IDLE_SECONDS = 620
# A turn can sleep for days, so a stopping process waits only this long for the answers in flight.
DRAIN_SECONDS = 600
# By method and path. Only the UI's routes take a session token.
ROUTES: dict[tuple[str, str], Handler] = (
    responses.ROUTES | conversations.ROUTES | models.ROUTES | ui.ROUTES
)


class Server:
    def __init__(self, node: Node, service: Service, intake: Intake) -> None:
        self._node, self._service, self._intake = node, service, intake
        self._follower = Follower(service, intake.pacer)
        app = web.Application()
        for route, handler in ROUTES.items():
            app.router.add_route(*route, partial(self._serve, route, handler))
        app.router.add_route("*", "/{path:.*}", self._no_route)
        app.on_response_prepare.append(self._add_headers)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=_IDLE_SECONDS,
            shutdown_timeout=1,
        )

    async def start(self) -> int:
        """Returns its port."""
        settings = self._node.settings
        address = settings.require("http_listen")
        host, _, port = address.rpartition(":")
        await self._runner.setup()
        try:
            self._site = web.TCPSite(
                self._runner,
                host.strip("[]") or "127.0.0.1",
                int(port),
                ssl_context=_tls(settings),
                backlog=2048,
            )
            await self._site.start()
        except (OSError, ValueError, OverflowError):
            await self._runner.cleanup()
            hint = " and the TLS files" if settings.tls_cert_file else ""
            raise SetupError(
                f"cannot listen on {address}; check TURNGATE_HTTP_LISTEN{hint}"
            ) from None
        return int(self._runner.addresses[0][1])

    async def stop(self) -> None:
        """Most clients cannot resume elsewhere, so it waits for the answers in flight."""
        await self._site.stop()
        drain = self._node.drain
        drain.begin(self._node.config.turns.drain_seconds or DRAIN_SECONDS)
        await drain.over.wait()
        await self._runner.cleanup()

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        cors.add_headers(request, response, self._node.config.http.allowed_origins)
        response.headers["x-content-type-options"] = "nosniff"
        response.headers.setdefault("cache-control", "no-store")
        if self._node.drain.begun.is_set():
            response.force_close()
            response.headers["connection"] = "close"

    async def _no_route(self, request: web.Request) -> web.StreamResponse:
        if cors.is_preflight(request):
            return web.Response(status=204)
        problem = f"there is no {request.method} {request.raw_path[:200]!a}"
        problem += "; models are called by POST /v1/responses"
        return errors.HttpError(404, "invalid_request_error", "unknown_url", problem).response()

    async def _serve(
        self, route: tuple[str, str], handler: Handler, request: web.Request
    ) -> web.StreamResponse:
        self._intake.pacer.count_arrival()
        parent = telemetry.trace_of(request.headers.get("traceparent", ""))
        sdk_try = SdkTry(
            request, self._service.refused_tries, makes_turn=handler is responses.create
        )
        try:
            with (
                self._node.drain.in_flight(),
                telemetry.span(" ".join(route), parent=parent, kind=SpanKind.SERVER),
            ):
                caller = await self._authorised(request, takes_tokens=route in ui.ROUTES)
                exchange = Exchange(sdk_try, caller, self._service, self._intake)
                with working_for(caller.account_id), exchange.while_open:
                    self._intake.pacer.count_call()
                    return await self._intake.pacer.timed(self._answer(route, handler, exchange))
        except CutShort:
            return errors.unavailable("this process is stopping; try again").response()
        except Exception as error:
            await sdk_try.note_refusal(refusal := errors.of_exception(error))
            return refusal.response()

    async def _authorised(self, request: web.Request, *, takes_tokens: bool) -> Caller:
        authorization = request.headers.get("authorization", "").encode(errors="replace").decode()
        caller = await self._service.authenticator.authenticate(authorization)
        if not (takes_tokens and caller.token):
            caller.require_service("TurnService")
        return caller

    async def _answer(
        self, route: tuple[str, str], handler: Handler, exchange: Exchange
    ) -> web.StreamResponse:
        started, status, request = time.monotonic(), 200, exchange.request
        try:
            async with self._intake.place_in_line(exchange.caller), AsyncExitStack() as held:
                held.enter_context(await self._intake.requests.take())
                async with exchange.while_handled:
                    answer = await handler(exchange)
                if not isinstance(answer, Follow):
                    return await self._send(request, answer)
        except Exception as error:
            status = (refusal := errors.of_exception(error)).status
            raise refusal from None
        finally:
            labels = {"method": " ".join(route), "status": str(status)}
            telemetry.rpc_time.record(time.monotonic() - started, labels)
        return await self._follow(answer, request, exchange.caller)

    async def _follow(
        self, follow: Follow, request: web.Request, caller: Caller
    ) -> web.StreamResponse:
        try:
            if follow.is_streamed:
                return await self._follower.stream(follow, caller, request)
            await self._follower.until_over(follow, caller)
        finally:
            if not follow.is_over:
                self._node.database.background.spawn("abandon an answer", follow.abandoned())
        with await self._intake.requests.take():
            return await self._send(request, follow.result())

    async def _send(self, request: web.Request, answer: Json | None) -> web.StreamResponse:
        """It counts against its caller until the client has taken it."""
        if answer is None:
            return web.Response(status=204)
        body = to_json(answer)
        self._intake.pacer.count_bytes(len(body))
        response = web.Response(body=body, content_type="application/json")
        try:
            async with asyncio.timeout(following.WRITE_SECONDS):
                await response.prepare(request)
                await response.write_eof()
        except (ConnectionError, TimeoutError):
            following.cut_off(request)
        return response


def _tls(settings: Settings) -> ssl.SSLContext | None:
    """The same files as for gRPC, whose server has checked that they go together."""
    if not settings.tls_cert_file:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file)
    if settings.tls_client_ca_file:
        context.load_verify_locations(settings.tls_client_ca_file)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
