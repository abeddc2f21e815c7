"""Listing an account's sessions and turns. Operators' commands use the functions without an API."""

from datetime import UTC, datetime

from ..contracts import pb
from ..contracts.errors import Invalid
from ..contracts.turns import State
from ..db.pool import Reader
from ..db.queries import session_lists, turns
from ..db.queries.events import log_bounds
from ..turns import views
from .access import Caller
from .agents import check_session
from .handlers import Handlers
from .paging import Page, Paging

_STATES = {pb.TurnState.Value(f"TURN_STATE_{state.name}"): state for state in State}


class Finding(Handlers):
    async def list_sessions(
        self, request: pb.ListSessionsRequest, caller: Caller
    ) -> Page[pb.Session]:
        return await find_sessions(self.pool, caller.account_id, request)

    async def list_turns(self, request: pb.ListTurnsRequest, caller: Caller) -> Page[pb.Turn]:
        return await find_turns(self.pool, caller.account_id, request)


async def find_sessions(
    reader: Reader, account_id: str, request: pb.ListSessionsRequest
) -> Page[pb.Session]:
    check_session(request.labels, ())
    workspace = request.workspace if request.HasField("workspace") else None
    filters = (account_id, workspace, request.user, request.labels)
    if request.order_by in ("", "create_time"):
        by_id = Paging(request, "sessions", "")
        wanted = session_lists.Wanted(*filters, by_id.after)
        found, has_next = await session_lists.list_sessions(reader, wanted, by_id.size)
        return by_id.page([(session.id, session) for session in found], has_next)
    if request.order_by != "update_time":
        raise Invalid("order_by", "must be create_time or update_time")
    paging = Paging(request, "sessions by activity", ["", "9999-01-01T00:00:00+00:00"])
    try:
        before_id, before_time = paging.after
        wanted = session_lists.Wanted(
            *filters, before_id, datetime.fromisoformat(before_time).astimezone(UTC)
        )
    except (ValueError, OverflowError):
        raise Invalid("page_token", "was not returned by this list") from None
    found, has_next = await session_lists.list_sessions(reader, wanted, paging.size)
    return paging.page([([s.id, s.update_time.ToJsonString()], s) for s in found], has_next)


async def find_turns(
    reader: Reader, account_id: str, request: pb.ListTurnsRequest
) -> Page[pb.Turn]:
    if not _STATES.keys() >= set(request.states):
        raise Invalid("states", "has a value that is not the state of a turn")
    states = [
        state for number, state in _STATES.items() if number in request.states or not request.states
    ]
    wanted = turns.Wanted(account_id, request.user or None, states)
    if not (session_id := request.session_id):
        by_id = Paging(request, "turns", "")
        rows, has_next = await turns.list_of_account(reader, wanted, by_id.after, by_id.size)
        return by_id.page(
            [(row.id, await views.with_actions(reader, row)) for row in rows], has_next
        )
    paging = Paging(request, f"turns {session_id}", 0)
    await log_bounds(reader, account_id, session_id)
    rows, has_next = await turns.list_of_session(
        reader, wanted, session_id, paging.after, paging.size
    )
    found = [(row.first_sequence, await views.with_actions(reader, row)) for row in rows]
    return paging.page(found, has_next)
