"""Turns, and the input that they have yet to take."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from ...contracts.errors import NotFound
from ...contracts.history import Item, UserMessage
from ...contracts.turns import State, TurnSetup
from .. import statements
from ..formats import ITEM, load_setup, setup_columns
from ..pages import PagedQuery, byte_size
from ..pool import Reader
from ..rows import TURN, TurnRow
from ..schema import inputs, sessions, turns
from ..statements import Statement, Write

_t = turns.c
_VISIBLE = (
    sa.select(*TURN.columns)
    .join(sessions)
    .where(_t.account_id == sa.func.coalesce(sa.bindparam("account_id"), _t.account_id))
    .where(sessions.c.delete_time.is_(None))
)
_FIND = Statement(_VISIBLE.where(_t.id == sa.bindparam("id")))
_SIZE = byte_size(_t.output, _t.progress)
_STATES = sa.bindparam("states", type_=sa.ARRAY(sa.Text))
_LIST = PagedQuery(
    _VISIBLE.where(_t.session_id == sa.bindparam("id"), _t.first_sequence > sa.bindparam("after"))
    .where(_t.state == sa.any_(_STATES))
    .where(_t.user_name == sa.func.coalesce(sa.bindparam("user"), _t.user_name)),
    order=_t.first_sequence,
    size=_SIZE,
)
# Every id sorts before this, in any collation.
_LAST_ID = "turz"


@cache
def _list_of_account(has_user: bool) -> PagedQuery:
    """An index has the turns of each state in order, so this merges a page from each."""
    user = "AND user_name = :user AND user_name <> ''" if has_user else ""
    is_among_the_newest = sa.text(f"""turns.id = ANY(ARRAY(
        SELECT newest.id FROM unnest(CAST(:states AS text[])) AS wanted, LATERAL (
            SELECT t.id FROM turns t WHERE t.account_id = :account_id AND state = wanted {user}
            AND parent_turn_id IS NULL AND t.id < :before
            AND (SELECT delete_time IS NULL FROM sessions WHERE id = t.session_id)
            ORDER BY t.id DESC LIMIT :count + 1
        ) AS newest ORDER BY newest.id DESC LIMIT :count + 1))""")
    return PagedQuery(sa.select(*TURN.columns).where(is_among_the_newest), _t.id.desc(), _SIZE)


class Wanted(NamedTuple):
    account_id: str
    user: str | None
    states: list[State]


async def find_turn(reader: Reader, account_id: str | None, turn_id: str) -> TurnRow:
    if row := await reader.fetchrow(*_FIND(account_id=account_id, id=turn_id)):
        return TURN.load(row)
    raise NotFound("turn", turn_id)


async def list_of_session(
    reader: Reader, wanted: Wanted, session_id: str, after: int, count: int
) -> tuple[list[TurnRow], bool]:
    """A page of those whose first event is past `after`, and whether more follow."""
    rows, has_next = await _LIST.fetch(
        reader, count, **wanted._asdict(), id=session_id, after=after
    )
    return [TURN.load(row) for row in rows], has_next


async def list_of_account(
    reader: Reader, wanted: Wanted, before: str, count: int
) -> tuple[list[TurnRow], bool]:
    """A page of root turns, newest first, and whether more follow."""
    query = _list_of_account(wanted.user is not None)
    rows, has_next = await query.fetch(reader, count, **wanted._asdict(), before=before or _LAST_ID)
    return [TURN.load(row) for row in rows], has_next


async def stillest(reader: Reader, session_id: str | None, count: int) -> list[tuple[TurnRow, int]]:
    """The active turns, or all of one session's unended, each with its seconds without progress."""
    seconds = (
        sa.extract("epoch", sa.func.now() - _t.progress_time).cast(sa.Integer).label("seconds")
    )
    among = _t.session_id == session_id if session_id else _t.check_time.is_not(None)
    query = sa.select(*TURN.columns, seconds).where(among, _t.end_time.is_(None))
    rows = await reader.fetch(*Statement(query.order_by(_t.progress_time).limit(count))())
    return [(TURN.load(row), row["seconds"]) for row in rows]


async def read_setup(reader: Reader, turn_id: str) -> TurnSetup:
    [row] = await reader.fetch("SELECT agent, plan FROM turns WHERE id = $1", turn_id)
    return load_setup(**row)


