"""Totals of usage records."""

from collections.abc import Sequence
from datetime import datetime

from ..contracts import pb
from .database import Reader

GROUPS = {
    "day": "to_char(time AT TIME ZONE 'UTC', 'YYYY-MM-DD')",
    "month": "to_char(time AT TIME ZONE 'UTC', 'YYYY-MM')",
    "account": "account_id",
    "model": "model",
    "workspace": "workspace",
    "user": "user_name",
    "session": "session_id",
}


async def usage_totals(
    reader: Reader,
    account_id: str | None,
    span: tuple[datetime, datetime],
    group_by: Sequence[str],
    after: list[str] | None,
    count: int,
) -> list[tuple[list[str], pb.UsageTotal]]:
    """Each total with its key, in the order of the keys."""
    key = f"ARRAY[{', '.join(GROUPS[name] for name in group_by)}]::text[]"
    tokens = ", ".join(f"sum(tokens[{n}])" for n in range(1, 6))
    rows = await reader.fetch(
        f"""SELECT {key}, count(*), -sum(amount_micros), sum(cost_micros), {tokens} FROM ledger
            WHERE account_id = ANY(
                CASE WHEN $1::text IS NULL THEN ARRAY(SELECT id FROM accounts) ELSE ARRAY[$1] END)
            AND time >= $2 AND time < $3 AND kind = 'usage_recorded'
            AND ($4::text[] IS NULL OR {key} > $4) GROUP BY 1 ORDER BY 1 LIMIT $5""",
        *(account_id, *span, after, count),
        timeout=300,
    )
    classes = [field.name for field in pb.Usage.DESCRIPTOR.fields]
    return [
        (
            values,
            pb.UsageTotal(
                group=dict(zip(group_by, values, strict=True)),
                calls=calls,
                charged_micros=int(charged),
                cost_micros=int(cost),
                usage=pb.Usage(**dict(zip(classes, map(int, used), strict=True))),
            ),
        )
        for values, calls, charged, cost, *used in rows
    ]
