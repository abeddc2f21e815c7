"""Totals of usage records."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import array

from ...contracts import pb
from ..pool import Reader
from ..schema import accounts, ledger
from ..statements import Statement
from .ledger import TOKEN_CLASSES

_l = ledger.c
GROUPS: dict[str, Any] = {
    "day": sa.func.to_char(sa.func.timezone("UTC", _l.time), "YYYY-MM-DD"),
    "month": sa.func.to_char(sa.func.timezone("UTC", _l.time), "YYYY-MM"),
    "account": _l.account_id,
    "model": _l.model,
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
