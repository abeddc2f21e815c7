"""A session's history."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import sqlalchemy as sa
from asyncpg import Record

from ...contracts.history import Compaction, Entry
from ...contracts.progress import ContextState
from ..formats import CONTEXT, ITEM
from ..pages import PagedQuery, byte_size
from ..pool import Reader
from ..schema import history, turns
from ..statements import Write, insert_into

_h = history.c
_SELECT = "SELECT position, turn_id, item FROM history WHERE session_id = $1"
# The first release stored no time.
TIME = sa.func.coalesce(
    _h.time, sa.select(turns.c.create_time).where(turns.c.id == _h.turn_id).scalar_subquery()
).label("time")
_ITEMS = sa.select(_h.position, _h.turn_id, _h.item, TIME).where(
    _h.session_id == sa.bindparam("session_id")
)
_NEXT_POSITION = sa.func.lead(_h.position).over(order_by=_h.position, rows=(None, 0))
_LIST = PagedQuery(
    _ITEMS.add_columns(_NEXT_POSITION.label("next_position")).where(
        _h.position > sa.bindparam("after")
    ),
    order=_h.position,
    size=byte_size(_h.item),
)
_LIST_BACKWARDS = PagedQuery(
    _ITEMS.where(_h.position < sa.bindparam("before")),
    order=_h.position.desc(),
    size=byte_size(_h.item),
)
_APPEND = insert_into(history, ["session_id"], ["position", "turn_id", "item", "time", "context"])


def _entry(row: Record) -> Entry:
    return Entry(row["position"], row["turn_id"], ITEM.load(row["item"]), row.get("time"))


def append(
    session_id: str, entries: Sequence[Entry], now: datetime, contexts: Mapping[int, ContextState]
) -> Write:
    """`contexts` has, for some positions, the session's state just before them."""
    states = [contexts.get(entry.position) for entry in entries]
    return Write(
        _APPEND,
        session_id=session_id,
        position=[entry.position for entry in entries],
        turn_id=[entry.turn_id for entry in entries],
        item=[ITEM.dump(entry.item) for entry in entries],
        time=[entry.time or now for entry in entries],
        context=[state and CONTEXT.dump(state) for state in states],
    )


async def read_backwards(
    reader: Reader, session_id: str, before: int, count: int, /
) -> tuple[list[Entry], bool]:
    rows, has_next = await _LIST_BACKWARDS.fetch(
        reader, count, session_id=session_id, before=before
    )
    return [_entry(row) for row in rows], has_next


async def read_history(
    reader: Reader, session_id: str, after: int, count: int
) -> tuple[list[Entry], bool]:
    """A page, and whether more follow.

    It stops before a result that has not come yet, so that paging never skips that.
    """
    rows, has_next = await _LIST.fetch(reader, count, session_id=session_id, after=after)
    rows = [row for n, row in enumerate(rows, after + 1) if row["position"] == n]
    goes_on = has_next and bool(rows) and rows[-1]["next_position"] == rows[-1]["position"] + 1
    return [_entry(row) for row in rows], goes_on


async def read_context(
    reader: Reader, session_id: str, start: int, end: int, skipped: Sequence[tuple[int, int]] = ()
) -> list[Entry]:
    """What the model sees, in order: the compaction at `start`, what it kept, and all since."""
    query = f"{_SELECT} AND position BETWEEN $2 AND $3 ORDER BY position"
    entries: list[Entry] = []
    for first, last in [*skipped, (end + 1, end + 1)]:
        entries += map(_entry, await reader.fetch(query, session_id, start, first - 1))
        start = last + 1
    if entries and isinstance(summary := entries[0].item, Compaction):
        query = f"{_SELECT} AND position = ANY($2) ORDER BY position"
        entries[1:1] = map(_entry, await reader.fetch(query, session_id, summary.kept))
    return entries
