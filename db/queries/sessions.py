"""Sessions."""

import json
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa
from asyncpg import Record

from ...contracts import pb
from ...contracts.errors import NotFound
from ...rules.agent_names import AgentName
from .. import statements
from ..pool import Reader
from ..rows import SESSION, SessionRow
from ..schema import agents, session_details, session_users, sessions, turns
from ..statements import Statement, Write
from .agents import LAST_VERSION

_s, _d, _a = sessions.c, session_details.c, agents.c
_stored = (
    sa.select(_a.body, _a.version)
    .where(_a.account_id == _d.account_id, _a.name == _d.agent_name)
    .where(_a.version <= sa.func.coalesce(sa.func.nullif(_d.agent_version, 0), LAST_VERSION))
    .order_by(_a.version.desc())
    .limit(1)
    .lateral("stored")
)
# A delegate's session has no details.
WITH_AGENT = sessions.outerjoin(session_details).outerjoin(_stored, sa.true())
AGENT_BODY = sa.func.coalesce(_stored.c.body, _s.agent)
AGENT = (
    AGENT_BODY.label("agent"),
    sa.func.coalesce(_d.agent_name, "").label("name"),
    sa.func.coalesce(_stored.c.version, 0).label("version"),
)
_READ_AGENT = Statement(
    sa.select(*AGENT).select_from(WITH_AGENT).where(_s.id == sa.bindparam("id"))
)

_IS_STOPPING = sa.select(turns.c.end_time.is_not(None)).where(turns.c.id == _s.active_turn_id)
VISIBLE = (
    sa.select(
        *_s["id", "workspace", "title", "active_turn_id", "queue", "last_sequence", "labels"],
        *_s["create_time", "parent_id", "muted_notes", "charged_micros"],
        *_d["user_name", "agent_name", "agent_version", "forked_from_id"],
        sa.func.coalesce(_d.update_time, _s.idle_since, _s.create_time).label("update_time"),
        AGENT_BODY.label("agent"),
        _IS_STOPPING.label("is_stopping"),
    )
    .select_from(WITH_AGENT)
    .where(_s.account_id == sa.bindparam("account_id"), _s.delete_time.is_(None))
)
_FIND = Statement(VISIBLE.where(_s.id == sa.bindparam("id")))


def session_message(row: Record) -> pb.Session:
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
        user=row["user_name"],
        update_time=row["update_time"],
        agent_name=str(AgentName(row["agent_name"] or "", row["agent_version"] or 0)),
        forked_from_session_id=row["forked_from_id"],
    )


async def get_session(reader: Reader, account_id: str, session_id: str) -> pb.Session:
    if row := await reader.fetchrow(*_FIND(account_id=account_id, id=session_id)):
        return session_message(row)
    raise NotFound("session", session_id)


class SessionAgent(NamedTuple):
    agent: bytes
    # Of the stored agent, if it is one.
    name: str
    version: int


async def read_agent(reader: Reader, session_id: str) -> SessionAgent:
    [row] = await reader.fetch(*_READ_AGENT(id=session_id))
    return SessionAgent(*row)


async def root_of(reader: Reader, account_id: str, session_id: str) -> str:
    query = "SELECT root_id FROM sessions WHERE id = $1 AND account_id = $2 AND delete_time IS NULL"
    if root_id := await reader.fetchval(query, session_id, account_id):
        return str(root_id)
    raise NotFound("session", session_id)


async def read_users(reader: Reader, session_id: str) -> list[str]:
    """Its owner, and all who have spoken in it."""
    query = "SELECT user_name FROM session_users WHERE session_id = $1"
    return [row[0] for row in await reader.fetch(query, session_id)]


async def read_title(reader: Reader, session_id: str) -> str:
    return str(await reader.fetchval("SELECT title FROM sessions WHERE id = $1", session_id))


async def read_muted_notes(reader: Reader, session_id: str) -> list[str]:
    return list(await reader.fetchval("SELECT muted_notes FROM sessions WHERE id = $1", session_id))


async def find_delegate(reader: Reader, parent_id: str, name: str) -> str | None:
    query = "SELECT id FROM sessions WHERE parent_id = $1 AND delegate_name = $2"
    session_id: str | None = await reader.fetchval(query, parent_id, name)
    return session_id


def columns_of(given: pb.Session) -> dict[str, object]:
    """The columns that a caller sets, which `SessionRow` leaves out because they can be large."""
    return {
        "agent": given.agent.SerializeToString(),
        "title": given.title,
        "labels": json.dumps(dict(given.labels)),
        "muted_notes": list(given.muted_notes),
    }


def put_details(session: SessionRow, given: pb.Session) -> Write:
    name = AgentName.parse(given.agent_name) if given.agent_name else AgentName("")
    return statements.upsert(
        session_details,
        {"session_id": session.id},
        account_id=session.account_id,
        user_name=given.user,
        agent_name=name.name,
        agent_version=name.version,
        forked_from_id=given.forked_from_session_id,
    )


_ADD_USERS = statements.insert_into(
    session_users, ["session_id", "account_id"], ["user_name"]
).on_conflict_do_nothing()


def add_users(session: SessionRow, users: Collection[str]) -> Write:
    return Write(
        _ADD_USERS, session_id=session.id, account_id=session.account_id, user_name=sorted(users)
    )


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
