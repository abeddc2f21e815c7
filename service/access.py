"""Who is calling, and how much they may ask of this process."""

import asyncio
import hmac
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..contracts import limits
from ..contracts.errors import (
    Denied,
    Invalid,
    NotFound,
    OverLimit,
    SetupError,
    Throttled,
    Unauthenticated,
)
from ..contracts.settings import Settings
from ..db.queries.api_keys import TOKEN_PREFIX, SessionToken, Tenant, authenticate
from ..process.node import Node

_SHORTEST_ADMIN_KEY = 16
_SCOPES = {"TurnService": "turns", "BillingService": "billing"}


@dataclass(frozen=True, slots=True)
class Caller:
    secret: str
    # None for the admin key.
    tenant: Tenant | None
    # This request already counts as one of its open streams.
    is_streaming: bool = False
    # For a request that is about to wait: frees its place among those that are being served.
    step_aside: Callable[[], None] = lambda: None

    @property
    def is_admin(self) -> bool:
        return self.tenant is None

    @property
    def own(self) -> Tenant:
        if self.tenant is None:
            raise Denied("this method needs an account's key, not the admin key")
        return self.tenant

    @property
    def account_id(self) -> str:
        return self.own.account_id

    @property
    def token(self) -> SessionToken | None:
        return self.tenant.token if self.tenant else None

    @property
    def token_holder(self) -> str:
        """For a token: a name under which its user gets only a small part of the account's share."""
        token = self.token
        return f"{self.account_id}\0{token.user or token.session_id}" if token else ""

    def require_service(self, service: str) -> None:
        if self.tenant is None:
            return
        if self.token:
            raise Denied("this method needs an API key, not a session token")
        if service not in _SCOPES:
            raise Denied("this method needs the admin key")
        if _SCOPES[service] not in self.tenant.scopes:
            raise Denied(f"this method needs a key with the scope `{_SCOPES[service]}`")

    def scope(self, account_id: str) -> str | None:
        """The account that a billing request is about. None is every account."""
        if self.tenant is None:
            return account_id or None
        if account_id not in ("", self.tenant.account_id):
            raise NotFound("account", account_id)
        return self.tenant.account_id

    def one_account(self, account_id: str) -> str:
        if scope := self.scope(account_id):
            return scope
        raise Invalid("account_id", "is required with the admin key")


def admin_keys(settings: Settings) -> list[str]:
    names = ["admin_key", *["previous_admin_key"] * bool(settings.previous_admin_key)]
    for name in names:
        if len(settings.require(name)) < (least := _SHORTEST_ADMIN_KEY):
            raise SetupError(f"TURNGATE_{name.upper()} needs {least} characters or more")
    return [settings.require(name) for name in names]


class Authenticator:
    """Turns keys into callers, and bounds each account's rate of requests and its open streams."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._admin_keys = [key.encode() for key in admin_keys(node.settings)]
        self._second = 0
        self._requests: Counter[str] = Counter()
        self._streams: Counter[str] = Counter()
        # By secret: the look-up that is under way, and the one that follows it.
        self._running: dict[str, asyncio.Task[Tenant | None]] = {}
        self._queued: dict[str, asyncio.Task[Tenant | None]] = {}

    async def identify(self, secret: str) -> Caller:
        if any(hmac.compare_digest(secret.encode(), key) for key in self._admin_keys):
            return Caller(secret, None)
        if secret not in self._queued:
            self._queued[secret] = self._node.database.background.spawn(
                "look a key up", self._look_up(secret)
            )
        if tenant := await asyncio.shield(self._queued[secret]):
            return Caller(secret, tenant)
        if secret.startswith(TOKEN_PREFIX):
            raise Unauthenticated("the session token is unknown or has expired, or its API key has")
        raise Unauthenticated("the API key is unknown, has expired or has been revoked")

    async def _look_up(self, secret: str) -> Tenant | None:
        """A burst of requests shares one query, which starts after each of them has arrived."""
        if running := self._running.get(secret):
            await asyncio.wait([running])
        self._running[secret] = self._queued.pop(secret)
        try:
            return await authenticate(self._node.pool, secret)
        finally:
            del self._running[secret]

    async def authenticate(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise Unauthenticated("send `authorization: Bearer <API key>`")
        caller = await self.identify(secret.strip())
        if (second := int(time.monotonic())) != self._second:
            self._second = second
            self._requests.clear()
        # A user who is refused uses up nothing of the account's.
        if holder := caller.token_holder:
            self._count_request(holder, limits.TOKEN_REQUESTS_PER_SECOND)
        if caller.tenant:
            self._count_request(caller.account_id, self._node.config.limits.requests_per_second)
        return caller

    def _count_request(self, name: str, most: int) -> None:
        self._requests[name] += 1
        if self._requests[name] > most:
            raise Throttled(f"more than {most} requests a second; slow down")

    @contextmanager
    def streaming(self, caller: Caller) -> Iterator[Caller]:
        """Count a request as an open stream, once, or refuse it."""
        if caller.is_streaming:
            yield caller
            return
        if caller.token and self._streams[caller.token_holder] >= limits.TOKEN_STREAMS:
            raise OverLimit(f"the user already has {limits.TOKEN_STREAMS} streams open")
        names = [caller.account_id if caller.tenant else "", *filter(None, [caller.token_holder])]
        if self._streams[names[0]] >= (most := self._node.config.limits.open_streams):
            raise OverLimit(f"the account already has {most} streams open")
        self._streams.update(names)
        try:
            yield replace(caller, is_streaming=True)
        finally:
            for name in names:
                self._streams[name] -= 1
                if not self._streams[name]:
                    del self._streams[name]
