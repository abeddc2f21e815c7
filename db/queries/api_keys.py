"""Accounts' API keys."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import sqlalchemy as sa

from ...contracts import pb
from ...contracts.errors import NotFound
from ...contracts.ids import new_id
from ...rules.access import Access
from ..pool import Reader
from ..schema import api_keys
from ..statements import Statement

SCOPES = ("turns", "billing")
# Recording every use would make each request a write.
_IS_USE_UNRECORDED = "coalesce(last_used_time < now() - interval '1 minute', true)"


@dataclass(frozen=True, slots=True)
class Tenant:
    """An account as its key's request finds it."""

    account_id: str
    key_id: str
    scopes: tuple[str, ...]
    access: Access
    markup_percent: Decimal
    has_funds: bool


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


async def authenticate(reader: Reader, secret: str) -> Tenant | None:
    """None for a key that is unknown, revoked or expired."""
    row = await reader.fetchrow(
        f"""SELECT k.id, k.account_id, scopes, models, tools, markup_percent,
                balance_micros + credit_line_micros > 0 AS has_funds,
                {_IS_USE_UNRECORDED} AS is_use_unrecorded
            FROM api_keys k JOIN accounts a ON a.id = k.account_id
            LEFT JOIN account_access USING (account_id)
            WHERE secret_sha256 = $1 AND revoke_time IS NULL
            AND coalesce(expire_time > now(), true)""",
        _hash(secret),
    )
    if row is None:
        return None
    if row["is_use_unrecorded"]:
        query = f"UPDATE api_keys SET last_used_time = now() WHERE id = $1 AND {_IS_USE_UNRECORDED}"
        await reader.execute(query, row["id"])
    return Tenant(
        account_id=row["account_id"],
        key_id=row["id"],
        scopes=tuple(row["scopes"]),
        access=Access(tuple(row["models"] or ()), tuple(row["tools"] or ())),
        markup_percent=row["markup_percent"],
        has_funds=row["has_funds"],
    )
