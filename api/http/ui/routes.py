"""The routes under /v1/ui. They use the RPCs, which confine a session token."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json

from ....contracts import pb
from ....contracts.errors import AlreadyExists, Invalid, NotFound, WrongState
from ....service import paging
from ....service.chats import Span
from ....service.session_tokens import may_answer
from ..bodies import Json, inline_file, validated
from ..errors import HttpError
from ..exchange import Exchange, Follow, Handler
from . import messages, parts
from .chunks import Chunks, failure_text

_REWRITES = (
    "history is never rewritten: fork the session before that turn, and send the message there"
)


class _Answer(Follow):
    """A turn as one message. The stream ends with the turn, or when the turn needs its client."""

    headers = {"x-vercel-ai-ui-message-stream": "v1"}  # noqa: RUF012

    def __init__(
        self,
        exchange: Exchange,
        turn_id: str,
        span: Span,
        *,
        seen: int = 0,
        outwaits_others: bool = False,
        is_behind_another: bool = False,
    ) -> None:
        """The client has what came of the events up to `seen`, which are read only for their effect."""
        super().__init__(
            pb.WatchEventsRequest(
                session_id=exchange.path("session_id"), after_sequence=span.first_sequence - 1
            )
        )
        caller = exchange.caller
        self._links = partial(exchange.service.chats.links, caller=caller)
        self._chunks = Chunks(
            partial(may_answer, caller.token), is_behind_another=is_behind_another
        )
        self._turn_id, self._seen, self._now = turn_id, seen, span.last_sequence
        self._outwaits_others = outwaits_others

    def opening(self) -> bytes:
        return _frame(
            {
                "type": "start",
                "messageId": self._turn_id,
                "messageMetadata": {"turnId": self._turn_id},
            }
        )

    async def feed(self, events: Sequence[pb.Event]) -> bytes:
        chunks, last = self._chunks, events[-1].sequence
        own = [event for event in events if event.turn_id == self._turn_id]
        links = await self._links(
            [each for e in own if e.sequence > self._seen for each in parts.artifacts_in(e)]
        )
        for event in own:
            chunks.add(event, links)
            if event.sequence <= self._seen:
                chunks.take()
        # A wait that is only being replayed may be long over.
        is_stuck = chunks.waits_for_client or (
            chunks.waits_for_approval and not self._outwaits_others
        )
        self.is_over = chunks.has_ended or (is_stuck and last >= self._now)
        if self.is_over:
            chunks.finish({"sequence": last})
        return b"".join(map(_frame, chunks.take()))

    def failure(self, error: HttpError) -> bytes:
        return _frame({"type": "error", "errorText": error.message})


def _frame(chunk: Json) -> bytes:
    return b"data: %b\n\n" % to_json(chunk)


class _Message(BaseModel):
    id: str = ""
    role: Literal["user", "assistant"]
    parts: list[Json]
    metadata: Any = None


class _Body(BaseModel):
    """The server has the history, so of `messages` only the one that is new or answered is read."""

    messages: list[Any] = []
    message: Json | None = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str = Field("", alias="messageId")
    user: str = ""


async def send(exchange: Exchange) -> Follow:
    session_id, caller = exchange.path("session_id"), exchange.caller
    state = await exchange.service.chats.state(session_id, caller)
    exchange.count_as_stream()
    body = validated(_Body, await exchange.body())
    if not (given := [body.message] if body.message else body.messages):
        raise Invalid("messages", "is required")
    named = [
        m
        for m in given
        if isinstance(m, dict) and body.message_id and m.get("id") == body.message_id
    ]
    message = validated(_Message, (named or given)[-1], "message")
    if message.role == "assistant":
        return await _answer(exchange, message, body.user or state.user, state.active_turn_id)
    if body.trigger == "regenerate-message" and (body.message_id or message.id.startswith("in_")):
        raise Invalid("trigger", _REWRITES)
    if body.message_id:
        raise Invalid("messageId", _REWRITES)
    request = pb.StartTurnRequest(
        session_id=session_id, input=_input(message), user=body.user or state.user
    )
    # The same message, sent again, gets the same turn.
    request.request_id = message.id and _digest(message.id, request)
    turn = (await exchange.call(request)).turn
    # The SDK also asks to regenerate a message whose request failed, and which may never have arrived.
    if body.trigger == "regenerate-message" and turn.HasField("end_time"):
        raise Invalid("trigger", _REWRITES)
    is_behind = state.active_turn_id not in ("", turn.id) and turn.state == pb.TURN_STATE_QUEUED
    if is_behind:
        await _drop_unanswered(exchange, state.active_turn_id)
    span = await exchange.service.chats.span(session_id, turn.id, caller)
    return _Answer(exchange, turn.id, span, is_behind_another=is_behind)


def _digest(message_id: str, request: pb.StartTurnRequest) -> str:
    return hashlib.sha256(
        message_id.encode() + request.SerializeToString(deterministic=True)
    ).hexdigest()


def _input(message: _Message) -> list[pb.Part]:
    found = []
    for index, part in enumerate(message.parts):
        field = f"message.parts[{index}]"
        match part:
            case {"type": "text", "text": str(text)}:
                found += [pb.Part(text=text)] if text.strip() else []
            case {"type": "file"}:
                found.append(inline_file(f"{field}.url", part.get("url"), part.get("filename")))
            case _:
                raise Invalid(field, "must be a text or a file")
    return found


async def _drop_unanswered(exchange: Exchange, turn_id: str) -> None:
    """A person who writes on without answering has moved on, and must not wait behind that turn for days."""
    turn = (await exchange.call(pb.GetTurnRequest(turn_id=turn_id))).turn
    token = exchange.caller.token
    if any(a.credential_name or may_answer(token, a) for a in turn.pending_actions):
        await exchange.call(
            pb.CancelTurnRequest(turn_id=turn_id, reason="a new message came in place of an answer")
        )


async def _answer(exchange: Exchange, message: _Message, user: str, active_turn_id: str) -> Follow:
    """Give the turn the approvals and results that the client has put in its message, and stream the rest."""
    chats, session_id = exchange.service.chats, exchange.path("session_id")
    turn_id = message.id if message.id.startswith("turn_") else active_turn_id
    if not turn_id:
        raise Invalid(
            "messages", "ends with an assistant's message, but no turn waits for an answer"
        )
    before = await chats.span(session_id, turn_id, exchange.caller)
    turn = (await exchange.call(pb.GetTurnRequest(turn_id=turn_id))).turn
    by_call = {
        part.get("toolCallId"): part
        for part in message.parts
        if isinstance(part.get("toolCallId"), str)
    }
    for action in turn.pending_actions:
        if request := _resolution(action, by_call.get(action.call.id, {})):
            request.action_id, request.resolved_by = action.id, user
            # If another page has answered first, the stream shows what came of that.
            with suppress(AlreadyExists, WrongState):
                await exchange.call(request)
    seen = message.metadata.get("sequence") if isinstance(message.metadata, dict) else None
    seen = seen if isinstance(seen, int) else before.last_sequence
    return _Answer(
        exchange, turn_id, await chats.span(session_id, turn_id, exchange.caller), seen=seen
    )


def _resolution(action: pb.Action, part: Json) -> pb.ResolveActionRequest | None:
    if action.kind == pb.ACTION_KIND_CREDENTIAL:
        return None
    if action.kind == pb.ACTION_KIND_APPROVAL:
        match part.get("approval"):
            case {"id": action.id, "approved": bool(approved), **rest}:
                reason = str(rest.get("reason") or "")
                return pb.ResolveActionRequest(
                    approval=pb.Approval(approved=approved, reason=reason)
                )
        return None
    if part.get("state") not in ("output-available", "output-error"):
        return None
    is_error = part["state"] == "output-error"
    value = part.get("errorText" if is_error else "output")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if action.kind == pb.ACTION_KIND_QUESTION:
        return pb.ResolveActionRequest(answer=text)
    return pb.ResolveActionRequest(
        tool_result=pb.ToolResult(content=[pb.Part(text=text)], is_error=is_error)
    )


async def resume(exchange: Exchange) -> Follow | None:
    chats, session_id, caller = exchange.service.chats, exchange.path("session_id"), exchange.caller
    if not (
        turn_id := exchange.query("turn") or (await chats.state(session_id, caller)).active_turn_id
    ):
        return None
    exchange.count_as_stream()
    span = await chats.span(session_id, turn_id, caller)
    return _Answer(exchange, turn_id, span, outwaits_others=exchange.query("wait") == "true")


async def cancel(exchange: Exchange) -> None:
    state = await exchange.service.chats.state(exchange.path("session_id"), exchange.caller)
    if turn_id := exchange.query("turn") or state.active_turn_id:
        await exchange.call(pb.CancelTurnRequest(turn_id=turn_id, reason="stopped by the user"))


async def load(exchange: Exchange) -> Json:
    """The newest messages, or those `before` a cursor, oldest first."""
    chats, session_id, caller = exchange.service.chats, exchange.path("session_id"), exchange.caller
    active_turn_id = (await chats.state(session_id, caller)).active_turn_id
    position, _, continued_turn_id = exchange.query("before").partition(".")
    if position and not (position.isascii() and position.isdecimal() and len(position) < 16):
        raise Invalid("before", "was not returned by this list")
    # Input moves into history, so what still waits is read first.
    waiting = [] if position else await chats.waiting_input(session_id, caller)
    request = pb.ListHistoryRequest(
        session_id=session_id,
        newest_first=True,
        page_size=exchange.number("limit", 100, 1, paging.MAX_SIZE),
        page_token=position and paging.token(f"history backwards {session_id}", int(position)),
    )
    page = await exchange.call(request)
    while page.next_page_token and not page.items:
        request.page_token = page.next_page_token
        page = await exchange.call(request)
    items = (messages.whole_turns(page.items) if page.next_page_token else page.items)[::-1]
    shown = [each for item in items for each in parts.artifacts_in(item)]
    links = await chats.links(
        shown + [each for said in waiting for each in parts.files_in(said.input)], caller
    )
    found = messages.of_history(items, links, continued_turn_id)
    taken = {item.user_message.input_id for item in items}
    last = (
        None
        if position
        else await _last_turn(exchange, active_turn_id or (items[-1].turn_id if items else ""))
    )
    if last and last.pending_actions and found and found[-1]["id"] == last.id:
        messages.add_actions(
            found[-1]["parts"], last.pending_actions, partial(may_answer, caller.token)
        )
    found += [
        messages.user_message(said, "", "", links) for said in waiting if said.input_id not in taken
    ]
    return {
        "messages": found,
        "before": f"{items[0].position}.{items[0].turn_id}" if page.next_page_token else None,
        "activeTurnId": active_turn_id or None,
        "error": failure_text(last.failure) if last and last.HasField("failure") else None,
    }


async def _last_turn(exchange: Exchange, turn_id: str) -> pb.Turn | None:
    """History that came with a fork or an import has no turns in this session."""
    with suppress(NotFound):
        if turn_id:
            turn: pb.Turn = (await exchange.call(pb.GetTurnRequest(turn_id=turn_id))).turn
            return turn if turn.session_id == exchange.path("session_id") else None
    return None


_ONE = "/v1/ui/{session_id}"
ROUTES: dict[tuple[str, str], Handler] = {
    ("POST", _ONE): send,
    ("GET", f"{_ONE}/stream"): resume,
    ("POST", f"{_ONE}/cancel"): cancel,
    ("GET", f"{_ONE}/messages"): load,
}
