"""Waking turns that admission has refused, after the commit that made room.

Money that is added wakes all of an account's waiters. A hold or slot that comes back wakes only
the next in line, and each of those passes the turn on, so that a crowd is not woken for one place.
"""

from ..rules.admission import Contender
from .database import Database, Reader
from .pool import Connection
from .rows import WAKE_COLUMNS, Wake

# The line for more budget. There is also one for each provider's slots, and one for the holds
# against each budget.
BUDGET = "budget"
HOLDS = "holds "
_PROVIDER = "provider "


def holds_line(scope: str = "account", subject: str = "") -> str:
    return f"{HOLDS}{scope} {subject}"


def is_for_holds(line: str | None) -> bool:
    return bool(line and line.startswith(HOLDS))


def provider_line(provider: str) -> str:
    return f"{_PROVIDER}{provider}"


def provider_of(line: str) -> str:
    """Empty for a line that is not for a provider's slots."""
    return line.removeprefix(_PROVIDER) if line.startswith(_PROVIDER) else ""


async def _wake(reader: Reader, account_id: str, lines: list[str], count: int | None) -> list[Wake]:
    # A locked turn is being changed by someone who will wake it, or its timer will.
    rows = await reader.fetch(
        f"""UPDATE turns t SET wake = wake + 1, check_time = now() + interval '3 seconds'
            WHERE id = ANY(ARRAY(SELECT id FROM unnest($2::text[]) AS line, LATERAL (
                SELECT id FROM turns WHERE wait_line = line AND account_id = $1
                AND state = 'waiting' AND wake = wake_seen
                ORDER BY wait_since NULLS FIRST LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED) AS next))
            RETURNING {WAKE_COLUMNS}""",
        *(account_id, lines, count),
    )
    return [Wake(*row) for row in rows]


def wake_account(database: Database, account_id: str) -> None:
    async def wake() -> None:
        query = (
            "SELECT DISTINCT wait_line FROM turns WHERE wait_line IS NOT NULL AND account_id = $1"
        )
        lines = [row[0] for row in await database.pool.fetch(query, account_id)]
        own = [line for line in lines if line == BUDGET or is_for_holds(line)]
        database.deliver_wakes(await _wake(database.pool, account_id, own, None))

    database.background.spawn("wake waiters", wake())


def wake_next_for_holds(database: Database, account_id: str, lines: list[str]) -> None:
    async def wake() -> None:
        database.deliver_wakes(await _wake(database.pool, account_id, lines, 2))

    database.background.spawn("wake waiters", wake())


def wake_next_for_provider(database: Database, provider: str) -> None:
    async def wake() -> None:
        async with database.begin() as connection:
            waiting, _ = await lock_provider(connection, provider, None)
            line = [provider_line(provider)]
            wakes = await _wake(connection, min(waiting).account_id, line, 1) if waiting else []
        database.deliver_wakes(wakes)

    database.background.spawn("wake waiters", wake())


async def lock_provider(
    connection: Connection, provider: str, asking_account: str | None
) -> tuple[list[Contender], int]:
    """The accounts that want the provider's slots, and how many slots are in use."""
    line = provider_line(provider)
    await connection.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", line)
    in_use = await connection.fetch(
        """SELECT account_id, count(*) FROM model_calls WHERE settle_time IS NULL AND provider = $1
           GROUP BY 1""",
        provider,
    )
    wanting = await connection.fetch(
        """SELECT id, last_admit_time FROM accounts WHERE id = ANY(
               ARRAY(SELECT DISTINCT account_id FROM turns WHERE wait_line = $1) || $2::text)""",
        *(line, asking_account),
    )
    calls = {row[0]: row[1] for row in in_use}
    contenders = [Contender(calls.get(row[0], 0), row[1], row[0]) for row in wanting]
    return contenders, sum(calls.values())
