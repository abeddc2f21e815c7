"""Sessions."""

import json

import sqlalchemy as sa
from asyncpg import Record

from ...contracts import pb
from ...contracts.errors import NotFound
from .. import statements
from ..pages import PagedQuery, byte_size
from ..pool import Reader
from ..rows import SESSION, SessionRow
from ..schema import sessions, turns
from ..statements import Statement, Write

_s = sessions.c
_IS_STOPPING = sa.select(turns.c.end_time.is_not(None)).where(turns.c.id == _s.active_turn_id)
_VISIBLE = sa.select(
    *_s["id", "agent", "workspace", "title", "active_turn_id", "queue", "last_sequence", "labels"],
    *_s["create_time", "parent_id", "muted_notes", "charged_micros"],
    _IS_STOPPING.label("is_stopping"),
).where(_s.account_id == sa.bindparam("account_id"), _s.delete_time.is_(None))
_FIND = Statement(_VISIBLE.where(_s.id == sa.bindparam("id")))
_ROOTS = _VISIBLE.where(_s.parent_id.is_(None), _s.id < sa.bindparam("before"))
_LIST, _LIST_IN_WORKSPACE = (
    PagedQuery(rows, order=_s.id.desc(), size=byte_size(_s.agent, _s.labels, _s.muted_notes))
    for rows in (_ROOTS, _ROOTS.where(_s.workspace == sa.bindparam("workspace")))
)
# Every id sorts before this, in any collation.
_LAST_ID = "sez"


def _message(row: Record) -> pb.Session:
    # A cancelled turn holds the session until its attempt has stopped, but is no longer active.
    active = next(iter(row["queue"]), None) if row["is_stopping"] else row["active_turn_id"]
    return pb.Session(
        id=row["id"],
        agent=pb.Agent.FromString(row["agent"]),
        workspace=row["workspace"],
        title=row["title"],
        active_turn_id=active or "",
        last_sequence=row["last_sequence"],
        labels=json.loads(row["labels"]),
        create_time=row["create_time"],
        parent_session_id=row["parent_id"] or "",
        muted_notes=row["muted_notes"],
        charged_micros=row["charged_micros"],
    )


async def get_session(reader: Reader, account_id: str, session_id: str) -> pb.Session:
    if row := await reader.fetchrow(*_FIND(account_id=account_id, id=session_id)):
        return _message(row)
    raise NotFound("session", session_id)


async def list_sessions(
    reader: Reader, account_id: str, workspace: str | None, before: str, count: int
) -> tuple[list[pb.Session], bool]:
    """A page, newest first, and whether more follow."""
    query = _LIST if workspace is None else _LIST_IN_WORKSPACE
    rows, has_next = await query.fetch(
        reader, count, account_id=account_id, workspace=workspace, before=before or _LAST_ID
    )
    return [_message(row) for row in rows], has_next


async def read_agent(reader: Reader, session_id: str) -> bytes:
    return bytes(await reader.fetchval("SELECT agent FROM sessions WHERE id = $1", session_id))


async def read_title(reader: Reader, session_id: str) -> str:
    return str(await reader.fetchval("SELECT title FROM sessions WHERE id = $1", session_id))


async def read_muted_notes(reader: Reader, session_id: str) -> list[str]:
    return list(await reader.fetchval("SELECT muted_notes FROM sessions WHERE id = $1", session_id))


async def find_delegate(reader: Reader, parent_id: str, name: str) -> str | None:
    query = "SELECT id FROM sessions WHERE parent_id = $1 AND delegate_name = $2"
    session_id: str | None = await reader.fetchval(query, parent_id, name)
    return session_id


def columns_of(given: pb.Session | pb.CreateSessionRequest) -> dict[str, object]:
    """The columns that a caller sets, which `SessionRow` leaves out because they can be large."""
    return {
        "agent": given.agent.SerializeToString(),
        "title": given.title,
        "labels": json.dumps(dict(given.labels)),
        "muted_notes": list(given.muted_notes),
    }


def insert(session: SessionRow, **columns: object) -> Write:
    return statements.insert(sessions, **SESSION.dump(session), **columns)


def update(session: SessionRow, before: SessionRow, **columns: object) -> Write:
    return statements.update(sessions, session.id, **SESSION.dump(session, before), **columns)


_HIDE_DELEGATES = (
    sa.update(sessions)
    .where(_s.root_id == sa.bindparam("root"), _s.parent_id.is_not(None))
    .values(delete_time=sa.func.now())
)


def hide_delegates(root_id: str) -> Write:
    return Write(_HIDE_DELEGATES, root=root_id)
