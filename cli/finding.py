"""`turngate sessions list` and `show`, and `turngate turns list`."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from ..client import AsyncClient
from ..contracts import pb
from ..contracts.errors import SetupError
from ..contracts.money import dollars
from ..contracts.settings import load_settings
from ..db.database import open_database
from ..db.pool import Reader
from ..db.queries.accounts import get_account
from ..db.queries.sessions import get_session
from ..service import checks
from ..service.finding import find_sessions, find_turns
from ..service.paging import MAX_SIZE
from .remote import with_client
from .tables import print_rows
from .terminal import printable, status, workflow_link

T = TypeVar("T")
_TURN_COLUMNS = ("turn", "session", "user", "create_time", "status", "charged_micros", "workflow")
_SESSION_COLUMNS = ("session", "user", "workspace", "update_time", "active_turn", "labels", "title")
_MOST_TURNS_SHOWN = 1000


@dataclass(frozen=True, slots=True)
class _ThroughApi:
    client: AsyncClient

    async def session(self, session_id: str) -> pb.Session:
        return await self.client.session(session_id).get()

    async def sessions(self, request: pb.ListSessionsRequest, count: int) -> list[pb.Session]:
        return await self.client.list_all(
            self.client.turns.ListSessions, request, "sessions", count
        )

    async def turns(self, request: pb.ListTurnsRequest, count: int) -> list[pb.Turn]:
        return await self.client.list_all(self.client.turns.ListTurns, request, "turns", count)


@dataclass(frozen=True, slots=True)
class _InPostgres:
    """For an operator, who has no key of the account."""

    reader: Reader
    account_id: str

    async def session(self, session_id: str) -> pb.Session:
        return await get_session(self.reader, self.account_id, session_id)

    async def sessions(self, request: pb.ListSessionsRequest, count: int) -> list[pb.Session]:
        return await self._all(find_sessions, request, count)

    async def turns(self, request: pb.ListTurnsRequest, count: int) -> list[pb.Turn]:
        return await self._all(find_turns, request, count)

    async def _all(self, find: Callable[..., Any], request: Any, count: int) -> list[Any]:
        checks.plain_fields(request)
        found: list[Any] = []
        while True:
            request.page_size = min(count - len(found), MAX_SIZE)
            entries, request.page_token = await find(self.reader, self.account_id, request)
            found += entries
            if len(found) >= count or not request.page_token:
                return found


_Source = _ThroughApi | _InPostgres


def _ask(account_id: str, work: Callable[[_Source], Awaitable[T]]) -> T:
    async def as_operator() -> T:
        async with open_database(load_settings()) as database:
            await get_account(database.pool, account_id)
            return await work(_InPostgres(database.pool, account_id))

    if account_id:
        return asyncio.run(as_operator())
    if not os.environ.get("TURNGATE_API_KEY"):
        raise SetupError("give --account, or set TURNGATE_API_KEY")
    return with_client(lambda client: work(_ThroughApi(client)), "TURNGATE_API_KEY")


def _time(time: Timestamp) -> str:
    return f"{time.ToDatetime():%Y-%m-%dT%H:%M:%SZ}"


def _labels(session: pb.Session) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(session.labels.items()))


def _print_turns(turns: list[pb.Turn], output: str) -> None:
    rows = [
        (
            t.id,
            t.session_id,
            t.user,
            _time(t.create_time),
            status(t),
            t.charged_micros,
            workflow_link(t),
        )
        for t in turns
    ]
    print_rows(_TURN_COLUMNS, [dict(zip(_TURN_COLUMNS, row, strict=True)) for row in rows], output)


def list_turns(account_id: str, request: pb.ListTurnsRequest, count: int, output: str) -> None:
    _print_turns(_ask(account_id, lambda source: source.turns(request, count)), output)


def list_sessions(
    account_id: str, request: pb.ListSessionsRequest, count: int, output: str
) -> None:
    rows = [
        (s.id, s.user, s.workspace, _time(s.update_time), s.active_turn_id, _labels(s), s.title)
        for s in _ask(account_id, lambda source: source.sessions(request, count))
    ]
    print_rows(
        _SESSION_COLUMNS, [dict(zip(_SESSION_COLUMNS, row, strict=True)) for row in rows], output
    )


def show_session(account_id: str, session_id: str) -> None:
    async def read(source: _Source) -> tuple[pb.Session, list[pb.Turn]]:
        request = pb.ListTurnsRequest(session_id=session_id)
        return await source.session(session_id), await source.turns(request, _MOST_TURNS_SHOWN)

    session, turns = _ask(account_id, read)
    facts = {
        "session": session.id,
        "title": session.title,
        "user": session.user,
        "workspace": session.workspace,
        "labels": _labels(session),
        "stored agent": session.agent_name,
        "model": session.agent.model or "the default",
        "tools": ", ".join(
            [t.name for t in session.agent.tools] + [t.name for t in session.agent.caller_tools]
        ),
        "forked from": session.forked_from_session_id,
        "delegate of": session.parent_session_id,
        "created": _time(session.create_time),
        "last active": _time(session.update_time),
        "active turn": session.active_turn_id,
        "charged": dollars(session.charged_micros),
    }
    print(printable("".join(f"{name}: {value}\n" for name, value in facts.items() if value)))
    _print_turns(turns, "table")
    if len(turns) == _MOST_TURNS_SHOWN:
        print(
            f"These are its first {_MOST_TURNS_SHOWN} turns. `turngate turns list` finds the newest."
        )
