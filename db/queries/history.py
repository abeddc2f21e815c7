"""A session's history."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime

import sqlalchemy as sa
from asyncpg import Record

from ...contracts.history import REMOVED, Compaction, Entry, Item
from ...contracts.progress import ContextState
from ..formats import CONTEXT, ITEM
from ..pages import PagedQuery, byte_size
from ..pool import Reader
from ..schema import history, turns
from ..statements import Write, insert_into, parameter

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
    return [entry for entry in entries if entry.item != REMOVED]


async def find_position(reader: Reader, session_id: str, id_inside: str) -> int | None:
    """Of the first item that has this id, or a message or call that has it.

    Quotes in anyone's text are escaped, so the pattern finds only the items' own fields.
    """
    position: int | None = await reader.fetchval(
        "SELECT min(position) FROM history WHERE session_id = $1 AND strpos(item::text, $2) > 0",
        *(session_id, f'id":{json.dumps(id_inside, ensure_ascii=False)}'),
    )
    return position


async def last_of_turn(reader: Reader, session_id: str, turn_id: str, after: int) -> int:
    """The position of its last item, or `after` if it has none past that."""
    query = (
        "SELECT max(position) FROM history WHERE session_id = $1 AND turn_id = $2 AND position > $3"
    )
    return await reader.fetchval(query, session_id, turn_id, after) or after


async def call_ids(reader: Reader, session_id: str) -> list[str]:
    rows = await reader.fetch(
        r"""SELECT found[1] FROM history, regexp_matches(item::text, '^{"call_id":"([\w-]+)"') AS found
            WHERE session_id = $1""",
        session_id,
    )
    return [row[0] for row in rows]


_REPLACE = (
    sa.update(history)
    .where(_h.session_id == sa.bindparam("session"), _h.position == sa.bindparam("at"))
    .values(item=parameter(_h.item))
)


def replace_item(session_id: str, position: int, item: Item) -> Write:
    return Write(_REPLACE, session=session_id, at=position, item=ITEM.dump(item))


async def inputs_with_artifacts(reader: Reader, session_id: str, after: int) -> list[Entry]:
    """Quotes in anyone's text are escaped, so the pattern finds only the items' own fields."""
    rows = await reader.fetch(
        """SELECT position, turn_id, item FROM history WHERE session_id = $1 AND position > $2
           AND item::text LIKE '%"kind":"artifact"%"kind":"user"}' ORDER BY position""",
        *(session_id, after),
    )
    return [Entry(row["position"], row["turn_id"], ITEM.load(row["item"])) for row in rows]
