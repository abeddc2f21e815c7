"""Calls to models and to priced tools. Each is a hold on its account until it is settled."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from ...contracts.money import Tariff, Usage
from ...contracts.turns import Purpose
from ...rules.prompts import PromptRecord
from .. import statements
from ..formats import Json
from ..pool import Connection, Reader
from ..rows import SCOPES, RowFormat
from ..schema import model_calls
from ..statements import Statement, Write


@dataclass(frozen=True, slots=True)
class CallTerms:
    """All that whoever settles a call needs in order to price it."""

    purpose: Purpose
    model: str
    tariff: Tariff
    expected: Usage
    service_tier: str
    takes_provider_slot: bool
    has_customer_key: bool = False
    # For the usage record.
    agent: str = ""
    tool: str = ""
    tool_call_id: str = ""

    @property
    def slots(self) -> int:
        """Of the account's concurrent calls. A tool can take days, and so takes none."""
        return int(self.purpose != "tool")


class ModelCall(NamedTuple):
    id: str
    account_id: str
    session_id: str
    turn_id: str
    root_session_id: str
    root_turn_id: str
    workspace: str
    user_name: str
    generation: int
    worker_id: str | None
    # Empty for a tool.
    provider: str
    terms: CallTerms
    shown: PromptRecord
    hold_micros: int
    hold_tokens: int
    # The UTC day whose limits it counts against.
    day: date
    # Its deltas are the session's events after this one.
    after_sequence: int
    admit_time: datetime
    expire_time: datetime

    @property
    def subjects(self) -> dict[str, str]:
        """For each scope of limits, whose limits it counts against."""
        whose = ("", self.workspace, self.user_name, self.root_session_id, self.root_turn_id)
        return dict(zip(SCOPES, whose, strict=True))


_CALL = RowFormat[ModelCall](
    ModelCall,
    model_calls,
    {"terms": Json(CallTerms, is_sparse=True), "shown": Json(PromptRecord, is_sparse=True)},
)
_c = model_calls.c


def _where(*conditions: Any) -> Statement:
    return Statement(sa.select(*_CALL.columns).where(*conditions).order_by(_c.admit_time))


_OPEN = _where(_c.id == sa.bindparam("id"), _c.settle_time.is_(None))
_OF_TURN = _where(_c.turn_id == sa.bindparam("id"))
_OPEN_TOOLS = _where(
    _c.account_id == sa.bindparam("account_id"), _c.settle_time.is_(None), _c.provider == ""
)
_OPEN_IN_TREE = _where(
    _c.account_id == sa.bindparam("account_id"),
    _c.settle_time.is_(None),
    _c.root_session_id == sa.bindparam("id"),
)


async def open_tool_calls(reader: Reader, account_id: str) -> list[ModelCall]:
    return [_CALL.load(row) for row in await reader.fetch(*_OPEN_TOOLS(account_id=account_id))]


async def find_open(reader: Reader, call_id: str) -> ModelCall | None:
    row = await reader.fetchrow(*_OPEN(id=call_id))
    return _CALL.load(row) if row else None


async def of_turn(reader: Reader, turn_id: str) -> list[ModelCall]:
    return [_CALL.load(row) for row in await reader.fetch(*_OF_TURN(id=turn_id))]


async def open_in_tree(reader: Reader, account_id: str, root_session_id: str) -> list[ModelCall]:
    rows = await reader.fetch(*_OPEN_IN_TREE(account_id=account_id, id=root_session_id))
    return [_CALL.load(row) for row in rows]


async def lapsed(reader: Reader, lease: timedelta) -> list[tuple[str, str]]:
    """Open model calls, with their turns, that are past their deadline or whose worker is long gone.

    A tool's hold belongs to its turn, and not to a worker.
    """
    rows = await reader.fetch(
        """SELECT c.id, c.turn_id FROM model_calls c LEFT JOIN workers w ON w.id = c.worker_id
           WHERE settle_time IS NULL AND provider <> '' AND (expire_time < now()
               OR now() - $1::interval > greatest(w.seen_time, admit_time, pg_postmaster_start_time()))
           LIMIT 200""",
        lease,
    )
    return [(row["id"], row["turn_id"]) for row in rows]


async def awaits_correction(connection: Connection, call_id: str) -> bool:
    query = "SELECT awaits_correction FROM model_calls WHERE id = $1"
    return bool(await connection.fetchval(query, call_id))


def insert(call: ModelCall) -> Write:
    return statements.insert(model_calls, **_CALL.dump(call))


def close(call_id: str, time: datetime, *, is_estimate: bool) -> Write:
    return statements.update(model_calls, call_id, settle_time=time, awaits_correction=is_estimate)


def mark_corrected(call_id: str) -> Write:
    return statements.update(model_calls, call_id, awaits_correction=False)


async def session_of(reader: Reader, account_id: str, call_id: str) -> str | None:
    query = "SELECT session_id FROM model_calls WHERE id = $1 AND account_id = $2"
    session_id: str | None = await reader.fetchval(query, call_id, account_id)
    return session_id
