"""Actions: the questions, approvals, credentials and callers' tools that turns wait for."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, timedelta
from typing import NamedTuple

import sqlalchemy as sa
from asyncpg import Record

from ...contracts import limits, pb
from ...contracts.errors import NotFound
from .. import statements
from ..pages import PagedQuery, byte_size
from ..pool import Reader
from ..rows import TurnRow
from ..schema import actions, sessions
from ..statements import Statement, Write

# Nobody can renew a claim while Postgres is away, so none lapses this soon after its start.
_RESTART_GRACE = timedelta(seconds=15)
_a = actions.c
_ACTIONS = sa.select(_a.body, _a.claimant, _a.claim_expire_time)
_STORED = _ACTIONS.add_columns(
    _a.state, _a.answer_digest, _a.root_turn_id, sessions.c.root_id
).join(sessions, sessions.c.id == _a.session_id)
_OPEN_IN_TREE = (_a.root_turn_id == sa.bindparam("root_turn_id")) & sa.text(
    "actions.state = 'open'"
)
_VISIBLE = _STORED.where(
    _a.account_id == sa.bindparam("account_id"), sessions.c.delete_time.is_(None)
)
_FIND = Statement(_VISIBLE.where(_a.id == sa.bindparam("id")))
_FIND_BY_CALL = Statement(
    _VISIBLE.where(_a.call_id == sa.bindparam("call_id")).order_by(_a.id.desc())
)
_OWN = Statement(_STORED.where(_OPEN_IN_TREE, _a.turn_id == sa.bindparam("turn_id")))
_PENDING = PagedQuery(
    _ACTIONS.where(
        _OPEN_IN_TREE,
        sa.bindparam("turn_id", type_=sa.Text).in_([_a.turn_id, _a.root_turn_id]),
        _a.id != sa.all_(sa.bindparam("without", type_=sa.ARRAY(sa.Text))),
    ),
    order=_a.id,
    size=byte_size(_a.body),
)


@dataclass(frozen=True, slots=True)
class StoredAction:
    action: pb.Action
    state: str
    answer_digest: bytes | None
    # Someone has claimed it at some time, so its call may have run.
    was_claimed: bool
    root_session_id: str
    root_turn_id: str


def _action(row: Record) -> pb.Action:
    action = pb.Action.FromString(row["body"])
    if row["claim_expire_time"]:
        action.claimant = row["claimant"]
        action.claim_expire_time.FromDatetime(row["claim_expire_time"])
    return action


def _stored(row: Record) -> StoredAction:
    was_claimed = bool(row["claimant"])
    return StoredAction(
        _action(row),
        row["state"],
        row["answer_digest"],
        was_claimed,
        row["root_id"],
        row["root_turn_id"],
    )


async def find_action(reader: Reader, account_id: str, action_id: str) -> StoredAction:
    if row := await reader.fetchrow(*_FIND(id=action_id, account_id=account_id)):
        return _stored(row)
    raise NotFound("action", action_id)


async def find_by_call(reader: Reader, account_id: str, call_id: str) -> StoredAction | None:
    """A call can have an approval and then a further action. This gives the later."""
    row = await reader.fetchrow(*_FIND_BY_CALL(call_id=call_id, account_id=account_id))
    return _stored(row) if row else None


async def open_of_turn(reader: Reader, root_turn_id: str, turn_id: str) -> dict[str, StoredAction]:
    rows = await reader.fetch(*_OWN(root_turn_id=root_turn_id, turn_id=turn_id))
    return {stored.action.id: stored for stored in map(_stored, rows)}


async def pending(
    reader: Reader, root_turn_id: str, turn_id: str, count: int, without: tuple[str, ...] = ()
) -> list[pb.Action]:
    """A page of a turn's open actions. Those of a root turn include its delegates'."""
    rows, _ = await _PENDING.fetch(
        reader, count, root_turn_id=root_turn_id, turn_id=turn_id, without=without
    )
    return [_action(row) for row in rows]


async def with_lapsed_claims(reader: Reader) -> list[tuple[str, str]]:
    """Their ids, and those of their turns."""
    rows = await reader.fetch(
        """SELECT id, turn_id FROM actions WHERE state = 'open' AND claim_expire_time < now()
           AND pg_postmaster_start_time() < now() - $1::interval LIMIT 200""",
        _RESTART_GRACE,
    )
    return [(row["id"], row["turn_id"]) for row in rows]


class Unclaimed(NamedTuple):
    id: str
    turn_id: str
    topic: str
    size: int


async def unclaimed(
    reader: Reader,
    account_id: str,
    topics: Collection[str],
    count: int,
    without: Collection[str] = (),
) -> list[Unclaimed]:
    """The oldest open ones of these topics."""
    rows = await reader.fetch(
        """SELECT id, turn_id, topic, size FROM unnest($2::text[]) AS wanted, LATERAL (
               SELECT id, turn_id, topic, octet_length(body) AS size FROM actions
               WHERE account_id = $1 AND topic = wanted AND state = 'open' AND claim_expire_time IS NULL
               AND expire_time > now() AND id <> ALL($4) ORDER BY id LIMIT $3) AS a
           ORDER BY id LIMIT $3""",
        *(account_id, list(topics), count, list(without)),
    )
    return [Unclaimed(*row) for row in rows]


async def of_poll(
    reader: Reader, account_id: str, poll_id: str, claimant: str
) -> list[tuple[str, str]]:
    """Those that it has claimed and that are still open: their ids, and those of their turns."""
    rows = await reader.fetch(
        """SELECT id, turn_id FROM actions WHERE state = 'open' AND poll_id = $2 AND account_id = $1
           AND claimant = $3 AND claim_expire_time IS NOT NULL ORDER BY id LIMIT $4""",
        *(account_id, poll_id, claimant, limits.POLLED_ACTIONS),
    )
    return [(row["id"], row["turn_id"]) for row in rows]


def insert(turn: TurnRow, action: pb.Action, topic: str | None) -> Write:
    return statements.insert(
        actions,
        id=action.id,
        account_id=turn.account_id,
        session_id=turn.session_id,
        turn_id=turn.id,
        root_turn_id=turn.root_turn_id,
        call_id=action.call.id or None,
        topic=topic,
        expire_time=action.expire_time.ToDatetime(UTC),
        body=action.SerializeToString(),
    )


def close(action_id: str, state: str, answer_digest: bytes | None) -> Write:
    return statements.update(actions, action_id, state=state, answer_digest=answer_digest)


def set_claim(action_id: str, **columns: object) -> Write:
    return statements.update(actions, action_id, **columns)
