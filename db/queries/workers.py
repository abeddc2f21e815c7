"""Workers' signs of life, and who is suspected when one is lost."""

from datetime import timedelta

from ...contracts.progress import Progress
from .. import statements
from ..formats import PROGRESS
from ..pool import Connection, Reader
from ..schema import workers
from ..statements import Write


async def show_alive(reader: Reader, worker_id: str) -> None:
    await reader.execute(
        """INSERT INTO workers (id, seen_time) VALUES ($1, now())
           ON CONFLICT (id) DO UPDATE SET seen_time = now(), suspects = NULL""",
        worker_id,
    )


async def is_alive(reader: Reader, worker_id: str, silence: timedelta) -> bool:
    """It has been seen lately, or has had no chance of that since Postgres started."""
    query = """SELECT seen_time > now() - $2::interval OR seen_time < pg_postmaster_start_time()
        FROM workers WHERE id = $1"""
    return bool(await reader.fetchval(query, worker_id, silence))


async def lock_suspects(connection: Connection, worker_id: str) -> list[str] | None:
    query = "SELECT suspects FROM workers WHERE id = $1 FOR NO KEY UPDATE"
    suspects: list[str] | None = await connection.fetchval(query, worker_id)
    return suspects


def set_suspects(worker_id: str, account_ids: list[str]) -> Write:
    return statements.update(workers, worker_id, suspects=account_ids)


async def running_on(reader: Reader, worker_id: str) -> list[tuple[str, Progress]]:
    """The account and progress of each turn that has an open attempt on the worker."""
    rows = await reader.fetch(
        """SELECT account_id, progress FROM turns
           WHERE worker_id = $1 AND attempt_open AND check_time IS NOT NULL""",
        worker_id,
    )
    return [(row["account_id"], PROGRESS.load(row["progress"])) for row in rows]


async def forget_old(reader: Reader) -> None:
    await reader.execute("DELETE FROM workers WHERE seen_time < now() - interval '1 day'")
