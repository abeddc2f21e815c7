"""Stored agents: immutable versions under a name."""

import sqlalchemy as sa
from asyncpg import Record

from ...contracts import pb
from ...contracts.errors import NotFound
from ...rules.agent_names import AgentName
from .. import statements
from ..locks import lock_name
from ..pages import PagedQuery, byte_size
from ..pool import Connection, Reader
from ..schema import agents
from ..statements import Statement, Write

LAST_VERSION = 2**31 - 1
_a, _newer = agents.c, agents.alias("newer").c
_ROWS = sa.select(*_a["name", "version", "body", "create_time", "is_deleted"]).where(
    _a.account_id == sa.bindparam("account_id")
)
_UP_TO = Statement(
    _ROWS.where(_a.name == sa.bindparam("name"), _a.version <= sa.bindparam("version"))
    .order_by(_a.version.desc())
    .limit(1)
)
_HAS_NEWER = sa.exists().where(
    _newer.account_id == _a.account_id, _newer.name == _a.name, _newer.version > _a.version
)
_LIST = PagedQuery(
    _ROWS.where(_a.name > sa.bindparam("after"), ~_a.is_deleted, ~_HAS_NEWER),
    order=_a.name,
    size=byte_size(_a.body),
)
_DELETE = (
    sa.update(agents)
    .where(_a.account_id == sa.bindparam("account"), _a.name == sa.bindparam("agent"))
    .values(is_deleted=sa.true())
)


def _message(row: Record) -> pb.StoredAgent:
    agent = pb.Agent.FromString(row["body"])
    return pb.StoredAgent(
        name=row["name"], version=row["version"], agent=agent, create_time=row["create_time"]
    )


async def find_agent(reader: Reader, account_id: str, wanted: AgentName) -> pb.StoredAgent | None:
    version = wanted.version or LAST_VERSION
    row = await reader.fetchrow(*_UP_TO(account_id=account_id, name=wanted.name, version=version))
    if row is None or row["is_deleted"] or wanted.version not in (0, row["version"]):
        return None
    return _message(row)


async def get_agent(reader: Reader, account_id: str, wanted: AgentName) -> pb.StoredAgent:
    if stored := await find_agent(reader, account_id, wanted):
        return stored
    raise NotFound("agent", str(wanted))


async def list_agents(
    reader: Reader, account_id: str, after: str, count: int
) -> tuple[list[pb.StoredAgent], bool]:
    rows, has_next = await _LIST.fetch(reader, count, account_id=account_id, after=after)
    return [_message(row) for row in rows], has_next


async def lock_latest(
    connection: Connection, account_id: str, name: str
) -> tuple[int, pb.Agent | None]:
    """The last version that the name has had, and its agent unless that has been deleted."""
    await lock_name(connection, f"agent {account_id} {name}")
    row = await connection.fetchrow(*_UP_TO(account_id=account_id, name=name, version=LAST_VERSION))
    if row is None:
        return 0, None
    return row["version"], None if row["is_deleted"] else pb.Agent.FromString(row["body"])


def insert(account_id: str, name: str, version: int, agent: pb.Agent) -> Write:
    body = agent.SerializeToString()
    return statements.insert(agents, account_id=account_id, name=name, version=version, body=body)


def delete(account_id: str, name: str) -> Write:
    return Write(_DELETE, account=account_id, agent=name)
