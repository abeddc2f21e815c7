"""Limits, and the running totals that they are measured against."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import array

from ...rules.admission import Meter
from .. import statements
from ..pool import Reader
from ..rows import SCOPES
from ..schema import accounts, limits, limits_reached, spend
from ..statements import Write
from .accounts import change

# As the subject of a limit: each user, or each workspace.
EACH = "*"
# An account has one limit for each combination of these.
KEY = ("scope", "subject", "meter", "period", "set_by_admin")


@dataclass(frozen=True, slots=True)
class Limit:
    id: str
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


# $1 is the account and $2 the day. A month is at most 31 rows of `spend`.
_WITH_USE = f"""
    SELECT l.id, l.scope, {{subject}} AS subject, l.subject = '{EACH}' AS is_for_each, l.meter,
        l.period, span.first AS period_start, l.set_by_admin, l.amount, coalesce(CASE l.scope
        WHEN 'turn' THEN (SELECT charged_micros FROM turns WHERE id = l.subject)
        WHEN 'session' THEN (SELECT charged_micros FROM sessions WHERE id = l.subject)
        ELSE (SELECT sum(CASE l.meter WHEN 'cost' THEN cost WHEN 'tokens' THEN tokens ELSE turns END)
            FROM spend s WHERE (s.account_id, s.scope, s.subject) = ($1, l.scope, {{subject}})
            AND s.day >= span.first AND s.day < span.next)
        END, 0)::bigint AS used,
        (SELECT coalesce(sum(
                CASE l.meter WHEN 'cost' THEN hold_micros WHEN 'tokens' THEN hold_tokens END), 0)
            FROM model_calls c WHERE c.account_id = $1 AND settle_time IS NULL
            AND c.day >= span.first AND c.day < span.next
            AND {{subject}} = CASE l.scope WHEN 'workspace' THEN workspace WHEN 'user' THEN user_name
                WHEN 'session' THEN root_session_id WHEN 'turn' THEN root_turn_id ELSE '' END
        )::bigint AS held
    FROM {{limits}}, LATERAL (
        SELECT CASE l.period WHEN 'day' THEN $2::date
                WHEN 'month' THEN date_trunc('month', $2::timestamp)::date
                ELSE '1970-01-01' END AS first,
            CASE l.period WHEN 'day' THEN $2 + 1
                WHEN 'month' THEN (date_trunc('month', $2::timestamp) + interval '1 month')::date
                ELSE 'infinity' END AS next
    ) AS span
    WHERE l.account_id = $1"""
_ALL = _WITH_USE.format(limits="limits l", subject="l.subject")
_MATCHING = _WITH_USE.format(
    limits=f"""unnest($3::text[], $4::text[]) AS w (scope, subject) JOIN limits l
        ON l.scope = w.scope AND l.subject IN (w.subject, '{EACH}')
        AND (w.subject <> '' OR w.scope = 'account')""",
    subject="w.subject",
)
_ONCE_PUT = _WITH_USE.format(
    limits=f"""(SELECT account_id, {", ".join(KEY)}, coalesce(id, $8) AS id, $9::bigint AS amount
        FROM (VALUES ($1::text, $3::text, $4::text, $5::text, $6::text, $7::boolean))
            AS given (account_id, {", ".join(KEY)})
        LEFT JOIN limits USING (account_id, {", ".join(KEY)})) l""",
    subject="l.subject",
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


async def is_set_by_admin(reader: Reader, account_id: str, limit_id: str) -> bool | None:
    """None if the account has no such limit."""
    query = "SELECT set_by_admin FROM limits WHERE id = $1 AND account_id = $2"
    found: bool | None = await reader.fetchval(query, limit_id, account_id)
    return found


def any_applies(account_id: Any, subjects: Mapping[str, Any]) -> sa.Exists:
    """Given expressions for the account, and for the subject in each scope."""
    wanted = sa.func.unnest(array([*subjects]), array([*subjects.values()]))
    pairs = wanted.table_valued("scope", "subject").render_derived()
    return sa.exists().where(
        limits.c.account_id == account_id,
        limits.c.scope == pairs.c.scope,
        limits.c.subject == sa.any_(array([pairs.c.subject, EACH])),
    )


# A condition on a row of `accounts` that is being locked. After a wait for that lock, Postgres reads
# only that row anew. Its version then differs from the subquery's if a limit was set meanwhile.
_seen = accounts.alias("seen")
_parameters = {scope: sa.bindparam(scope, type_=sa.Text) for scope in SCOPES}
NONE_APPLIES = (accounts.c.limits_version == 0) | (
    accounts.c.limits_version
    == sa.select(_seen.c.limits_version)
    .where(_seen.c.id == sa.bindparam("account_id"), ~any_applies(_seen.c.id, _parameters))
    .scalar_subquery()
)
_RAISE_VERSION = change(limits_version=accounts.c.limits_version + 1)


def put(limit_id: str, account_id: str, amount: int, **key: object) -> tuple[Write, Write]:
    upsert = statements.upsert(
        limits, {"account_id": account_id, **key}, id=limit_id, amount=amount
    )
    return Write(_RAISE_VERSION, account_id=account_id), upsert


def delete(**key: object) -> Write:
    return statements.delete(limits, **key)


async def last_reached(reader: Reader, limit_id: str, subject: str) -> tuple[date, int] | None:
    """The start of the period, and the limit's amount, when it last stopped the subject's turn."""
    query = "SELECT period_start, amount FROM limits_reached WHERE (limit_id, subject) = ($1, $2)"
    row = await reader.fetchrow(query, limit_id, subject)
    return (row["period_start"], row["amount"]) if row else None


def mark_reached(limit: Limit) -> Write:
    key = {"limit_id": limit.id, "subject": limit.subject}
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
