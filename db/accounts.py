"""Accounts, their keys, and money that an operator moves."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import asyncpg

from ..contracts import limits, pb
from ..contracts.errors import AlreadyExists, Invalid, NotFound, WrongState
from ..contracts.ids import new_id
from ..rules.pricing import plain
from . import ledger
from .database import Database, Reader
from .transaction import Transaction
from .waiters import wake_account

_TERMS = [field.name for field in pb.AccountTerms.DESCRIPTOR.fields]


@dataclass(frozen=True, slots=True)
class Tenant:
    """An account as its key's request finds it."""

    account_id: str
    markup_percent: Decimal
    has_funds: bool


def _message(row: asyncpg.Record) -> pb.Account:
    terms = {name: row[name] for name in _TERMS}
    terms["markup_percent"] = plain(row["markup_percent"])
    return pb.Account(
        id=row["id"],
        balance_micros=row["balance_micros"],
        held_micros=row["held_micros"],
        artifact_bytes=row["artifact_bytes"],
        terms=pb.AccountTerms(**terms),
    )


async def get_account(reader: Reader, account_id: str) -> pb.Account:
    if row := await reader.fetchrow("SELECT * FROM accounts WHERE id = $1", account_id):
        return _message(row)
    raise NotFound("account", account_id)


async def list_accounts(reader: Reader, after: str, count: int) -> list[pb.Account]:
    query = "SELECT * FROM accounts WHERE id > $1 ORDER BY id LIMIT $2"
    return [_message(row) for row in await reader.fetch(query, after, count)]


async def _set_terms(reader: Reader, account_id: str, terms: Mapping[str, object]) -> pb.Account:
    changes = ", ".join(f"{name} = coalesce(${n}, {name})" for n, name in enumerate(_TERMS, 2))
    query = f"UPDATE accounts SET {changes} WHERE id = $1 RETURNING *"
    if row := await reader.fetchrow(query, account_id, *map(terms.get, _TERMS)):
        return _message(row)
    raise NotFound("account", account_id)


async def create_account(
    database: Database, account_id: str, terms: Mapping[str, object]
) -> pb.Account:
    async with database.begin() as connection:
        try:
            await connection.execute("INSERT INTO accounts (id) VALUES ($1)", account_id)
        except asyncpg.UniqueViolationError:
            raise AlreadyExists(f"account {account_id!r} already exists") from None
        return await _set_terms(connection, account_id, terms)


async def update_account(
    database: Database, account_id: str, terms: Mapping[str, object]
) -> pb.Account:
    try:
        async with database.begin() as connection:
            account = await _set_terms(connection, account_id, terms)
    except asyncpg.CheckViolationError:
        raise WrongState("the account owes or holds more than that credit line") from None
    wake_account(database, account_id)
    return account


async def move_money(
    tx: Transaction, account_id: str, event: pb.BillingEvent, amount_micros: int
) -> None:
    """A grant, an adjustment or a refund."""
    account = await _lock(tx, account_id)
    free = account.balance_micros + account.terms.credit_line_micros - account.held_micros
    if free + amount_micros < 0:
        raise WrongState(f"the account has only {free} micros free")
    if account.balance_micros + amount_micros > 10 * limits.MICROS:
        raise Invalid("amount_micros", f"would take the balance past {10 * limits.MICROS}")
    await ledger.post(tx, account_id, event, amount_micros)
    if amount_micros > 0:
        tx.after_commit(partial(wake_account, tx.database, account_id))


async def _lock(tx: Transaction, account_id: str) -> pb.Account:
    await tx.connection.execute("SELECT FROM accounts WHERE id = $1 FOR NO KEY UPDATE", account_id)
    return await get_account(tx.connection, account_id)


async def refundable(tx: Transaction, account_id: str, call_id: str) -> int:
    """What a call was charged, less its refunds."""
    await _lock(tx, account_id)
    left = await tx.connection.fetchval(
        """SELECT -amount_micros - (SELECT coalesce(sum(amount_micros), 0) FROM ledger
               WHERE model_call_id = $2 AND kind = 'charge_refunded')
           FROM ledger WHERE model_call_id = $2 AND kind = 'usage_recorded' AND account_id = $1""",
        *(account_id, call_id),
    )
    if left is None:
        raise NotFound("model call", call_id)
    return int(left)


def _hash(secret: str) -> bytes:
    """Keys are long and random, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode()).digest()


async def create_key(reader: Reader, account_id: str) -> pb.CreateApiKeyResponse:
    key = pb.CreateApiKeyResponse(key_id=new_id("key"), secret=f"tg_{secrets.token_urlsafe(32)}")
    if not await reader.fetchval(
        "INSERT INTO api_keys SELECT $1, id, $3 FROM accounts WHERE id = $2 RETURNING true",
        *(key.key_id, account_id, _hash(key.secret)),
    ):
        raise NotFound("account", account_id)
    return key


async def list_keys(reader: Reader, account_id: str, after: str, count: int) -> list[pb.ApiKey]:
    rows = await reader.fetch(
        """SELECT id, create_time, revoke_time FROM api_keys WHERE account_id = $1 AND id > $2
           ORDER BY id LIMIT $3""",
        *(account_id, after, count),
    )
    return [pb.ApiKey(**row) for row in rows]


async def revoke_key(reader: Reader, key_id: str) -> None:
    if not await reader.fetchval(
        "UPDATE api_keys SET revoke_time = coalesce(revoke_time, now()) WHERE id = $1 RETURNING true",
        key_id,
    ):
        raise NotFound("key", key_id)


async def authenticate(reader: Reader, secret: str) -> Tenant | None:
    row = await reader.fetchrow(
        """SELECT a.id, markup_percent, balance_micros + credit_line_micros > 0
           FROM api_keys k JOIN accounts a ON a.id = k.account_id
           WHERE secret_sha256 = $1 AND revoke_time IS NULL""",
        _hash(secret),
    )
    return Tenant(*row) if row else None
