"""Accounts: their terms, their access and their funds."""

from collections.abc import Mapping
from datetime import datetime

import asyncpg
import sqlalchemy as sa

from ...contracts import pb
from ...contracts.errors import AlreadyExists, NotFound, WrongState
from ...rules.access import Access
from ...rules.funds import Funds
from ...rules.pricing import plain
from .. import statements
from ..database import Database
from ..pool import Connection, Reader
from ..schema import account_access, accounts
from ..statements import Statement, Write

_a = accounts.c
# The fields of `AccountTerms` that are columns.
_TERMS = (
    "credit_line_micros",
    "markup_percent",
    "low_balance_micros",
    "max_concurrent_calls",
    "artifact_quota_bytes",
)
_ACCOUNTS = sa.select(
    *_a["id", "balance_micros", "held_micros", "artifact_bytes", *_TERMS],
    *account_access.c["models", "tools"],
).outerjoin(account_access, account_access.c.account_id == _a.id)
_FIND = Statement(_ACCOUNTS.where(_a.id == sa.bindparam("id")))
_LIST = Statement(
    _ACCOUNTS.where(_a.id > sa.bindparam("after")).order_by(_a.id).limit(sa.bindparam("count"))
)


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
    if row := await reader.fetchrow(*_FIND(id=account_id)):
        return _message(row)
    raise NotFound("account", account_id)


async def list_accounts(reader: Reader, after: str, count: int) -> list[pb.Account]:
    return [_message(row) for row in await reader.fetch(*_LIST(after=after, count=count))]


async def read_access(reader: Reader, account_id: str) -> Access:
    query = "SELECT models, tools FROM account_access WHERE account_id = $1"
    row = await reader.fetchrow(query, account_id)
    return Access(tuple(row["models"]), tuple(row["tools"])) if row else Access()


async def put_account(
    database: Database, account_id: str, terms: Mapping[str, object], *, is_new: bool
) -> pb.Account:
    """Terms that are not given stay as they are."""
    try:
        async with database.begin() as connection:
            if is_new:
                await connection.execute("INSERT INTO accounts (id) VALUES ($1)", account_id)
            if columns := {name: terms[name] for name in _TERMS if name in terms}:
                update = sa.update(accounts).where(_a.id == account_id).values(columns)
                await connection.execute(*Statement(update)())
            if isinstance(access := terms.get("access"), Access):
                await connection.execute(
                    """INSERT INTO account_access (account_id, models, tools)
                       SELECT id, $2, $3 FROM accounts WHERE id = $1
                       ON CONFLICT (account_id) DO UPDATE SET models = $2, tools = $3""",
                    *(account_id, access.models, access.tools),
                )
            return await get_account(connection, account_id)
    except asyncpg.UniqueViolationError:
        raise AlreadyExists(f"account {account_id!r} already exists") from None
    except asyncpg.CheckViolationError:
        raise WrongState("the account owes or holds more than that credit line") from None


FUNDS = [
    _a.id.label("account_id"),
    _a.balance_micros.label("highest_balance_micros"),
    *_a["balance_micros", "held_micros", "open_calls"],
    *_a["credit_line_micros", "low_balance_micros", "max_concurrent_calls"],
    (_a.contended_until > sa.func.now()).label("is_contended"),
    (_a.limits_version > 0).label("has_limits"),
]
_LOCK_FUNDS = Statement(
    sa.select(*FUNDS).where(_a.id == sa.bindparam("id")).with_for_update(key_share=True)
)


def load_funds(row: asyncpg.Record) -> Funds:
    return Funds(**{column.name: row[column.name] for column in FUNDS})


async def lock_funds(connection: Connection, account_id: str) -> Funds:
    """The account's row is the lock on its balance, its holds, its limits and its ledger."""
    if row := await connection.fetchrow(*_LOCK_FUNDS(id=account_id)):
        return load_funds(row)
    raise NotFound("account", account_id)


def change(**values: object) -> sa.Update:
    return sa.update(accounts).where(_a.id == sa.bindparam("account_id")).values(values)


_HOLD = change(
    held_micros=_a.held_micros + sa.bindparam("micros"),
    open_calls=_a.open_calls + 1,
    last_admit_time=sa.func.clock_timestamp(),
)


def hold(account_id: str, micros: int) -> Write:
    return Write(_HOLD, account_id=account_id, micros=micros)


def mark_contended(account_id: str, until: datetime) -> Write:
    return statements.update(accounts, account_id, contended_until=until)
