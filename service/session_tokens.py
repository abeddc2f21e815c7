"""Session tokens: making one, and all that one may ask for and see."""

import base64
import hashlib
import hmac
import secrets
from datetime import timedelta
from typing import TypeVar

from google.protobuf.message import Message

from ..contracts import limits, pb
from ..contracts.errors import Denied, FailureCode, NotFound, WrongState
from ..db.pool import Reader
from ..db.queries.actions import find_action
from ..db.queries.api_keys import TOKEN_PREFIX, SessionToken, create_token
from ..db.queries.artifacts import find_artifact
from ..db.queries.sessions import get_session
from ..db.queries.turns import find_turn
from ..rules.steps import without_delegates_failure
from . import checks
from .access import Caller
from .handlers import Handlers

M = TypeVar("M", bound=Message)
_DEFAULT_SECONDS = 3_600
_ANSWERS = {
    pb.ACTION_KIND_APPROVAL: "approve or deny tool calls",
    pb.ACTION_KIND_CALLER_TOOL: "give a function's result",
    pb.ACTION_KIND_CREDENTIAL: "decline a credential",
}
# `confine` has a case for each.
ALLOWED_RPCS = frozenset(
    (
        "StartTurn",
        "GetTurn",
        "CancelTurn",
        "WatchEvents",
        "ListHistory",
        "ResolveAction",
        "GetArtifact",
    )
)


class SessionTokens(Handlers):
    async def create_session_token(
        self, request: pb.CreateSessionTokenRequest, caller: Caller
    ) -> pb.CreateSessionTokenResponse:
        checks.required(request, "session_id")
        checks.between("ttl_seconds", request.ttl_seconds, 0, limits.TOKEN_SECONDS)
        session = await get_session(self.pool, caller.account_id, request.session_id)
        if session.parent_session_id:
            raise WrongState(f"session {session.id} is a delegate's, in which nobody can talk")
        # Only its hash is stored, so a repeat must come to the same secret by itself.
        seed = (
            request.SerializeToString(deterministic=True)
            if request.request_id
            else secrets.token_bytes()
        )
        derived = hmac.digest(caller.secret.encode(), seed, "sha256")
        secret = TOKEN_PREFIX + base64.urlsafe_b64encode(derived).decode().rstrip("=")
        token = SessionToken(session.id, request.user or session.user, request.may_approve)
        ttl = timedelta(seconds=request.ttl_seconds or _DEFAULT_SECONDS)
        expire_time = await create_token(self.pool, secret, caller.own.key_id, token, ttl)
        response = pb.CreateSessionTokenResponse(token=secret)
        response.expire_time.FromDatetime(expire_time)
        return response


def require_session(caller: Caller, session_id: str) -> None:
    if caller.token and session_id != caller.token.session_id:
        raise NotFound("session", session_id)


async def confine(reader: Reader, request: Message, account_id: str, token: SessionToken) -> None:
    """Refuse a request that reaches beyond the token, and put the token's user in it."""
    match request:
        case pb.StartTurnRequest() | pb.WatchEventsRequest() | pb.ListHistoryRequest():
            if request.session_id != token.session_id:
                raise NotFound("session", request.session_id)
            if isinstance(request, pb.StartTurnRequest):
                _confine_input(request, token)
        case pb.GetTurnRequest() | pb.CancelTurnRequest():
            if (
                await find_turn(reader, account_id, request.turn_id)
            ).session_id != token.session_id:
                raise NotFound("turn", request.turn_id)
        case pb.GetArtifactRequest():
            if not await find_artifact(reader, account_id, request.artifact_id, token.session_id):
                raise NotFound("artifact", request.artifact_id)
        case pb.ResolveActionRequest():
            stored = await find_action(reader, account_id, request.action_id)
            if stored.root_session_id != token.session_id:
                raise NotFound("action", request.action_id)
            if not may_answer(token, stored.action):
                raise Denied(f"this session token may not {_ANSWERS[stored.action.kind]}")
            request.resolved_by = _own_user("resolved_by", request.resolved_by, token)
        case _:
            raise Denied("this method needs an API key, not a session token")


def may_answer(token: SessionToken | None, action: pb.Action) -> bool:
    """Whether it is for this client of a chat to answer. A credential is for the backend to put."""
    if action.kind == pb.ACTION_KIND_CREDENTIAL:
        return False
    is_approval = action.kind == pb.ACTION_KIND_APPROVAL
    return (
        not token or action.kind == pb.ACTION_KIND_QUESTION or (is_approval and token.may_approve)
    )


def _own_user(field: str, given: str, token: SessionToken) -> str:
    if given not in ("", token.user):
        raise Denied(f"{field}: a session token acts only as its own user")
    return token.user


def _confine_input(request: pb.StartTurnRequest, token: SessionToken) -> None:
    for field, _ in request.ListFields():
        if field.name not in ("session_id", "request_id", "input", "if_busy", "user", "priority"):
            raise Denied(f"{field.name}: a session token may not set this")
    if any(part.HasField("artifact") for part in request.input):
        raise Denied("input: a session token must send a file's bytes, not an artifact's id")
    request.user = _own_user("user", request.user, token)
    if request.request_id:
        # The account's backend must not find an id of its own taken.
        whose = "\0".join((token.session_id, token.user, request.request_id))
        request.request_id = hashlib.sha256(whose.encode()).hexdigest()


def redacted(response: M) -> M:
    """Without instructions, costs, and anything that may quote either."""
    match response:
        case pb.Turn():
            _redact_turn(response)
        case pb.WatchEventsResponse():
            for event in response.events:
                _redact_event(event)
        case pb.ListHistoryResponse():
            said = [
                i
                for i in response.items
                if i.WhichOneof("kind") not in ("note", "compaction_summary")
            ]
            del response.items[:]
            response.items.extend(said)
            for item in response.items:
                _redact_result(item.tool_result.result)
        case pb.GetArtifactResponse():
            pass
        case _:
            _redact_turn(response.turn)  # type: ignore[attr-defined]
    return response


def _redact_turn(turn: pb.Turn) -> None:
    for name in ("usage", "charged_micros", "wait_detail", "workflow_id"):
        turn.ClearField(name)
    for action in turn.pending_actions:
        action.account_id = action.workspace = ""
    if turn.failure.code not in ("", FailureCode.INPUT_REFUSED):
        turn.failure.message = turn.failure.code.replace("_", " ")
    if turn.failure.HasField("shortfall"):
        # A page may say which kind of limit was reached, and when it resets.
        shortfall = turn.failure.shortfall
        shortfall.budget = shortfall.limit_id = shortfall.subject = ""
        shortfall.short_by = 0


def _redact_result(result: pb.ToolResult) -> None:
    if result.is_error and result.content and result.content[0].text:
        result.content[0].text = without_delegates_failure(result.content[0].text)


def _redact_event(event: pb.Event) -> None:
    match kind := event.WhichOneof("kind"):
        case "turn_changed":
            _redact_turn(event.turn_changed)
        case "context_measured" | "context_compacted":
            getattr(event, kind).Clear()
        case "tool_finished":
            _redact_result(event.tool_finished.result)
        case "action_resolved":
            event.action_resolved.ClearField("key_id")
