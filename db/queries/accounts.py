"""Accounts: their terms, their access and their funds."""

from collections.abc import Iterator, Mapping
from datetime import datetime

import asyncpg
import sqlalchemy as sa

from ...contracts import pb
from ...contracts.errors import AlreadyExists, NotFound
from ...rules.access import Access
from ...rules.funds import Funds
from ...rules.pricing import plain
from .. import statements
from ..pool import Connection, Reader
from ..schema import account_access, account_credit, accounts
from ..statements import Statement, Write

_a, _c = accounts.c, account_credit.c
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
    *_c["plan", "has_own_markup", "anniversary", "renew_time", "expiring_micros"],
    *account_access.c["models", "tools"],
).select_from(
    accounts.join(account_credit).outerjoin(account_access, account_access.c.account_id == _a.id)
)
_FIND = Statement(_ACCOUNTS.where(_a.id == sa.bindparam("id")))
_LIST = Statement(
    _ACCOUNTS.where(_a.id > sa.bindparam("after")).order_by(_a.id).limit(sa.bindparam("count"))
)


def _message(row: asyncpg.Record) -> pb.Account:
    terms = {name: row[name] for name in _TERMS}
    has_markup = row["markup_percent"] or row["has_own_markup"] or not row["plan"]
    terms["markup_percent"] = plain(row["markup_percent"]) if has_markup else None
    if row["plan"]:
        terms |= {"plan": row["plan"], "anniversary": row["anniversary"]}
    if row["models"] or row["tools"]:
        terms["access"] = pb.Access(models=row["models"], tools=row["tools"])
    return pb.Account(
        id=row["id"],
        balance_micros=row["balance_micros"],
        held_micros=row["held_micros"],
        artifact_bytes=row["artifact_bytes"],
        terms=pb.AccountTerms(**terms),
        renew_time=row["renew_time"] if row["plan"] else None,
        expiring_micros=row["expiring_micros"],
    )


async def get_account(reader: Reader, account_id: str) -> pb.Account:
    if row := await reader.fetchrow(*_FIND(id=account_id)):
        return _message(row)
    raise NotFound("account", account_id)


async def list_accounts(reader: Reader, after: str, count: int) -> list[pb.Account]:
    return [_message(row) for row in await reader.fetch(*_LIST(after=after, count=count))]


async def read_access(reader: Reader, account_id: str) -> Access:
    query = "SELECT models, tools FROM account_terms WHERE account_id = $1"
    [row] = await reader.fetch(query, account_id)
    return Access(tuple(row["models"]), tuple(row["tools"]))


async def create_account(reader: Reader, account_id: str) -> None:
    try:
        await reader.execute("INSERT INTO accounts (id) VALUES ($1)", account_id)
    except asyncpg.UniqueViolationError:
        raise AlreadyExists(f"account {account_id!r} already exists") from None


def set_terms(account_id: str, terms: Mapping[str, object]) -> Iterator[Write]:
    """Terms that are not given stay as they are. A markup of None goes back to the plan's."""
    key = {"account_id": account_id}
    if columns := {name: terms[name] or 0 for name in _TERMS if name in terms}:
        yield statements.update(accounts, account_id, **columns)
    if "markup_percent" in terms:
        is_own = terms["markup_percent"] is not None
        yield statements.upsert(account_credit, key, has_own_markup=is_own)
    if isinstance(access := terms.get("access"), Access):
        yield statements.upsert(account_access, key, models=access.models, tools=access.tools)


FUNDS = [
    _a.id.label("account_id"),
    _a.balance_micros.label("highest_balance_micros"),
    *_a["balance_micros", "held_micros", "open_calls"],
    *_a["credit_line_micros", "low_balance_micros", "max_concurrent_calls"],
    (_a.contended_until > sa.func.now()).label("is_contended"),
    (_a.limits_version > 0).label("has_limits"),
    *_c["first_grant_id", "floor_micros", "expiring_micros", "due_time"],
    _a.last_sequence,
]
# Only a row that is locked is read again after a wait, so both must be.
ACCOUNT_ROWS = (
    sa.select()
    .where(_a.id == sa.bindparam("account_id"), _c.account_id == _a.id)
    .with_for_update(key_share=True, of=[accounts, account_credit])
)
_LOCK_FUNDS = Statement(ACCOUNT_ROWS.add_columns(*FUNDS))


def load_funds(row: asyncpg.Record) -> Funds:
    return Funds(**{column.name: row[column.name] for column in FUNDS})


async def lock_funds(connection: Connection, account_id: str) -> Funds:
    """The account's row is the lock on its balance, its grants, its holds, its limits and its ledger."""
    if row := await connection.fetchrow(*_LOCK_FUNDS(account_id=account_id)):
        return load_funds(row)
    raise NotFound("account", account_id)


def change(**values: object) -> sa.Update:
    return sa.update(accounts).where(_a.id == sa.bindparam("account_id")).values(values)


_HOLD = change(
    held_micros=_a.held_micros + sa.bindparam("micros"),
    open_calls=_a.open_calls + sa.bindparam("calls"),
    last_admit_time=sa.func.clock_timestamp(),
)


def hold(account_id: str, micros: int, calls: int) -> Write:
    return Write(_HOLD, account_id=account_id, micros=micros, calls=calls)


def mark_contended(account_id: str, until: datetime) -> Write:
    return statements.update(accounts, account_id, contended_until=until)
