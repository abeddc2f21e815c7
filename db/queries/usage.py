"""Totals of usage records, and statements."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import array

from ...contracts import pb
from ..pool import Reader
from ..schema import accounts, ledger, model_calls
from ..statements import Statement
from .ledger import TOKEN_CLASSES

_l = ledger.c


def _of_call(term: str) -> sa.ColumnElement[str]:
    terms = sa.select(model_calls.c.terms.op("->>")(sa.literal_column(f"'{term}'")))
    found = terms.where(model_calls.c.id == _l.model_call_id).scalar_subquery()
    return sa.func.coalesce(found, "", type_=sa.Text)


GROUPS: dict[str, Any] = {
    "day": sa.func.to_char(sa.func.timezone("UTC", _l.time), "YYYY-MM-DD"),
    "month": sa.func.to_char(sa.func.timezone("UTC", _l.time), "YYYY-MM"),
    "account": _l.account_id,
    "model": _l.model,
    "tool": sa.case((_l.model == "", _of_call("tool")), else_=""),
    "agent": _of_call("agent"),
    "purpose": _of_call("purpose"),
    "workspace": _l.workspace,
    "user": _l.user_name,
    "session": _l.session_id,
}
_TOTALS = sa.select(
    sa.func.count().label("calls"),
    (-sa.func.sum(_l.amount_micros)).label("charged_micros"),
    sa.func.sum(_l.cost_micros).label("cost_micros"),
    *(sa.func.sum(_l.tokens[n]).label(name) for n, name in enumerate(TOKEN_CLASSES, 1)),
).where(_l.kind == "usage_recorded")


async def usage_totals(
    reader: Reader,
    account_id: str | None,
    span: tuple[datetime, datetime],
    group_by: Sequence[str],
    after: list[str],
    count: int,
) -> list[tuple[list[str], pb.UsageTotal]]:
    """Each total with its key, in the order of the keys."""
    key = array([GROUPS[name] for name in group_by], type_=sa.Text).label("key")
    # Naming every account lets Postgres use the index on account and time.
    whose = sa.any_(sa.func.array(sa.select(accounts.c.id).scalar_subquery()))
    query = _TOTALS.add_columns(key).where(
        _l.account_id == (account_id or whose), _l.time >= span[0], _l.time < span[1]
    )
    if after:
        query = query.where(key.element > sa.literal(after, sa.ARRAY(sa.Text)))
    query = query.group_by(sa.text("key")).order_by(sa.text("key")).limit(count)
    return [
        (
            row["key"],
            pb.UsageTotal(
                group=dict(zip(group_by, row["key"], strict=True)),
                calls=row["calls"],
                charged_micros=int(row["charged_micros"]),
                cost_micros=int(row["cost_micros"]),
                usage=pb.Usage(**{name: int(row[name]) for name in TOKEN_CLASSES}),
            ),
        )
        for row in await reader.fetch(*Statement(query)(), timeout=300)
    ]


# The kinds of a statement's lines, in order, by the kind of event.
_LINES = {
    "credit_granted": "grants",
    "model": "model",
    "tool": "tool",
    "charge_refunded": "refunds",
    "balance_adjusted": "adjustments",
    "credit_expired": "expiries",
}


async def _last_before(reader: Reader, account_id: str, time: datetime) -> tuple[int, int]:
    """The sequence of the account's last event before this time, and the balance after it."""
    row = await reader.fetchrow(
        """SELECT sequence, balance_after_micros FROM ledger WHERE account_id = $1 AND time < $2
           ORDER BY time DESC, sequence DESC LIMIT 1""",
        *(account_id, time),
    )
    return (row[0], row[1]) if row else (0, 0)


async def statement(
    reader: Reader, account_id: str, start: datetime, end: datetime
) -> pb.Statement:
    """Its events are chosen by sequence, so it adds up even while more are being appended."""
    after, opening = await _last_before(reader, account_id, start)
    last, closing = await _last_before(reader, account_id, end)
    kind = sa.case(
        (_l.kind != "usage_recorded", _l.kind), (_l.model == "", "tool"), else_="model"
    ).label("line")
    name = sa.func.coalesce(sa.func.nullif(_l.model, ""), GROUPS["tool"]).label("name")
    query = (
        sa.select(kind, name, sa.func.count(), sa.func.sum(_l.amount_micros))
        .where(_l.account_id == account_id, _l.sequence > after, _l.sequence <= last)
        .group_by(sa.text("line, name"))
        .order_by(sa.text("name"))
    )
    rows = await reader.fetch(*Statement(query)(), timeout=300)
    result = pb.Statement(opening_balance_micros=opening, closing_balance_micros=closing)
    for stored, shown in _LINES.items():
        totals = [tuple(row)[1:] for row in rows if row["line"] == stored]
        for name, count, micros in totals or [("", 0, 0)] * (stored != shown):
            result.lines.add(kind=shown, name=name, count=count, amount_micros=int(micros))
    return result
