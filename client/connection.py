"""A channel to Turngate: authentication, request ids, retries and resumed streams."""

import asyncio
import copy
import os
import random
import re
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from ..contracts import limits, pb
from ..contracts.proxies import is_exempt
from ..rules.retries import backoff

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response")
Detail = TypeVar("Detail", bound=Message)
DEFAULT_ADDRESS = "127.0.0.1:7470"
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.lb_policy_name", "round_robin"),
    # Otherwise a new client inherits the backoff of an older one whose server had that address.
    ("grpc.use_local_subchannel_pool", 1),
]
# A stopping server cancels the calls that it has not finished.
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
# How gRPC says that it found no server to send a call to.
_UNSENT = ("failed to connect", "connections to all", "errors resolving", "DNS")
# Without an idempotency key, a repeat of these would act twice or report a false error.
_UNREPEATABLE = (pb.CreateApiKeyRequest, pb.CreateAccountRequest)
# If one of these finds nothing after a try whose answer was lost, that try did the work.
_DELETIONS: dict[type[Message], type[Message]] = {
    getattr(pb, name): getattr(pb, name.removesuffix("Request") + "Response")
    for name in dir(pb)
    if re.fullmatch(r"Delete\w+Request", name)
}
_CALL_SECONDS = 60
_LARGEST_PAGE = 500


class TurngateError(Exception):
    """A call was refused, or could not be made in time.

    `code` is its gRPC status. If `may_pass` is true, the same call may succeed later: it has been retried
    for `retry_seconds` already. `shortfall` is set if a turn was refused for lack of credit.
    """

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        *,
        may_pass: bool = False,
        shortfall: pb.BudgetShortfall | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.may_pass = may_pass
        self.shortfall = shortfall


def _credentials_from_env() -> grpc.ChannelCredentials | None:
    names = ("CA_FILE", "KEY_FILE", "CERT_FILE")
    files = [os.environ.get(f"TURNGATE_CLIENT_{name}") for name in names]
    if not any(files) and os.environ.get("TURNGATE_CLIENT_TLS", "").lower() not in ("1", "true"):
        return None
    return grpc.ssl_channel_credentials(
        *(Path(file).read_bytes() if file else None for file in files)
    )


def _avoids_proxies(target: str) -> bool:
    """gRPC would send loopback to its proxy, and reads `no_proxy` only in lower case.

    A target is `host:port`, `dns:///host:port`, or a list such as `ipv4:host:port,host:port`.
    """
    for address in re.sub(r"^(dns:(//[^/]*/)?|ipv[46]:/*)", "", target).split(","):
        host, _, port = address.rpartition(":")
        if not (is_exempt(host, int(port)) if port.isdecimal() else is_exempt(address, 443)):
            return False
    return True


