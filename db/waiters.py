"""Waking turns that admission has refused, after the commit that made room.

Money that is added wakes all of an account's waiters. A hold or slot that comes back wakes only
the next in line, and each of those passes the turn on, so that a crowd is not woken for one place.
"""

from ..rules.admission import Claimant
from .database import Connection, Database, Reader
from .rows import WAKE_COLUMNS, Wake

# The lines: for more budget, and for the account's own calls to end. Each provider has one too.
BUDGET = "budget"
HOLDS = "holds"


def provider_line(provider: str) -> str:
    return f"provider {provider}"


async def _wake(reader: Reader, lines: list[str], account_id: str, count: int | None) -> list[Wake]:
    # A locked turn is being changed by someone who will wake it, or its timer will.
    rows = await reader.fetch(
        f"""UPDATE turns t SET wake = wake + 1, check_time = now() + interval '3 seconds'
            WHERE id = ANY(ARRAY(
                SELECT id FROM turns WHERE wait_line = ANY($1) AND account_id = $2
                AND state = 'waiting' AND wake = wake_seen
                ORDER BY progress_time LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED))
            RETURNING {WAKE_COLUMNS}""",
        *(lines, account_id, count),
    )
    return [Wake(*row) for row in rows]


def wake_account(database: Database, account_id: str) -> None:
    async def wake() -> None:
        database.deliver_wakes(await _wake(database.pool, [BUDGET, HOLDS], account_id, None))

    database.background.spawn("wake waiters", wake())


def wake_next_for_holds(database: Database, account_id: str) -> None:
    async def wake() -> None:
        database.deliver_wakes(await _wake(database.pool, [HOLDS], account_id, 2))

    database.background.spawn("wake waiters", wake())


def wake_next_for_provider(database: Database, provider: str) -> None:
    async def wake() -> None:
        async with database.begin() as connection:
            waiting, _ = await lock_provider(connection, provider, None)
            line = [provider_line(provider)]
            wakes = await _wake(connection, line, min(waiting).account_id, 1) if waiting else []
        database.deliver_wakes(wakes)

    database.background.spawn("wake waiters", wake())


async def lock_provider(
    connection: Connection, provider: str, asking_account: str | None
) -> tuple[list[Claimant], int]:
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
    claimants = [Claimant(calls.get(row[0], 0), row[1], row[0]) for row in wanting]
    return claimants, sum(calls.values())
