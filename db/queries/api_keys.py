"""Accounts' API keys, and the session tokens that they make."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal

import sqlalchemy as sa
from asyncpg import Record

from ...contracts import pb
from ...contracts.errors import NotFound
from ...contracts.ids import new_id
from ...rules.access import Access
from ...rules.terms import Payer
from ..pool import Reader
from ..schema import api_keys
from ..statements import Statement
from .credentials import OWN_PROVIDERS

SCOPES = ("turns", "billing")
TOKEN_PREFIX = "tgs_"
# Recording every use would make each request a write.
_IS_USE_UNRECORDED = "coalesce(last_used_time < now() - interval '1 minute', true)"
_NEXT_CREDIT_TIME = """least(
    (SELECT min(effective_time) FROM grants WHERE account_id = k.account_id AND state = 'scheduled'),
    (SELECT renew_time FROM account_credit c JOIN plans p ON p.name = c.plan
        WHERE account_id = k.account_id AND monthly_credit_micros > 0))"""


@dataclass(frozen=True, slots=True)
class SessionToken:
    session_id: str
    user: str
    may_approve: bool


@dataclass(frozen=True, slots=True)
class Tenant:
    """An account as its key's request finds it."""

    account_id: str
    key_id: str
    scopes: tuple[str, ...]
    access: Access
    markup_percent: Decimal
    # A turngate.v1.Plan, or nothing.
    plan: bytes
    # What it could spend if no call were in flight, which is out of date if a grant is due to change.
    room_micros: int
    is_credit_due: bool
    # When a grant next takes effect or its plan renews. It is looked up only if there is no room.
    next_credit_time: datetime | None
    # The providers for which it has keys of its own.
    own_providers: tuple[str, ...]
    # If the request came with a token that the key made, and not with the key itself.
    token: SessionToken | None = None

    @property
    def payer(self) -> Payer:
        payer = Payer(self.markup_percent, self.own_providers)
        return payer.on_plan(pb.Plan.FromString(self.plan)) if self.plan else payer


def _hash(secret: str) -> bytes:
    """Keys are long and random, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode()).digest()


async def create_key(
    reader: Reader,
    account_id: str,
    name: str = "",
    scopes: Sequence[str] = SCOPES,
    expire_time: datetime | None = None,
) -> pb.CreateApiKeyResponse:
    key = pb.CreateApiKeyResponse(key_id=new_id("key"), secret=f"tg_{secrets.token_urlsafe(32)}")
    if not await reader.fetchval(
        """INSERT INTO api_keys (id, account_id, secret_sha256, name, scopes, expire_time)
           SELECT $1, id, $3, $4, $5, $6 FROM accounts WHERE id = $2 RETURNING true""",
        *(key.key_id, account_id, _hash(key.secret), name, scopes, expire_time),
    ):
        raise NotFound("account", account_id)
    return key


async def list_keys(reader: Reader, account_id: str, after: str, count: int) -> list[pb.ApiKey]:
    keys = api_keys.c
    query = sa.select(
        *keys["id", "name", "scopes", "create_time", "expire_time", "revoke_time", "last_used_time"]
    ).where(keys.account_id == account_id, keys.id > after)
    rows = await reader.fetch(*Statement(query.order_by(keys.id).limit(count))())
    return [pb.ApiKey(**row) for row in rows]


async def revoke_key(reader: Reader, key_id: str) -> None:
    if not await reader.fetchval(
        "UPDATE api_keys SET revoke_time = coalesce(revoke_time, now()) WHERE id = $1 RETURNING true",
        key_id,
    ):
        raise NotFound("key", key_id)


async def create_token(
    reader: Reader, secret: str, key_id: str, token: SessionToken, ttl: timedelta
) -> datetime:
    """Returns when it expires. A token that exists already keeps its time."""
    expire_time: datetime | None = await reader.fetchval(
        """INSERT INTO session_tokens (secret_sha256, key_id, session_id, user_name, may_approve, expire_time)
           SELECT $1, $2, id, $4, $5, now() + $6 FROM sessions WHERE id = $3 FOR KEY SHARE
           ON CONFLICT (secret_sha256) DO UPDATE SET key_id = $2 RETURNING expire_time""",
        *(_hash(secret), key_id, token.session_id, token.user, token.may_approve, ttl),
    )
    if expire_time is None:
        raise NotFound("session", token.session_id)
    return expire_time


async def authenticate(reader: Reader, secret: str) -> Tenant | None:
    """None for a key that is unknown, revoked or expired, and for a token that is or whose key is."""
    if not secret.startswith(TOKEN_PREFIX):
        return await _tenant(reader, "secret_sha256", _hash(secret))
    row = await reader.fetchrow(
        """SELECT key_id, session_id, user_name, may_approve FROM session_tokens
           WHERE secret_sha256 = $1 AND expire_time > now()""",
        _hash(secret),
    )
    if row is None or not (tenant := await _tenant(reader, "k.id", row["key_id"])):
        return None
    return replace(
        tenant, token=SessionToken(row["session_id"], row["user_name"], row["may_approve"])
    )


_TERMS = f"""k.account_id, models, tools, markup_percent, plan, room_micros,
    coalesce(due_time <= now(), false) AS is_credit_due, {OWN_PROVIDERS} AS own_providers,
    CASE WHEN room_micros <= 0 THEN {_NEXT_CREDIT_TIME} END AS next_credit_time"""


async def _tenant(reader: Reader, column: str, value: object) -> Tenant | None:
    row = await reader.fetchrow(
        f"""SELECT k.id, scopes, {_IS_USE_UNRECORDED} AS is_use_unrecorded, {_TERMS}
            FROM api_keys k JOIN account_terms USING (account_id)
            WHERE {column} = $1 AND revoke_time IS NULL
            AND coalesce(expire_time > now(), true)""",
        value,
    )
    if row is None:
        return None
    if row["is_use_unrecorded"]:
        query = f"UPDATE api_keys SET last_used_time = now() WHERE id = $1 AND {_IS_USE_UNRECORDED}"
        await reader.execute(query, row["id"])
    return _load(row, row["id"], tuple(row["scopes"]))


async def tenant_without_key(reader: Reader, account_id: str) -> Tenant:
    """For what an account has asked for in advance, such as a scheduled turn."""
    [row] = await reader.fetch(
        f"SELECT {_TERMS} FROM account_terms k WHERE account_id = $1", account_id
    )
    return _load(row, "", ())


def _load(row: Record, key_id: str, scopes: tuple[str, ...]) -> Tenant:
    return Tenant(
        account_id=row["account_id"],
        key_id=key_id,
        scopes=scopes,
        access=Access(tuple(row["models"]), tuple(row["tools"])),
        markup_percent=row["markup_percent"],
        plan=row["plan"] or b"",
        room_micros=row["room_micros"],
        is_credit_due=row["is_credit_due"],
        next_credit_time=row["next_credit_time"],
        own_providers=tuple(row["own_providers"]),
    )
