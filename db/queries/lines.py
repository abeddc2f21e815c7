"""The turns that stand in line for money, holds or a provider's slots."""

from collections.abc import Sequence

import sqlalchemy as sa

from ...rules import lines
from ...rules.admission import Contender
from ..effects import Wake
from ..locks import lock_name
from ..pool import Connection, Reader
from ..rows import SESSION, TURN, SessionRow, TurnRow
from ..schema import sessions, turns
from ..statements import Statement
from .reconciling import WAKE_COLUMNS

_t = turns.c
_FIRST = Statement(
    sa.select(*TURN.columns, *SESSION.columns)
    .join_from(turns, sessions)
    .where(_t.account_id == sa.bindparam("account_id"), _t.wait_since.is_not(None))
    .where(_t.wait_line.like(sa.literal_column(f"'{lines.HOLDS}%'")))
    .order_by(_t.wait_since)
    .limit(1)
)


async def first_for_holds(reader: Reader, account_id: str) -> tuple[TurnRow, SessionRow] | None:
    """The account's turn that has waited longest for other calls' holds."""
    row = await reader.fetchrow(*_FIRST(account_id=account_id))
    return (TURN.load(row), SESSION.load(row)) if row else None


async def first_in(reader: Reader, account_id: str, line: str) -> str | None:
    """The id of the account's turn that has waited longest in this line."""
    turn_id: str | None = await reader.fetchval(
        """SELECT id FROM turns WHERE account_id = $1 AND wait_line = $2 AND wait_since IS NOT NULL
           ORDER BY wait_since LIMIT 1""",
        *(account_id, line),
    )
    return turn_id


async def of_account(reader: Reader, account_id: str) -> list[str]:
    query = "SELECT DISTINCT wait_line FROM turns WHERE wait_line IS NOT NULL AND account_id = $1"
    return [row["wait_line"] for row in await reader.fetch(query, account_id)]


async def wake(
    reader: Reader, account_id: str, names: Sequence[str], count: int | None
) -> list[Wake]:
    """Raise the wake counters of the first `count` turns in each line, or of all."""
    # A locked turn is being changed by someone who will wake it, or its timer will.
    rows = await reader.fetch(
        f"""UPDATE turns SET wake = wake + 1, check_time = now() + interval '3 seconds'
            WHERE id = ANY(ARRAY(SELECT id FROM unnest($2::text[]) AS line, LATERAL (
                SELECT id FROM turns WHERE wait_line = line AND account_id = $1
                AND state = 'waiting' AND wake = wake_seen
                ORDER BY wait_since NULLS FIRST LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED) AS next))
            RETURNING {WAKE_COLUMNS}""",
        *(account_id, names, count),
    )
    return [Wake(**row) for row in rows]


async def lock_provider(
    connection: Connection, provider: str, asking_account: str | None
) -> tuple[list[Contender], int]:
    """The accounts that want the provider's slots, and how many slots are in use."""
    line = lines.for_provider(provider)
    await lock_name(connection, line)
    in_use = await connection.fetch(
        """SELECT account_id, count(*) FROM model_calls WHERE settle_time IS NULL AND provider = $1
           AND terms ->> 'has_customer_key' IS DISTINCT FROM 'true' GROUP BY 1""",
        provider,
    )
    wanting = await connection.fetch(
        """SELECT id, last_admit_time FROM accounts WHERE id = ANY(
               ARRAY(SELECT DISTINCT account_id FROM turns WHERE wait_line = $1) || $2::text)""",
        *(line, asking_account),
    )
    calls = {row["account_id"]: row["count"] for row in in_use}
    contenders = [Contender(calls.get(r["id"], 0), r["last_admit_time"], r["id"]) for r in wanting]
    return contenders, sum(calls.values())
