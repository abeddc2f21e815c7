"""The rows and the quota of artifacts, whose bytes are in S3: reserved, then ready, then swept."""

from datetime import timedelta

from ...contracts.history import Artifact
from ..database import Database
from ..pool import Reader

# An upload gives up long before this, so the sweep never takes what is being written.
RESERVATION = timedelta(hours=1)


async def reserve(database: Database, account_id: str, root_session_id: str, new: Artifact) -> bool:
    """Take quota for an upload. Returns False if the account has too little."""
    return bool(
        await database.pool.fetchval(
            """WITH account AS (
                   UPDATE accounts SET artifact_bytes = artifact_bytes + $5
                   WHERE id = $2 AND artifact_bytes + $5 <= artifact_quota_bytes RETURNING id)
               INSERT INTO artifacts (id, account_id, root_session_id, media_type, size_bytes, sha256,
                   state, sweep_time)
               SELECT $1, id, $3, $4, $5, $6, 'reserved', now() + $7 FROM account RETURNING true""",
            *(new.id, account_id, root_session_id, new.media_type, new.size_bytes, new.sha256),
            RESERVATION,
        )
    )


async def mark_ready(database: Database, artifact_id: str, retention: timedelta) -> bool:
    """If the sweep has taken the reservation meanwhile, it is sent after the late object too."""
    return bool(
        await database.pool.fetchval(
            """UPDATE artifacts
               SET state = CASE state WHEN 'reserved' THEN 'ready' ELSE state END,
                   sweep_time = CASE state WHEN 'reserved' THEN now() + $2 ELSE now() END
               WHERE id = $1 RETURNING state = 'ready'""",
            *(artifact_id, retention),
        )
    )


async def _give_up(database: Database, which: str, changes: str, *values: object) -> int:
    """End artifacts and return their quota. Their objects are deleted afterwards."""
    async with database.begin() as connection:
        rows = await connection.fetch(
            f"""UPDATE artifacts SET {changes} WHERE id = ANY(ARRAY(
                    SELECT id FROM artifacts WHERE state IN ('reserved', 'ready') AND {which}
                    LIMIT 500 FOR UPDATE SKIP LOCKED))
                RETURNING account_id, size_bytes""",
            *values,
        )
        for account_id in sorted({row[0] for row in rows}):
            await connection.execute(
                "UPDATE accounts SET artifact_bytes = artifact_bytes - $2 WHERE id = $1",
                *(account_id, sum(size for owner, size in rows if owner == account_id)),
            )
    return len(rows)


async def abandon(database: Database, artifact_id: str) -> None:
    """An upload failed. It may yet land, so its object is swept at the reservation's end."""
    await _give_up(database, "id = $1", "state = 'abandoned'", artifact_id)


async def expire(database: Database) -> int:
    changes = "state = CASE state WHEN 'ready' THEN 'expired' ELSE 'abandoned' END"
    return await _give_up(database, "sweep_time <= now()", changes)


async def delete_of_session(database: Database, root_session_id: str) -> int:
    changes = (
        "state = 'deleted', sweep_time = CASE state WHEN 'ready' THEN now() ELSE sweep_time END"
    )
    return await _give_up(database, "root_session_id = $1", changes, root_session_id)


async def objects_to_delete(reader: Reader) -> list[tuple[str, str]]:
    """Account and artifact ids."""
    rows = await reader.fetch(
        """SELECT account_id, id FROM artifacts
           WHERE sweep_time <= now() AND state NOT IN ('reserved', 'ready') LIMIT 500"""
    )
    return [(row[0], row[1]) for row in rows]


async def mark_swept(reader: Reader, artifact_ids: list[str]) -> None:
    await reader.execute("UPDATE artifacts SET sweep_time = NULL WHERE id = ANY($1)", artifact_ids)


async def find_artifact(
    reader: Reader, account_id: str, artifact_id: str, root_session_id: str | None = None
) -> Artifact | None:
    row = await reader.fetchrow(
        """SELECT id, media_type, size_bytes, sha256,
               CASE WHEN state <> 'ready' THEN state WHEN sweep_time <= now() THEN 'expired' ELSE '' END
               AS unavailable_reason
           FROM artifacts WHERE id = $1 AND account_id = $2 AND state NOT IN ('reserved', 'abandoned')
           AND root_session_id = coalesce($3, root_session_id)""",
        *(artifact_id, account_id, root_session_id),
    )
    return Artifact(**row) if row else None


async def ready_objects(reader: Reader, after: str) -> list[tuple[str, str]]:
    """A page of the account and artifact ids that should have an object."""
    rows = await reader.fetch(
        "SELECT account_id, id FROM artifacts WHERE state = 'ready' AND id > $1 ORDER BY id LIMIT 500",
        after,
    )
    return [(row[0], row[1]) for row in rows]
