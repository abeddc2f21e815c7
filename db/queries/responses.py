"""Responses: where in its turn each begins, and what its request asked for."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from .. import statements
from ..pool import Reader
from ..schema import responses, sessions
from ..statements import Statement, Write

# The longest that an SDK waits between its tries.
RETRY_WINDOW = timedelta(seconds=60)


class ResponseRow(NamedTuple):
    """Each field is the column of its name."""

    id: str
    account_id: str
    session_id: str
    turn_id: str
    after_sequence: int
    after_position: int
    usage_before: bytes
    create_time: datetime
    in_conversation: bool
    wants_json: bool
    model: str
    follows_tools: bool
    settings: str
    request_digest: bytes
    input_digest: bytes | None
    check_time: datetime | None

    @property
    def is_stored(self) -> bool:
        return self.check_time is None


_r = responses.c
_VISIBLE = (
    sa.select(*_r[ResponseRow._fields])
    .join(sessions)
    .where(_r.account_id == sa.bindparam("account_id"), sessions.c.delete_time.is_(None))
    .limit(1)
)
_WANTED: sa.BindParameter[object] = sa.bindparam("wanted")
_BY_ID = Statement(_VISIBLE.where(_r.id == _WANTED))
_LAST_OF_SESSION = Statement(
    _VISIBLE.where(_r.session_id == _WANTED).order_by(_r.after_sequence.desc())
)
_LAST_LIKE = Statement(_VISIBLE.where(_r.request_digest == _WANTED).order_by(_r.id.desc()))


async def _one(
    reader: Reader, query: Statement, account_id: str, wanted: object
) -> ResponseRow | None:
    row = await reader.fetchrow(*query(account_id=account_id, wanted=wanted))
    return ResponseRow(*row) if row else None


async def find(reader: Reader, account_id: str, response_id: str) -> ResponseRow | None:
    return await _one(reader, _BY_ID, account_id, response_id)


async def last_of_session(reader: Reader, account_id: str, session_id: str) -> ResponseRow | None:
    return await _one(reader, _LAST_OF_SESSION, account_id, session_id)


async def last_like(reader: Reader, account_id: str, request_digest: bytes) -> ResponseRow | None:
    return await _one(reader, _LAST_LIKE, account_id, request_digest)


async def read_input(reader: Reader, response_id: str) -> str:
    return await reader.fetchval("SELECT input FROM responses WHERE id = $1", response_id) or "[]"


async def has_others(reader: Reader, session_id: str, response_id: str) -> bool:
    query = "SELECT EXISTS (SELECT FROM responses WHERE session_id = $1 AND id <> $2)"
    return bool(await reader.fetchval(query, session_id, response_id))


async def take_due_unstored(reader: Reader, again_in: timedelta) -> set[str]:
    """Sessions of responses that are not to be stored. Any that stay come up again."""
    rows = await reader.fetch(
        """UPDATE responses SET check_time = now() + $1 WHERE id = ANY(ARRAY(
               SELECT id FROM responses WHERE check_time <= now()
               ORDER BY check_time LIMIT 50 FOR UPDATE SKIP LOCKED))
           RETURNING session_id""",
        again_in,
    )
    return {row[0] for row in rows}


async def add_refused(reader: Reader, counts: Mapping[bytes, int]) -> None:
    await reader.execute(
        """INSERT INTO refused_tries (digest, count, expire_time)
           SELECT digest, count, now() + $3 FROM unnest($1::bytea[], $2::bigint[]) AS new (digest, count)
           ORDER BY digest
           ON CONFLICT (digest) DO UPDATE SET expire_time = excluded.expire_time,
               count = excluded.count + refused_tries.count * (refused_tries.expire_time > now())::int""",
        *(list(counts), list(counts.values()), RETRY_WINDOW),
    )


async def take_refused(reader: Reader, digest: bytes) -> bool:
    query = """UPDATE refused_tries SET count = count - 1
               WHERE digest = $1 AND count > 0 AND expire_time > now() RETURNING true"""
    return bool(await reader.fetchval(query, digest))


def insert(row: ResponseRow, input_json: str) -> Write:
    return statements.insert(responses, **row._asdict(), input=input_json)


def delete(response_id: str) -> Write:
    return statements.delete(responses, id=response_id)
