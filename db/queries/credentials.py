"""Credentials, which are encrypted before they get here."""

import json
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from asyncpg import Record

from ..database import Database
from ..locks import lock_name
from ..pool import Reader
from .workers import IS_GONE

Kind = Literal["secret", "oauth", "provider_key"]


class Slot(NamedTuple):
    """Whose credential it is, and for what. The account's own has no user."""

    account_id: str
    user: str
    name: str

    @property
    def label(self) -> str:
        return json.dumps(self)


class CredentialRow(NamedTuple):
    slot: Slot
    id: str
    version: int
    kind: Kind
    sealed: bytes
    create_time: datetime
    expire_time: datetime | None
    is_revoked: bool
    is_due: bool
    has_expired: bool


_COLUMNS = """account_id, user_name, name, id, version, kind, sealed, create_time, expire_time,
    is_revoked, coalesce(refresh_time <= now(), false), coalesce(expire_time <= now(), false)"""
_SLOT = "(account_id, user_name, name) = ($1, $2, $3)"
_AS_IT_WAS_READ = f"{_SLOT} AND (id, version) = ($4, $5)"
# Of an account's row `a`.
OWN_PROVIDERS = """ARRAY(SELECT name FROM credentials
    WHERE account_id = k.account_id AND user_name = '' AND kind = 'provider_key')"""


def _load(row: Record) -> CredentialRow:
    account_id, user, name, *rest = row
    return CredentialRow(Slot(account_id, user, name), *rest)


def _key(row: CredentialRow) -> tuple[object, ...]:
    return (*row.slot, row.id, row.version)


async def find(reader: Reader, slot: Slot) -> CredentialRow | None:
    row = await reader.fetchrow(f"SELECT {_COLUMNS} FROM credentials WHERE {_SLOT}", *slot)
    return _load(row) if row else None


async def lock(reader: Reader, slot: Slot) -> CredentialRow | None:
    """None can be put there until the transaction ends. The slot may be empty, so no row is locked."""
    await lock_name(reader, slot.label)
    return await find(reader, slot)


async def put(
    database: Database,
    slot: Slot,
    credential_id: str,
    request_id: str,
    kind: Kind,
    sealed: bytes,
    expire_time: datetime | None,
    refresh_time: datetime | None,
) -> CredentialRow:
    async with database.begin() as connection:
        earlier = await lock(connection, slot)
        row = await connection.fetchrow(
            f"""INSERT INTO credentials (account_id, user_name, name, id, request_id, kind, sealed,
                    expire_time, refresh_time, version, is_revoked, create_time, wake_before)
                VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, 0, false, now(), clock_timestamp())
                ON CONFLICT (account_id, user_name, name) DO UPDATE
                SET id = $4, request_id = $5, kind = $6, sealed = $7, expire_time = $8,
                    refresh_time = $9, version = 0, is_revoked = false, create_time = now(),
                    wake_before = clock_timestamp(), refresher_id = NULL, refresher_until = NULL
                WHERE $5 = '' OR credentials.request_id <> $5
                RETURNING {_COLUMNS}""",
            *(*slot, credential_id, request_id, kind, sealed, expire_time, refresh_time),
        )
    stored = _load(row) if row else earlier
    assert stored
    return stored


async def delete(reader: Reader, slot: Slot) -> bool:
    return bool(
        await reader.fetchval(f"DELETE FROM credentials WHERE {_SLOT} RETURNING true", *slot)
    )


async def of_user(reader: Reader, after: Slot, count: int) -> list[CredentialRow]:
    rows = await reader.fetch(
        f"""SELECT {_COLUMNS} FROM credentials WHERE (account_id, user_name) = ($1, $2) AND name > $3
            ORDER BY name LIMIT $4""",
        *(*after, count),
    )
    return [_load(row) for row in rows]


async def of_all(reader: Reader, after: Slot, count: int) -> list[CredentialRow]:
    rows = await reader.fetch(
        f"""SELECT {_COLUMNS} FROM credentials WHERE (account_id, user_name, name) > ($1, $2, $3)
            ORDER BY account_id, user_name, name LIMIT $4""",
        *(*after, count),
    )
    return [_load(row) for row in rows]


async def count_by_prefix(reader: Reader, size: int) -> dict[bytes, int]:
    query = "SELECT substr(sealed, 1, $1), count(*) FROM credentials GROUP BY 1"
    return {row[0]: row[1] for row in await reader.fetch(query, size)}


async def reseal(reader: Reader, row: CredentialRow, sealed: bytes) -> bool:
    """Unless it has changed since it was read."""
    query = f"UPDATE credentials SET sealed = $5 WHERE {_SLOT} AND sealed = $4 RETURNING true"
    return bool(await reader.fetchval(query, *row.slot, row.sealed, sealed))


async def take_refresh(
    reader: Reader, row: CredentialRow, worker_id: str, lease: timedelta
) -> bool:
    """The sole right to use this version's refresh token. Its holder may ask again."""
    query = f"""UPDATE credentials SET refresher_id = $6, refresher_until = now() + $7
        WHERE {_AS_IT_WAS_READ} AND NOT is_revoked
        AND (coalesce(refresher_id, $6) = $6 OR refresher_until < now()
            OR EXISTS (SELECT FROM workers WHERE workers.id = refresher_id AND {IS_GONE}))
        RETURNING true"""
    return bool(await reader.fetchval(query, *_key(row), worker_id, lease))


async def give_up_refresh(reader: Reader, row: CredentialRow, worker_id: str) -> None:
    query = (
        f"UPDATE credentials SET refresher_id = NULL WHERE {_AS_IT_WAS_READ} AND refresher_id = $6"
    )
    await reader.execute(query, *_key(row), worker_id)


async def revoke(reader: Reader, row: CredentialRow) -> None:
    query = f"UPDATE credentials SET is_revoked = true, refresher_id = NULL WHERE {_AS_IT_WAS_READ}"
    await reader.execute(query, *_key(row))


async def store_refreshed(
    reader: Reader,
    row: CredentialRow,
    sealed: bytes,
    expires_in: timedelta | None,
    due_in: timedelta | None,
) -> None:
    """Even if another worker has since been refused the old token: this is the only copy of the new."""
    await reader.execute(
        f"""UPDATE credentials SET version = version + 1, sealed = $6, expire_time = now() + $7,
                refresh_time = now() + $8, refresher_id = NULL, is_revoked = false,
                wake_before = CASE WHEN is_revoked THEN now() + interval '2 seconds' ELSE wake_before END
            WHERE {_AS_IT_WAS_READ}""",
        *(*_key(row), sealed, expires_in, due_in),
    )


async def to_announce(reader: Reader, slot: Slot | None = None) -> list[tuple[Slot, datetime]]:
    """Without a slot, any that whoever put them has had a moment to deal with."""
    which = _SLOT if slot else "wake_before < now() - interval '1 second'"
    rows = await reader.fetch(
        f"""SELECT account_id, user_name, name, wake_before FROM credentials
            WHERE wake_before IS NOT NULL AND {which} LIMIT 100""",
        *(slot or ()),
    )
    return [(Slot(*row[:3]), row[3]) for row in rows]


async def mark_announced(reader: Reader, slot: Slot, wake_before: datetime) -> None:
    query = f"UPDATE credentials SET wake_before = NULL WHERE {_SLOT} AND wake_before = $4"
    await reader.execute(query, *slot, wake_before)
