"""Limits, and the running totals that they are measured against."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import date

import sqlalchemy as sa

from ...rules.admission import Meter
from .. import statements
from ..pool import Reader
from ..schema import accounts, limits, limits_reached, spend
from ..statements import Statement, Write
from .accounts import change

# As the subject of a limit: each user, or each workspace.
EACH = "*"
# An account has one limit for each combination of these.
KEY = ("scope", "subject", "meter", "period", "set_by_admin")


@dataclass(frozen=True, slots=True)
class Limit:
    id: str
    # The plan that it comes from, if any.
    plan: str
    scope: str
    # Whose use this is. For a limit on each user, read for one of them, it is that user.
    subject: str
    is_for_each: bool
    meter: Meter
    # `day`, `month`, or empty for a ceiling.
    period: str
    period_start: date
    set_by_admin: bool
    amount: int
    used: int
    held: int


# $1 is the account and $2 the day.
_WITH_USE = f"""
    SELECT l.id, l.plan, l.scope, l.subject, l.subject = '{EACH}' AS is_for_each, l.meter, l.period,
        period_start, l.set_by_admin, l.amount, used, held
    FROM {{limits}} l, limit_use($1, $2, l.scope, l.subject, l.meter, l.period)
    WHERE l.account_id = $1"""
_ALL = _WITH_USE.format(limits="account_limits")
_ONCE_PUT = _WITH_USE.format(
    limits=f"""(SELECT account_id, {", ".join(KEY)}, coalesce(id, $8) AS id, '' AS plan,
            $9::bigint AS amount
        FROM (VALUES ($1::text, $3::text, $4::text, $5::text, $6::text, $7::boolean))
            AS given (account_id, {", ".join(KEY)})
        LEFT JOIN limits USING (account_id, {", ".join(KEY)}))"""
)
_MATCHING = f"""SELECT {", ".join(field.name for field in fields(Limit))}
    FROM matching_limits($1, $2, $3, $4)"""
# For a statement that holds the account's lock. It counts the limits that `billing.limits.in_force` does.
HAVE_ROOM = Statement(
    sa.text("""WITH matching AS MATERIALIZED (
            SELECT scope, meter, period, is_for_each, set_by_admin, amount, used, held
            FROM matching_limits(:account_id, :day, :scopes, :subjects))
        SELECT WHERE NOT EXISTS (
            SELECT FROM matching l
            WHERE amount - used - held < CASE meter WHEN 'cost' THEN CAST(:cost AS bigint)
                WHEN 'tokens' THEN CAST(:tokens AS bigint) ELSE CAST(:turns AS bigint) END
            AND NOT (is_for_each AND EXISTS (SELECT FROM matching own
                WHERE NOT own.is_for_each AND own.set_by_admin >= l.set_by_admin
                AND (own.scope, own.meter, own.period) = (l.scope, l.meter, l.period))))""")
)


async def matching(
    reader: Reader, account_id: str, day: date, subjects: tuple[tuple[str, str], ...]
) -> list[Limit]:
    """Given pairs of scope and subject: their own limits, and those for each in their scopes."""
    rows = await reader.fetch(_MATCHING, account_id, day, *zip(*subjects, strict=True))
    return [Limit(**row) for row in rows]


async def list_limits(
    reader: Reader, account_id: str, day: date, after: str, count: int
) -> list[Limit]:
    rows = await reader.fetch(
        f"""{_ALL} AND l.id > $3 AND NOT EXISTS (
                SELECT FROM turns WHERE l.scope = 'turn' AND id = l.subject AND end_time IS NOT NULL)
            ORDER BY l.id LIMIT $4""",
        *(account_id, day, after, count),
    )
    return [Limit(**row) for row in rows]


async def once_put(
    reader: Reader,
    account_id: str,
    day: date,
    limit_id: str,
    amount: int,
    key: tuple[tuple[str, object], ...],
) -> Limit:
    """The limit as `put` would leave it, with its use."""
    values = dict(key)
    [row] = await reader.fetch(
        _ONCE_PUT, account_id, day, *(values[name] for name in KEY), limit_id, amount
    )
    return Limit(**row)


async def root_of(reader: Reader, account_id: str, scope: str, subject: str) -> str | None:
    """Of the turn or the session that a ceiling would be on. None if the account has no such one."""
    table, root = ("turns", "root_turn_id") if scope == "turn" else ("sessions", "root_id")
    query = f"SELECT {root} FROM {table} WHERE id = $1 AND account_id = $2"
    root_id: str | None = await reader.fetchval(query, subject, account_id)
    return root_id


async def set_by(reader: Reader, account_id: str, limit_id: str) -> tuple[bool, str] | None:
    """Whether the admin key set it, and in which plan. None if the account has no such limit."""
    query = "SELECT set_by_admin, plan FROM account_limits WHERE id = $1 AND account_id = $2"
    row = await reader.fetchrow(query, limit_id, account_id)
    return (row["set_by_admin"], row["plan"]) if row else None


_RAISE_VERSION = change(limits_version=accounts.c.limits_version + 1)


def expect_limits(account_id: str) -> Write:
    """Admission looks for no limits of an account until it has been told this."""
    return Write(_RAISE_VERSION, account_id=account_id)


def put(limit_id: str, owner: str, amount: int, **key: object) -> Write:
    return statements.upsert(limits, {"account_id": owner, **key}, id=limit_id, amount=amount)


def delete(**key: object) -> Write:
    return statements.delete(limits, **key)


def _whose(account_id: str, limit: Limit) -> str:
    """A plan's limit is reached in each account separately."""
    return f"{account_id} {limit.subject}" if limit.plan else limit.subject


async def last_reached(reader: Reader, account_id: str, limit: Limit) -> tuple[date, int] | None:
    """The start of the period, and the limit's amount, when it last stopped the subject's turn.

    A plan can lose a limit at any time. This gives None if it has, and otherwise locks the limit.
    """
    row = await reader.fetchrow(
        """SELECT period_start, r.amount FROM limits l
           LEFT JOIN limits_reached r ON (r.limit_id, r.subject) = (l.id, $2)
           WHERE l.id = $1 FOR KEY SHARE OF l""",
        *(limit.id, _whose(account_id, limit)),
    )
    return (row["period_start"], row["amount"]) if row else None


def mark_reached(account_id: str, limit: Limit) -> Write:
    key = {"limit_id": limit.id, "subject": _whose(account_id, limit)}
    return statements.upsert(
        limits_reached, key, period_start=limit.period_start, amount=limit.amount
    )


_METERS = ("cost", "tokens", "turns")
_rows = statements.insert_into(spend, ("account_id", "day", *_METERS), ("scope", "subject"))
_ADD_SPEND = _rows.on_conflict_do_update(
    index_elements=spend.primary_key,
    set_={meter: spend.c[meter] + _rows.excluded[meter] for meter in _METERS},
)


def add_spend(account_id: str, subjects: Mapping[str, str], day: date, **amounts: int) -> Write:
    """Sessions and turns need no totals here, since their rows have `charged_micros`."""
    scopes = ["account", *(scope for scope in ("workspace", "user") if subjects[scope])]
    whose = {"scope": scopes, "subject": [subjects[scope] for scope in scopes]}
    totals = dict.fromkeys(_METERS, 0) | amounts
    return Write(_ADD_SPEND, account_id=account_id, day=day, **whose, **totals)
