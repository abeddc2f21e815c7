"""Schedules. A row's lock comes after its session's."""

from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from ...contracts.errors import NotFound
from ...rules.cron import Cron
from .. import statements
from ..formats import Json
from ..locks import lock_name
from ..pool import Reader
from ..rows import RowFormat
from ..schema import schedules
from ..statements import Statement, Write


class Schedule(NamedTuple):
    id: str
    account_id: str
    cron: str
    time_zone: str
    session_id: str
    agent_name: str
    user_name: str
    input: tuple[str, ...]
    create_time: datetime
    handled_time: datetime
    next_time: datetime
    send_time: datetime | None
    version: int = 1
    is_paused: bool = False
    turn_id: str = ""
    last_firing: bytes = b""

    @property
    def times(self) -> Cron:
        return Cron(self.cron, self.time_zone)


_ROW = RowFormat[Schedule](Schedule, schedules, {"input": Json(tuple[str, ...])})
_s = schedules.c
_ONE = sa.select(*_ROW.columns).where(_s.id == sa.bindparam("id"))
_FIND, _LOCK = Statement(_ONE), Statement(_ONE.with_for_update(key_share=True))
_LIST = Statement(
    sa.select(*_ROW.columns)
    .where(_s.account_id == sa.bindparam("account_id"), _s.id > sa.bindparam("after"))
    .order_by(_s.id)
    .limit(sa.bindparam("count"))
)
_DUE = sa.select(_s.id).where(_s.send_time <= sa.func.now()).limit(20)
_TAKE_UNSENT = Statement(
    sa.update(schedules)
    .where(
        _s.id == sa.any_(sa.func.array(_DUE.with_for_update(skip_locked=True).scalar_subquery()))
    )
    .values(send_time=sa.func.now() + sa.bindparam("lease", type_=sa.Interval))
    .returning(*_ROW.columns)
)


async def _one(
    reader: Reader, query: Statement, schedule_id: str, account_id: str | None
) -> Schedule:
    row = await reader.fetchrow(*query(id=schedule_id))
    if row is None or account_id not in (None, (found := _ROW.load(row)).account_id):
        raise NotFound("schedule", schedule_id)
    return found


async def find(reader: Reader, schedule_id: str, account_id: str | None) -> Schedule:
    return await _one(reader, _FIND, schedule_id, account_id)


async def lock(reader: Reader, schedule_id: str, account_id: str) -> Schedule:
    return await _one(reader, _LOCK, schedule_id, account_id)


async def lock_count(reader: Reader, account_id: str) -> int:
    await lock_name(reader, f"schedules {account_id}")
    query = "SELECT count(*) FROM schedules WHERE account_id = $1"
    return int(await reader.fetchval(query, account_id))


async def list_schedules(reader: Reader, account_id: str, after: str, count: int) -> list[Schedule]:
    rows = await reader.fetch(*_LIST(account_id=account_id, after=after, count=count))
    return [_ROW.load(row) for row in rows]


async def is_unfinished(reader: Reader, turn_id: str) -> bool:
    query = "SELECT end_time IS NULL FROM turns WHERE id = $1"
    return bool(await reader.fetchval(query, turn_id))


def insert(schedule: Schedule) -> Write:
    return statements.insert(schedules, **_ROW.dump(schedule))


def update(schedule: Schedule, before: Schedule) -> Write:
    return statements.update(schedules, schedule.id, **_ROW.dump(schedule, before))


def delete(schedule_id: str) -> Write:
    return statements.delete(schedules, id=schedule_id)


def delete_of_session(session_id: str) -> Write:
    return statements.delete(schedules, session_id=session_id)


async def take_unsent(reader: Reader, lease: timedelta) -> list[Schedule]:
    """Only one process at a time tells Temporal of a schedule, so an old version cannot arrive last."""
    return [_ROW.load(row) for row in await reader.fetch(*_TAKE_UNSENT(lease=lease))]


async def mark_sent(reader: Reader, sent: Schedule) -> None:
    query = "UPDATE schedules SET send_time = CASE WHEN version <> $2 THEN now() END WHERE id = $1"
    await reader.execute(query, sent.id, sent.version)


async def mark_unsent(reader: Reader, schedule_ids: list[str]) -> None:
    query = "UPDATE schedules SET send_time = now() WHERE id = ANY($1) AND send_time IS NULL"
    await reader.execute(query, schedule_ids)


async def lateness(reader: Reader, grace: timedelta) -> dict[str, bool]:
    """For every schedule, whether a firing is overdue."""
    query = "SELECT id, NOT is_paused AND next_time < now() - $1::interval FROM schedules"
    return {row[0]: row[1] for row in await reader.fetch(query, grace)}