class Connection:
    def __init__(
        self,
        address: str | None = None,
        api_key: str | None = None,
        *,
        credentials: grpc.ChannelCredentials | None = None,
        retry_seconds: float = 60,
    ) -> None:
        """Connect to the API. The defaults are `TURNGATE_ADDRESS` and `TURNGATE_API_KEY`.

        While the server is unavailable, calls and streams are retried for `retry_seconds`.
        """
        self.address = address or os.environ.get("TURNGATE_ADDRESS") or DEFAULT_ADDRESS
        key = (api_key or os.environ.get("TURNGATE_API_KEY", "")).strip()
        if not (key and key.isascii() and key.isprintable()):
            problem = "is not a valid key" if key else "is not set"
            raise TurngateError(grpc.StatusCode.UNAUTHENTICATED, f"TURNGATE_API_KEY {problem}")
        self.retry_seconds = retry_seconds
        self._metadata = (("authorization", f"Bearer {key}"),)
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not _avoids_proxies(self.address)))]
        if credentials := credentials or _credentials_from_env():
            self._channel = grpc.aio.secure_channel(self.address, credentials, options)
        else:
            self._channel = grpc.aio.insecure_channel(self.address, options)
        self.turns = pb.TurnServiceStub(self._channel)
        self.billing = pb.BillingServiceStub(self._channel)
        self.admin = pb.AdminServiceStub(self._channel)

    async def close(self) -> None:
        """Close the connection, as leaving a `with` block does. Turns go on."""
        await self._channel.close()

    async def call(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        """Call any unary RPC of `turns`, `billing` or `admin`. An empty `request_id` is filled in."""
        if getattr(request, "request_id", None) == "":
            request = copy.copy(request)
            request.request_id = uuid.uuid4().hex  # type: ignore[attr-defined]
        patience = _Patience(self, 0 if isinstance(request, _UNREPEATABLE) else self.retry_seconds)
        while True:
            try:
                return await method(request, metadata=self._metadata, timeout=_CALL_SECONDS)
            except grpc.aio.AioRpcError as error:
                is_gone = patience.may_have_acted and error.code() == grpc.StatusCode.NOT_FOUND
                if is_gone and (deleted := _DELETIONS.get(type(request))):
                    return cast(Response, deleted())
                await patience.bear(error)

    async def list_all(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Any, Any]",
        request: Any,
        field: str,
        limit: int | None = None,
    ) -> list[Any]:
        """Page through a list, and give the entries of this field from every response, up to `limit`."""
        request, found = copy.copy(request), []
        request.page_size = request.page_size or min(limit or _LARGEST_PAGE, _LARGEST_PAGE)
        while True:
            page = await self.call(method, request)
            found += list(getattr(page, field))
            if not page.next_page_token or (limit is not None and len(found) >= limit):
                return found[:limit]
            request.page_token = page.next_page_token

    async def watch(
        self, session_id: str, after_sequence: int = 0, turn_id: str = ""
    ) -> AsyncGenerator[pb.Event, None]:
        """A session's events, each exactly once, across any number of reconnections."""
        request = pb.WatchEventsRequest(
            session_id=session_id, after_sequence=after_sequence, turn_id=turn_id
        )
        async with aclosing(self._follow(self.turns.WatchEvents, request)) as responses:
            async for response in responses:
                for event in response.events:
                    request.after_sequence = event.sequence
                    yield event

    async def watch_billing(
        self, cursor: str = "", account_id: str = ""
    ) -> AsyncGenerator[pb.WatchBillingEventsResponse, None]:
        """Pages of the billing feed. Store each page's `next_cursor` once it is dealt with."""
        request = pb.WatchBillingEventsRequest(account_id=account_id, cursor=cursor)
        async with aclosing(self._follow(self.billing.WatchBillingEvents, request)) as responses:
            async for response in responses:
                request.cursor = response.next_cursor
                if response.events:
                    yield response

    async def _follow(
        self, method: "grpc.aio.UnaryStreamMultiCallable[Request, Response]", request: Request
    ) -> AsyncGenerator[Response, None]:
        """The caller keeps `request` at the point from which to resume."""
        patience = _Patience(self, self.retry_seconds)
        while True:
            stream = method(request, metadata=self._metadata)
            try:
                async for response in stream:
                    patience.reset()
                    yield response
                return
            except grpc.aio.AioRpcError as error:
                await patience.bear(error)
            finally:
                stream.cancel()


def _detail(error: grpc.aio.AioRpcError, kind: type[Detail]) -> Detail | None:
    metadata, found = dict(tuple(error.trailing_metadata() or ())), kind()
    status = Status.FromString(metadata.get("grpc-status-details-bin", b""))
    return found if any(detail.Unpack(found) for detail in status.details) else None


class _Patience:
    def __init__(self, connection: Connection, seconds: float) -> None:
        self._address = connection.address
        self._seconds = seconds
        # Whether a try that failed may all the same have done its work.
        self.may_have_acted = False
        self.reset()

    def reset(self) -> None:
        self._failures = 0
        self._deadline: float | None = None

    async def bear(self, error: grpc.aio.AioRpcError) -> None:
        """Wait before the next try, or raise."""
        code, details = error.code(), error.details() or ""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        # Other refusals with the code of throttling, such as for a full quota, have no `RetryInfo`.
        is_throttled = _detail(error, RetryInfo) is not None
        is_unsent = details.startswith(_UNSENT)
        may_pass = code in _PASSING or is_throttled
        self.may_have_acted |= not (is_throttled or is_unsent)
        if not may_pass or time.monotonic() >= self._deadline:
            if is_unsent:
                details = f"cannot reach Turngate at {self._address}: {details.rpartition(': ')[2]}"
            shortfall = _detail(error, pb.BudgetShortfall)
            raise TurngateError(code, details, may_pass=may_pass, shortfall=shortfall) from None
        await asyncio.sleep(backoff(0.05, self._failures, random.random(), longest=2))
        self._failures += 1