async def count_delegates(reader: Reader, root_turn_id: str) -> tuple[int, int]:
    """At all levels under a turn: the delegates that have not ended, and all."""
    [row] = await reader.fetch(
        """SELECT count(*) FILTER (WHERE end_time IS NULL) AS unended, count(*) AS total FROM turns
           WHERE root_turn_id = $1 AND parent_turn_id IS NOT NULL""",
        root_turn_id,
    )
    return row["unended"], row["total"]


async def read_generation(reader: Reader, turn_id: str) -> int | None:
    generation: int | None = await reader.fetchval(
        "SELECT generation FROM turns WHERE id = $1", turn_id
    )
    return generation


async def record_refused_write(reader: Reader, turn: TurnRow, name: str) -> None:
    """`turn` is the row as the superseded attempt last saw it."""
    await reader.execute(
        """INSERT INTO refused_writes (session_id, turn_id, generation, name, worker_id)
           SELECT id, $2, $3, $4, $5 FROM sessions WHERE id = $1 AND delete_time IS NULL""",
        *(turn.session_id, turn.id, turn.generation, name, turn.worker_id),
    )


async def refused_writes(reader: Reader, turn: TurnRow) -> list[tuple[datetime, int, str, str]]:
    query = """SELECT time, generation, name, worker_id FROM refused_writes
        WHERE (session_id, turn_id) = ($1, $2)"""
    return [tuple(row) for row in await reader.fetch(query, turn.session_id, turn.id)]


def insert(turn: TurnRow, setup: TurnSetup) -> Write:
    return statements.insert(turns, **TURN.dump(turn), **setup_columns(setup))


def update(turn: TurnRow, before: TurnRow) -> Write:
    return statements.update(turns, turn.id, **TURN.dump(turn, before))


def replace_setup(turn_id: str, setup: TurnSetup) -> Write:
    return statements.update(turns, turn_id, **setup_columns(setup))


def insert_input(session_id: str, message: UserMessage, setup: TurnSetup | None = None) -> Write:
    """Steering comes with what it will run with, should it become a turn of its own."""
    values = {"session_id": session_id, "id": message.input_id, "item": ITEM.dump(message)}
    return statements.insert(inputs, **values, **setup_columns(setup) if setup else {})


async def read_inputs(reader: Reader, session_id: str, ids: tuple[str, ...]) -> dict[str, Item]:
    query = "SELECT id, item FROM inputs WHERE session_id = $1 AND id = ANY($2)"
    return {row["id"]: ITEM.load(row["item"]) for row in await reader.fetch(query, session_id, ids)}


_WAITING_INPUTS = PagedQuery(
    sa.select(inputs.c.item)
    .join(sessions, sessions.c.id == inputs.c.session_id)
    .where(
        sessions.c.id == sa.bindparam("id"), sessions.c.account_id == sa.bindparam("account_id")
    ),
    order=inputs.c.id,
    size=byte_size(inputs.c.item),
)


async def waiting_inputs(reader: Reader, account_id: str, session_id: str) -> list[Item]:
    """The first page of them."""
    rows, _ = await _WAITING_INPUTS.fetch(reader, 100, account_id=account_id, id=session_id)
    return [ITEM.load(row["item"]) for row in rows]


async def read_setup_of_input(reader: Reader, turn_id: str, input_id: str) -> TurnSetup:
    """What was stored with an input that the turn did not take, or else with the turn."""
    [row] = await reader.fetch(
        """SELECT coalesce(i.agent, t.agent) AS agent, coalesce(i.plan, t.plan) AS plan
           FROM turns t JOIN inputs i USING (session_id) WHERE t.id = $1 AND i.id = $2""",
        *(turn_id, input_id),
    )
    return load_setup(**row)


_DELETE_INPUTS = sa.delete(inputs).where(
    inputs.c.session_id == sa.bindparam("session_id"),
    inputs.c.id == sa.any_(sa.bindparam("ids", type_=sa.ARRAY(sa.Text))),
)


def delete_inputs(session_id: str, ids: Sequence[str]) -> Write:
    return Write(_DELETE_INPUTS, session_id=session_id, ids=ids)
