"""The gRPC server: it reads requests, hands them to `service`, and turns errors into statuses."""

import time
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias

import grpc
import structlog
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status
from opentelemetry.trace import SpanKind

from ...contracts import limits, telemetry
from ...contracts.errors import (
    Invalid,
    NoCredit,
    Outage,
    Refusal,
    SetupError,
    Throttled,
    Unavailable,
)
from ...contracts.settings import Settings
from ...isolation.shares import SERVICE, working_for
from ...process.node import Node
from ...service.access import Authenticator, Caller
from ...service.operations import Operation, Service
from ..intake import Intake
from .parsing import parse

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
log = structlog.get_logger()
_RETRY_DELAY = timedelta(milliseconds=50)
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # Two servers on one port would each get some of the calls.
    ("grpc.so_reuseport", 0),
    # With probing, gRPC would buffer megabytes of each request that has yet to be read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Calls that arrive together wait for the event loop, and must not be dropped meanwhile.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
]


def _status_of(error: Exception) -> status_pb2.Status:
    if isinstance(error, Outage):
        log.warning("Postgres is unavailable", error=str(error))
        error = Unavailable("the database is unavailable; try again")
    if not isinstance(error, Refusal):
        log.error("a request crashed", exc_info=error)
        return status_pb2.Status(code=grpc.StatusCode.INTERNAL.value[0], message="internal error")
    status = status_pb2.Status(
        code=grpc.StatusCode[error.status].value[0], message=str(error)[:700]
    )
    if isinstance(error, Invalid):
        violation = {"field": error.field[:300], "description": error.problem[:500]}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    if isinstance(error, Throttled):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=_RETRY_DELAY))
    if isinstance(error, NoCredit) and error.shortfall:
        status.details.add().Pack(error.shortfall.message())
    return status


async def _serialised(response: Message) -> bytes:
    return response.SerializeToString()


class _Method:
    def __init__(self, operation: Operation, authenticator: Authenticator, intake: Intake) -> None:
        self._operation, self._authenticator, self._intake = operation, authenticator, intake
        self._descriptor = descriptor = operation.descriptor
        self._span_name = f"{descriptor.containing_service.full_name}/{descriptor.name}"

    def handler(self) -> "grpc.RpcMethodHandler[Any, Any]":
        """On the wire a single message is a stream of one.

        As streams, a request is read only once its caller is known and has room for it, and a
        response counts against its caller until the client has taken it.
        """
        return grpc.stream_stream_rpc_method_handler(self._serve)

    async def _serve(self, _requests: object, context: Context) -> None:
        self._intake.pacer.count_arrival()
        started, code, is_stream = time.monotonic(), "OK", self._descriptor.server_streaming
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        parent = telemetry.trace_of(metadata.get("traceparent", ""))
        try:
            with telemetry.span(self._span_name, parent=parent, kind=SpanKind.SERVER):
                caller = await self._authenticator.authenticate(metadata.get("authorization", ""))
                self._operation.authorise(caller)
                with (
                    working_for(caller.account_id if caller.tenant else SERVICE),
                    # The client has hung up.
                    suppress(grpc.aio.BaseError),
                ):
                    self._intake.pacer.count_call()
                    serve = self._stream if is_stream else self._unary
                    await self._intake.pacer.timed(serve(caller, context))
        except Exception as error:
            status = rpc_status.to_status(_status_of(error))
            code = status.code.name
        finally:
            if not is_stream:
                labels = {"method": self._descriptor.name, "status": code}
                telemetry.rpc_time.record(time.monotonic() - started, labels)
        # Not in the `except`, where the error's traceback would keep the request in memory.
        if code != "OK":
            await context.abort_with_status(status)

    def _request(self, context: Context) -> AbstractAsyncContextManager[Message]:
        async def read() -> bytes:
            if not isinstance(data := await context.read(), bytes):
                raise Invalid("request", "is missing")
            return data

        return self._intake.request(read, partial(parse, kind=self._descriptor.input_type))

    async def _unary(self, caller: Caller, context: Context) -> None:
        async with self._intake.place_in_line(caller):
            with await self._intake.requests.take() as place:
                caller = replace(caller, step_aside=place.release)
                async with self._request(context) as request:
                    response = (await self._operation.call(request, caller)).SerializeToString()
                del request
                self._intake.pacer.count_bytes(len(response))
                await context.write(response)

    async def _stream(self, caller: Caller, context: Context) -> None:
        async with self._intake.place_in_line(caller), self._request(context) as request:
            # It is kept for as long as the stream lasts, and these could be of any size.
            request.DiscardUnknownFields()
            request = type(request).FromString(request.SerializeToString())
            responses = await self._operation.stream(request, caller, _serialised)
        async with aclosing(responses):
            async for response in responses:
                self._intake.pacer.count_bytes(len(response))
                await context.write(response)
                del response
                await self._intake.pacer.wait()


class Server:
    def __init__(self, node: Node, service: Service, intake: Intake) -> None:
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._services: dict[str, dict[str, Any]] = {}
        for name, operation in service.operations.items():
            methods = self._services.setdefault(
                operation.descriptor.containing_service.full_name, {}
            )
            methods[name] = _Method(operation, service.authenticator, intake).handler()
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*each) for each in self._services.items()]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server)
        self.port = self._bind(node.settings)

    def _bind(self, settings: Settings) -> int:
        certificate = settings.tls_cert_file
        key = settings.tls_key_file
        ca = settings.tls_client_ca_file
        try:
            if not (certificate or key or ca):
                return self._server.add_insecure_port(settings.listen)
            if not (certificate and key):
                raise SetupError("TLS needs both TURNGATE_TLS_CERT_FILE and TURNGATE_TLS_KEY_FILE")
            credentials = grpc.ssl_server_credentials(
                [(key.read_bytes(), certificate.read_bytes())],
                root_certificates=ca.read_bytes() if ca else None,
                require_client_auth=ca is not None,
            )
            return self._server.add_secure_port(settings.listen, credentials)
        except RuntimeError:
            hint = "TURNGATE_LISTEN and the TLS files" if certificate else "TURNGATE_LISTEN"
            raise SetupError(f"cannot listen on {settings.listen}; check {hint}") from None

    async def start(self) -> None:
        await self.set_ready(True)
        await self._server.start()

    async def set_ready(self, is_ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, statuses.SERVING if is_ready else statuses.NOT_SERVING)

    async def stop(self, grace_seconds: float) -> None:
        """Streams end as UNAVAILABLE after the grace, and their clients resume elsewhere."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)
