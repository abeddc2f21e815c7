"""The rows and the quota of artifacts, whose bytes are in S3: reserved, then ready, then swept."""

from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from ...contracts.history import Artifact
from ..database import Database
from ..pool import Connection, Reader
from ..schema import artifact_shares, artifacts
from ..statements import Write

# An upload gives up long before this, so the sweep never takes what is being written.
RESERVATION = timedelta(hours=1)
_BATCH = 500
_ABOUT = ("media_type", "size_bytes", "sha256", "name", "pages", "text_id", "text_bytes", "problem")


async def reserve(database: Database, account_id: str, root_session_id: str, new: Artifact) -> bool:
    """Take quota for an upload. Returns False if the account has too little."""
    return bool(
        await database.pool.fetchval(
            f"""WITH account AS (
                   UPDATE accounts SET artifact_bytes = artifact_bytes + $6
                   WHERE id = $2 AND artifact_bytes + $6 <= artifact_quota_bytes RETURNING id)
               INSERT INTO artifacts (id, account_id, root_session_id, state, sweep_time, {", ".join(_ABOUT)})
               SELECT $1, id, $3, 'reserved', now() + $4, $5, $6, $7, $8, $9, $10, $11, $12
               FROM account RETURNING true""",
            *(new.id, account_id, root_session_id, RESERVATION),
            *(getattr(new, name) for name in _ABOUT),
        )
    )


async def grow(database: Database, upload: Artifact, more_bytes: int) -> bool:
    """Take quota for one more part of an upload, and renew its reservation."""
    return bool(
        await database.pool.fetchval(
            """WITH reserved AS (
                   SELECT account_id FROM artifacts WHERE id = $1 AND state = 'reserved' FOR NO KEY UPDATE
               ), account AS (
                   UPDATE accounts SET artifact_bytes = artifact_bytes + $2 FROM reserved
                   WHERE id = account_id AND artifact_bytes + $2 <= artifact_quota_bytes RETURNING true)
               UPDATE artifacts SET size_bytes = size_bytes + $2, sha256 = $3, is_in_parts = true,
                   sweep_time = now() + $4
               WHERE id = $1 AND EXISTS (SELECT FROM account) RETURNING true""",
            *(upload.id, more_bytes, upload.sha256, RESERVATION),
        )
    )


async def keep(reader: Reader, artifact_ids: Collection[str], retention: timedelta) -> set[str]:
    """Start their retention again, unless it has only just begun. Returns those that have not expired."""
    rows = await reader.fetch(
        """WITH renewed AS (UPDATE artifacts SET sweep_time = now() + $2 WHERE id = ANY(ARRAY(
               SELECT id FROM artifacts WHERE id = ANY($1) AND state = 'ready'
               AND sweep_time BETWEEN now() AND now() + $2::interval * 0.99 FOR NO KEY UPDATE SKIP LOCKED)))
           SELECT id FROM artifacts WHERE id = ANY($1) AND state = 'ready' AND sweep_time > now()""",
        *(list(artifact_ids), retention),
    )
    return {row[0] for row in rows}


async def sizes(reader: Reader, artifact_ids: Collection[str]) -> dict[str, int]:
    query = "SELECT id, size_bytes FROM artifacts WHERE id = ANY($1)"
    return {row[0]: row[1] for row in await reader.fetch(query, list(artifact_ids))}


async def find_copy(reader: Reader, root_session_id: str, sha256: str, name: str) -> str | None:
    """The id of a file of the session's with this content and name, which will not expire at once."""
    artifact_id: str | None = await reader.fetchval(
        """SELECT id FROM artifacts WHERE (root_session_id, sha256, name) = ($1, $2, $3)
           AND state = 'ready' AND sweep_time > now() + interval '10 minutes' LIMIT 1""",
        *(root_session_id, sha256, name),
    )
    return artifact_id


async def mark_ready(database: Database, artifact_id: str, retention: timedelta) -> bool:
    """If the sweep has taken the reservation meanwhile, it is sent after the late object too.

    So it is if the session has been deleted, which may have been before the reservation was made.
    """
    return bool(
        await database.pool.fetchval(
            """UPDATE artifacts a SET (state, sweep_time) = (
                   SELECT CASE WHEN is_wanted THEN 'ready' ELSE a.state END,
                       CASE WHEN is_wanted THEN now() + $2 ELSE now() END
                   FROM (SELECT a.state = 'reserved' AND EXISTS (SELECT FROM sessions
                       WHERE id = a.root_session_id AND delete_time IS NULL) AS is_wanted) AS verdict)
               WHERE id = $1 RETURNING state = 'ready'""",
            *(artifact_id, retention),
        )
    )


_a, _ROOT = artifacts.c, sa.bindparam("root", type_=sa.Text)
_ADOPT = (
    sa.update(artifacts)
    .where(_a.id == sa.any_(sa.bindparam("ids", type_=sa.ARRAY(sa.Text))), _a.state == "reserved")
    .values(state="ready", sweep_time=sa.func.now() + sa.bindparam("retention", type_=sa.Interval))
)
_SHARE = (
    postgresql.insert(artifact_shares)
    .from_select(
        ["root_session_id", "artifact_id"],
        sa.select(_ROOT.label("root_session_id"), _a.id.label("artifact_id"))
        .where(_a.id == sa.any_(sa.bindparam("ids", type_=sa.ARRAY(sa.Text))))
        .where(_a.account_id == sa.bindparam("account_id"), _a.root_session_id != _ROOT)
        .where(_a.state == "ready")
        .order_by(_a.id)
        .with_for_update(read=True, key_share=True, of=artifacts),
    )
    .on_conflict_do_nothing()
)


