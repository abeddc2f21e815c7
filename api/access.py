"""Who is calling, and how much they may ask of this process."""

import asyncio
import hashlib
import hmac
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from google.protobuf.message import Message

from ..contracts.errors import Denied, Invalid, NotFound, OverLimit, Unauthenticated
from ..db.api_keys import Tenant, authenticate
from ..db.requests import RequestKey
from .backend import Backend

_SCOPES = {"TurnService": "turns", "BillingService": "billing"}


@dataclass(frozen=True, slots=True)
class Caller:
    secret: str
    # None for the admin key.
    tenant: Tenant | None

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

    def require_service(self, service: str) -> None:
        if self.tenant is None:
            return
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


def digest_of(message: Message) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()


def request_key(account_id: str, request_id: str, request: Message) -> RequestKey:
    rpc = type(request).__name__.removesuffix("Request")
    return RequestKey(account_id, rpc, request_id, digest_of(request))


class Door:
    def __init__(self, backend: Backend, admin_keys: Sequence[str]) -> None:
        self._backend = backend
        self._admin_keys = [key.encode() for key in admin_keys]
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
            self._queued[secret] = self._backend.database.background.spawn(
                "look a key up", self._look_up(secret)
            )
        if tenant := await asyncio.shield(self._queued[secret]):
            return Caller(secret, tenant)
        raise Unauthenticated("the API key is unknown, has expired or has been revoked")

    async def _look_up(self, secret: str) -> Tenant | None:
        """A burst of requests shares one query, which starts after each of them has arrived."""
        if running := self._running.get(secret):
            await asyncio.wait([running])
        self._running[secret] = self._queued.pop(secret)
        try:
            return await authenticate(self._backend.pool, secret)
        finally:
            del self._running[secret]

    async def admit(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise Unauthenticated("send `authorization: Bearer <API key>`")
        caller = await self.identify(secret.strip())
        if (second := int(time.monotonic())) != self._second:
            self._second = second
            self._requests.clear()
        if caller.tenant:
            self._requests[caller.account_id] += 1
            most = self._backend.config.limits.requests_per_second
            if self._requests[caller.account_id] > most:
                raise OverLimit(f"more than {most} requests a second; slow down")
        return caller

    @contextmanager
    def streaming(self, caller: Caller) -> Iterator[None]:
        name = caller.account_id if caller.tenant else ""
        if self._streams[name] >= (most := self._backend.config.limits.open_streams):
            raise OverLimit(f"the account already has {most} streams open")
        self._streams[name] += 1
        try:
            yield
        finally:
            self._streams[name] -= 1
            if not self._streams[name]:
                del self._streams[name]
