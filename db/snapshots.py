"""The frozen state that a decision is made on, and the reads that give one.

Locks are taken in this order: root session, session, turn, provider, account. Every transaction on
a tree of sessions takes the root first, so the order among its other sessions and turns is free.
"""

import secrets
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..contracts.errors import NotFound
from ..rules.funds import Funds
from . import schema
from .pool import Connection, Reader
from .queries import accounts, sessions
from .rows import SESSION, TURN, SessionRow, TurnRow
from .statements import Statement


class Read(NamedTuple):
    """A query function of `db`, and its arguments after the connection."""

    query: Callable[..., Awaitable[Any]]
    arguments: tuple[Hashable, ...]


@dataclass(frozen=True, slots=True)
class Snapshot:
    # The database's clock, once a row has been read.
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    # The rows that the decision is about. `commit` verifies that they are unchanged.
    session: SessionRow | None = None
    turn: TurnRow | None = None
    # The turn's account as it was last seen, which was without a lock.
    funds: Funds | None = None
    # Whether the rows stay locked until the commit. Only then can further facts be read.
    is_locked: bool = False
    facts: Mapping[Read, Any] = field(default_factory=dict)
    # This process's own clock at `now`, by which a cached snapshot's time is moved on.
    monotonic: float = field(default_factory=time.monotonic)
    # Ids and random numbers are derived from this, so that a decision can be repeated exactly.
    seed: bytes = field(default_factory=lambda: secrets.token_bytes(16))

    @property
    def rows(self) -> tuple[TurnRow, SessionRow]:
        assert self.turn and self.session
        return self.turn, self.session


_s, _t, _root = schema.sessions.c, schema.turns.c, schema.sessions.alias("root")
_now = sa.func.clock_timestamp().label("now")
_OF_ACCOUNT, _TURN_OF_ACCOUNT = (
    row.account_id == sa.func.coalesce(sa.bindparam("account_id"), row.account_id)
    for row in (_s, _t)
)
# Postgres locks a query's tables in the order in which it is given them.
SESSION_ROWS = (
    sa.select().where(_s.id == sa.bindparam("session_id"), _root.c.id == _s.root_id)
).with_for_update(key_share=True, of=[_root, schema.sessions])
TURN_ROWS = (
    sa.select().where(
        _t.id == sa.bindparam("turn_id"), _s.id == _t.session_id, _root.c.id == _s.root_id
    )
).with_for_update(key_share=True, of=[_root, schema.sessions, schema.turns])

_LOCK_TURN = Statement(
    TURN_ROWS.add_columns(*SESSION.columns, *TURN.columns, *accounts.FUNDS, _now).where(
        _TURN_OF_ACCOUNT,
        schema.accounts.c.id == _s.account_id,
        schema.account_credit.c.account_id == _s.account_id,
    )
)
_LOCK_SESSION = Statement(SESSION_ROWS.add_columns(*SESSION.columns, _now).where(_OF_ACCOUNT))
_PEEK_SESSION = Statement(
    sa.select(*SESSION.columns, *sessions.AGENT, _now)
    .select_from(sessions.WITH_AGENT)
    .where(_s.id == sa.bindparam("session_id"), _OF_ACCOUNT)
)


async def lock_turn(
    connection: Connection, turn_id: str, account_id: str | None = None
) -> Snapshot:
    """With an account, only if that account can see the turn."""
    row = await connection.fetchrow(*_LOCK_TURN(turn_id=turn_id, account_id=account_id))
    if row is None or (account_id and row["sessions_delete_time"]):
        raise NotFound("turn", turn_id)
    funds = accounts.load_funds(row)
    return Snapshot(row["now"], SESSION.load(row), TURN.load(row), funds, is_locked=True)


async def lock_session(
    connection: Connection, session_id: str, account_id: str | None = None
) -> Snapshot:
    row = await connection.fetchrow(*_LOCK_SESSION(session_id=session_id, account_id=account_id))
    if row is None or (account_id and row["sessions_delete_time"]):
        raise NotFound("session", session_id)
    return Snapshot(row["now"], SESSION.load(row), is_locked=True)


async def lock_nothing(_: Connection) -> Snapshot:
    """For a decision that is about no session. It locks an account by reading its funds."""
    return Snapshot(is_locked=True)


async def peek_session(reader: Reader, session_id: str, account_id: str) -> Snapshot:
    """Without a lock. It has the session's agent too, which is all that an idle one needs."""
    row = await reader.fetchrow(*_PEEK_SESSION(session_id=session_id, account_id=account_id))
    if row is None or row["sessions_delete_time"]:
        raise NotFound("session", session_id)
    facts = {
        Read(sessions.read_agent, (session_id,)): sessions.SessionAgent(
            row["agent"], row["name"], row["version"]
        )
    }
    return Snapshot(row["now"], SESSION.load(row), facts=facts)
