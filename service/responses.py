"""Responses: making one once, and finding, reading, cancelling and deleting it."""

from collections.abc import AsyncGenerator
from datetime import UTC, datetime, timedelta
from functools import partial

from ..contracts import pb
from ..contracts.errors import Busy, NotFound
from ..contracts.history import Message, Step
from ..contracts.messages import PHASES
from ..db.queries import actions, history, model_calls, responses
from ..db.queries.event_pages import EventReader
from ..db.queries.events import log_bounds
from ..db.queries.requests import RequestKey, recall
from ..db.queries.responses import RETRY_WINDOW, ResponseRow
from ..turns import responses as decisions
from ..turns.endings import cancel
from . import checks
from .access import Caller
from .handlers import Handlers
from .response_setups import Asked
from .response_starts import Start, read_earlier
from .sessions import purge
from .watching import RESPONSE_BYTES

__all__ = ["Asked", "ResponseRow", "Responses"]


class Responses(Handlers):
    async def create(self, asked: Asked, caller: Caller) -> ResponseRow:
        key = RequestKey(caller.account_id, "CreateResponse", asked.request_id, asked.digest)
        if not (made := await recall(self.pool, key)):
            start = Start(self.node, caller, asked, key)
            try:
                made = await start.accept()
            except Busy:
                # Of several requests that follow one response, one has gone first. This one may fork.
                made = await start.accept()
        return await self._find(made["response_id"], caller)

    async def first_try(self, digest: bytes, timeout: float, caller: Caller) -> ResponseRow | None:
        """For a request that says it is a retry: the response that an earlier try has made, if any.

        A try ends when its response does, or at the client's `timeout` if that never reached it.
        """
        row = await responses.last_like(
            self.pool, caller.account_id, caller.own.key_id.encode() + digest
        )
        if row is None or not (earlier := await read_earlier(self.node, row)):
            return row
        now = datetime.now(UTC)
        timed_out = row.create_time + timedelta(seconds=timeout)
        is_after_timeout = timed_out - timedelta(seconds=1) <= now <= timed_out + RETRY_WINDOW
        return row if now <= earlier.end_time + RETRY_WINDOW or is_after_timeout else None

    async def _find(self, response_id: str, caller: Caller) -> ResponseRow:
        checks.name("response_id", response_id)
        if row := await responses.find(self.pool, caller.account_id, response_id):
            return row
        raise NotFound("response", response_id)

    async def find(self, response_id: str, caller: Caller) -> ResponseRow:
        if (row := await self._find(response_id, caller)).is_stored:
            return row
        raise NotFound("response", response_id)

    async def input_json(self, row: ResponseRow) -> str:
        return await responses.read_input(self.pool, row.id)

    async def has_deltas(self, row: ResponseRow) -> bool:
        bounds = await log_bounds(self.pool, row.account_id, row.session_id)
        return bounds.deltas_pruned_through <= row.after_sequence

    async def events_so_far(self, row: ResponseRow) -> AsyncGenerator[list[pb.Event], None]:
        """Its turn's, from where it begins."""
        reader, after, room = EventReader(self.node.database), row.after_sequence, RESPONSE_BYTES
        while True:
            page = await reader.read(row.session_id, after, room)
            yield [event for event in page.events if event.turn_id == row.turn_id]
            if not page.has_next:
                return
            after = page.events[-1].sequence if page.events else after
            room = RESPONSE_BYTES if page.events else page.size

    async def cancel(self, row: ResponseRow, reason: str) -> None:
        """Its turn, unless a later response has gone on with that."""
        last = await responses.last_of_session(self.pool, row.account_id, row.session_id)
        if last and last.id == row.id:
            await self.writer.change_turn(
                row.turn_id, partial(cancel, reason=reason), row.account_id
            )

    async def delete(self, row: ResponseRow) -> None:
        delete = partial(decisions.delete, row=row)
        if await self.writer.change_session(row.session_id, delete, row.account_id):
            await purge(self.node, row.session_id)

    async def find_call(self, call_id: str, caller: Caller) -> pb.ToolCall:
        """One that a response has made."""
        checks.name("id", call_id)
        if stored := await actions.find_by_call(self.pool, caller.account_id, call_id):
            return stored.action.call
        raise NotFound("call", call_id)

    async def find_message(self, message_id: str, caller: Caller) -> pb.MessageCompleted:
        """One that a model has written."""
        checks.name("id", message_id)
        model_call_id = message_id.partition(".")[0]
        if session_id := await model_calls.session_of(self.pool, caller.account_id, model_call_id):
            await log_bounds(self.pool, caller.account_id, session_id)
            position = await history.find_position(self.pool, session_id, message_id) or 0
            for entry in await history.read_context(self.pool, session_id, position, position):
                for said in entry.item.blocks if isinstance(entry.item, Step) else ():
                    if isinstance(said, Message) and said.id == message_id:
                        return pb.MessageCompleted(
                            content=[pb.Part(text=said.text)], phase=PHASES[said.phase]
                        )
        raise NotFound("message", message_id)