def adopt(artifact_ids: Collection[str], retention: timedelta) -> Write:
    """Mark ready what was uploaded for the request that this commit accepts."""
    return Write(_ADOPT, ids=sorted(artifact_ids), retention=retention)


def share(account_id: str, root_session_id: str, artifact_ids: Collection[str]) -> Write:
    """Those that are another session's will last as long as this one does."""
    return Write(_SHARE, account_id=account_id, root=root_session_id, ids=sorted(artifact_ids))


async def _give_up(connection: Connection, which: str, changes: str, *values: object) -> int:
    """End artifacts and return their quota. Their objects are deleted afterwards."""
    rows = await connection.fetch(
        f"""UPDATE artifacts SET {changes}, name = '' WHERE id = ANY(ARRAY(
                SELECT id FROM artifacts WHERE state IN ('reserved', 'ready') AND {which}
                LIMIT {_BATCH} FOR UPDATE SKIP LOCKED))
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
    async with database.begin() as connection:
        await _give_up(connection, "id = $1", "state = 'abandoned'", artifact_id)


async def discard(database: Database, artifact_ids: list[str]) -> None:
    """Those of these finished uploads that no commit has adopted. Their objects can go at once."""
    query = """UPDATE artifacts SET sweep_time = now() WHERE id = ANY($1) AND state <> 'ready'
        AND sweep_time IS NOT NULL RETURNING true"""
    if artifact_ids and await database.pool.fetchval(query, artifact_ids):
        async with database.begin() as connection:
            which = "id = ANY($1) AND state = 'reserved'"
            while await _give_up(connection, which, "state = 'abandoned'", artifact_ids):
                pass


async def expire(database: Database) -> int:
    changes = "state = CASE state WHEN 'ready' THEN 'expired' ELSE 'abandoned' END"
    async with database.begin() as connection:
        return await _give_up(connection, "sweep_time <= now()", changes)


async def release_session(database: Database, root_session_id: str) -> int:
    """Let go of a batch of what a session owns or shares, and delete what no other session shares.

    An artifact's row is the lock on its shares.
    """
    async with database.begin() as connection:
        rows = await connection.fetch(
            f"""SELECT id FROM artifacts WHERE id = ANY(ARRAY(
                    SELECT id FROM artifacts WHERE root_session_id = $1 AND state IN ('reserved', 'ready')
                    UNION ALL SELECT artifact_id FROM artifact_shares WHERE root_session_id = $1
                    LIMIT {_BATCH}))
                ORDER BY id FOR UPDATE""",
            root_session_id,
        )
        if not (ids := [row["id"] for row in rows]):
            return 0
        await connection.execute(
            "DELETE FROM artifact_shares WHERE root_session_id = $1 AND artifact_id = ANY($2)",
            *(root_session_id, ids),
        )
        await connection.execute(
            """UPDATE artifacts SET root_session_id = coalesce(
                   (SELECT root_session_id FROM artifact_shares WHERE artifact_id = id LIMIT 1), $1)
               WHERE root_session_id = $1 AND id = ANY($2)""",
            *(root_session_id, ids),
        )
        changes = (
            "state = 'deleted', sweep_time = CASE state WHEN 'ready' THEN now() ELSE sweep_time END"
        )
        await _give_up(
            connection, "root_session_id = $1 AND id = ANY($2)", changes, root_session_id, ids
        )
    return len(ids)


async def objects_to_delete(reader: Reader) -> list[tuple[str, str, bool]]:
    """Account and artifact ids, and whether an upload in parts may have been left unfinished."""
    rows = await reader.fetch(
        """SELECT account_id, id, is_in_parts FROM artifacts
           WHERE sweep_time <= now() AND state NOT IN ('reserved', 'ready') LIMIT 500"""
    )
    return [(row[0], row[1], row[2]) for row in rows]


async def mark_swept(reader: Reader, artifact_ids: list[str]) -> None:
    await reader.execute("UPDATE artifacts SET sweep_time = NULL WHERE id = ANY($1)", artifact_ids)


async def find_artifact(
    reader: Reader, account_id: str, artifact_id: str, root_session_id: str | None = None
) -> Artifact | None:
    """With a session, only one that it owns or shares."""
    row = await reader.fetchrow(
        f"""SELECT id, {", ".join(_ABOUT)},
               CASE WHEN state <> 'ready' THEN state WHEN sweep_time <= now() THEN 'expired' ELSE '' END
               AS unavailable_reason
           FROM artifacts WHERE id = $1 AND account_id = $2 AND state NOT IN ('reserved', 'abandoned')
           AND (root_session_id = coalesce($3, root_session_id)
               OR EXISTS (SELECT FROM artifact_shares WHERE (root_session_id, artifact_id) = ($3, $1)))""",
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
