"""Accounts, and money that an operator moves."""

from collections.abc import Mapping
from functools import partial

import asyncpg

from ..contracts import limits, pb
from ..contracts.errors import AlreadyExists, Invalid, NotFound, WrongState
from ..rules.access import Access
from ..rules.pricing import plain
from . import ledger
from .database import Database, Reader
from .transaction import Transaction
from .waiters import wake_account

# The terms that are columns of `accounts`.
_TERMS = [field.name for field in pb.AccountTerms.DESCRIPTOR.fields if field.name != "access"]
_SELECT = f"""
    SELECT id, balance_micros, held_micros, artifact_bytes, {", ".join(_TERMS)}, models, tools
    FROM accounts LEFT JOIN account_access ON account_id = id"""


def _message(row: asyncpg.Record) -> pb.Account:
    terms = {name: row[name] for name in _TERMS}
    terms["markup_percent"] = plain(row["markup_percent"])
    if row["models"] or row["tools"]:
        terms["access"] = pb.Access(models=row["models"], tools=row["tools"])
    return pb.Account(
        id=row["id"],
        balance_micros=row["balance_micros"],
        held_micros=row["held_micros"],
        artifact_bytes=row["artifact_bytes"],
        terms=pb.AccountTerms(**terms),
    )


async def get_account(reader: Reader, account_id: str) -> pb.Account:
    if row := await reader.fetchrow(f"{_SELECT} WHERE id = $1", account_id):
        return _message(row)
    raise NotFound("account", account_id)


async def list_accounts(reader: Reader, after: str, count: int) -> list[pb.Account]:
    query = f"{_SELECT} WHERE id > $1 ORDER BY id LIMIT $2"
    return [_message(row) for row in await reader.fetch(query, after, count)]


async def _set_terms(reader: Reader, account_id: str, terms: Mapping[str, object]) -> pb.Account:
    changes = ", ".join(f"{name} = coalesce(${n}, {name})" for n, name in enumerate(_TERMS, 2))
    query = f"UPDATE accounts SET {changes} WHERE id = $1"
    await reader.execute(query, account_id, *map(terms.get, _TERMS))
    if isinstance(access := terms.get("access"), Access):
        await reader.execute(
            """INSERT INTO account_access (account_id, models, tools)
               SELECT id, $2, $3 FROM accounts WHERE id = $1
               ON CONFLICT (account_id) DO UPDATE SET models = $2, tools = $3""",
            *(account_id, access.models, access.tools),
        )
    return await get_account(reader, account_id)


async def read_access(reader: Reader, account_id: str) -> Access:
    query = "SELECT models, tools FROM account_access WHERE account_id = $1"
    row = await reader.fetchrow(query, account_id)
    return Access(tuple(row["models"]), tuple(row["tools"])) if row else Access()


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
