"""Workers' locks and leases, and who is suspected when one is lost."""

import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta

from ...contracts.progress import Progress
from .. import statements
from ..direct import DirectConnection
from ..formats import PROGRESS
from ..pool import Connection, Reader
from ..schema import workers
from ..statements import Write

IS_GONE = "coalesce(workers.gone_time >= workers.seen_time, false)"
# A restart of Postgres frees every lock and keeps every worker from being seen, so neither counts.
# $1 is the lease of a worker that has not stated its own.
_IS_SILENT = "greatest(seen_time, pg_postmaster_start_time()) + coalesce(lease, $1) < now()"
_IS_UNLOCKED = """CASE WHEN lock_time > pg_postmaster_start_time()
    THEN coalesce(pg_try_advisory_xact_lock_shared(lock_key), false) ELSE false END"""


async def take_lock(connection: DirectConnection) -> int | None:
    """The key of a lock that lasts as long as the connection, or None if a pooler is in between.

    A pooler makes up the process id that it gives its client. The key is always a new one, since
    Postgres may not yet know that the worker's last connection is dead.
    """
    if await connection.fetchval("SELECT pg_backend_pid()") != connection.get_server_pid():
        return None
    await connection.execute("SELECT pg_advisory_lock($1)", key := secrets.randbits(63))
    return key


@dataclass(frozen=True, slots=True)
class Lease:
    worker_id: str
    length: timedelta
    lock_key: int | None
    version: str
    max_attempts: int
    is_draining: bool


async def renew(reader: Reader, lease: Lease) -> None:
    await reader.execute(
        """INSERT INTO workers (id, seen_time, lease, lock_key, lock_time, version, max_attempts,
               is_draining)
           VALUES ($1, now(), $2, $3, now(), $4, $5, $6)
           ON CONFLICT (id) DO UPDATE SET seen_time = now(), lease = $2, lock_key = $3,
               lock_time = CASE WHEN workers.lock_key = $3 THEN workers.lock_time ELSE now() END,
               is_draining = $6, suspects = NULL""",
        *(lease.worker_id, lease.length, lease.lock_key),
        *(lease.version, lease.max_attempts, lease.is_draining),
    )


@dataclass(frozen=True, slots=True)
class Sighting:
    id: str
    seen_time: datetime
    is_silent: bool
    is_unlocked: bool

    @property
    def is_missing(self) -> bool:
        return self.is_silent or self.is_unlocked


async def look(reader: Reader, usual_lease: timedelta) -> list[Sighting]:
    """At every worker that is not known to be gone."""
    rows = await reader.fetch(
        f"""SELECT id, seen_time, {_IS_SILENT} AS is_silent, {_IS_UNLOCKED} AS is_unlocked
            FROM workers WHERE NOT {IS_GONE}""",
        usual_lease,
    )
    return [Sighting(**row) for row in rows]


async def declare_gone(reader: Reader, worker_id: str, last_seen: datetime | None = None) -> bool:
    """Returns False if it has been seen since `last_seen`, or someone else was first.

    Every turn that may depend on it becomes due for the reconciler. Those are its own, those whose
    next attempt it may have taken without claiming them, and those that it may not have reported.
    """
    query = f"""
        WITH gone AS (
            UPDATE workers SET gone_time = greatest(now(), seen_time)
            WHERE id = $1 AND seen_time = coalesce($2, seen_time) AND NOT {IS_GONE}
            RETURNING seen_time - interval '10 seconds' AS lately
        ), unfinished AS (
            SELECT t.id FROM turns t, gone WHERE check_time IS NOT NULL AND CASE
                WHEN attempt_open THEN worker_id = $1
                WHEN state <> 'waiting' OR wake > wake_seen OR wait_until <= now() THEN true
                ELSE worker_id = $1 AND progress_time > lately END
            FOR NO KEY UPDATE OF t SKIP LOCKED
        ), just_ended AS (
            SELECT t.id FROM turns t, gone WHERE $2 IS NOT NULL AND worker_id = $1
            AND end_time > lately AND NOT deltas_pruned AND check_time IS NULL
            FOR NO KEY UPDATE OF t SKIP LOCKED
        ), due AS (
            UPDATE turns SET check_time = now() + CASE WHEN attempt_open THEN interval '0'
                WHEN check_time IS NOT NULL THEN interval '1 second' ELSE interval '10 seconds' END
            WHERE id = ANY(ARRAY(SELECT id FROM unfinished UNION ALL SELECT id FROM just_ended))
        ) SELECT EXISTS (SELECT FROM gone)"""
    return bool(await reader.fetchval(query, worker_id, last_seen))


async def make_turns_due(reader: Reader, worker_id: str) -> None:
    """Those on which the worker, if it is still gone, has open attempts."""
    await reader.execute(
        f"""UPDATE turns SET check_time = now() WHERE id = ANY(ARRAY(
                SELECT id FROM turns WHERE check_time > now() + interval '3 seconds'
                AND attempt_open AND worker_id = $1 AND (SELECT {IS_GONE} FROM workers WHERE id = $1)
                FOR NO KEY UPDATE SKIP LOCKED))""",
        worker_id,
    )


async def is_gone(reader: Reader, worker_id: str) -> bool:
    return bool(await reader.fetchval(f"SELECT {IS_GONE} FROM workers WHERE id = $1", worker_id))


async def all_gone(reader: Reader) -> set[str]:
    return {row["id"] for row in await reader.fetch(f"SELECT id FROM workers WHERE {IS_GONE}")}


@dataclass(frozen=True, slots=True)
class LiveWorker:
    id: str
    seen_time: datetime
    attempts: int
    # A worker of the first release does not say these.
    max_attempts: int | None
    version: str | None
    is_draining: bool | None


_IS_LIVE = f"NOT ({IS_GONE} OR {_IS_SILENT} OR {_IS_UNLOCKED})"


async def is_any_live(reader: Reader, usual_lease: timedelta) -> bool:
    query = f"SELECT true FROM workers WHERE {_IS_LIVE} LIMIT 1"
    return bool(await reader.fetchval(query, usual_lease))


async def list_live(reader: Reader, usual_lease: timedelta) -> list[LiveWorker]:
    rows = await reader.fetch(
        f"""SELECT id, seen_time, coalesce(attempts, 0) AS attempts, max_attempts, version, is_draining
            FROM workers LEFT JOIN (
                SELECT worker_id AS id, count(*) AS attempts FROM turns
                WHERE attempt_open AND check_time IS NOT NULL GROUP BY worker_id) AS load USING (id)
            WHERE {_IS_LIVE} ORDER BY id""",
        usual_lease,
    )
    return [LiveWorker(**row) for row in rows]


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
