"""TurnService: claiming and answering a turn's pending actions."""

from collections.abc import Sequence
from datetime import timedelta

from ..contracts import limits, pb
from ..contracts.errors import Invalid, WrongState
from ..contracts.history import Part, Text
from ..db import actions, turn_view
from ..db.actions import Answer, StoredAction
from ..db.queue import read_frozen
from ..rules.sizes import tool_output_bytes
from . import checks, content
from .access import Caller, digest_of
from .backend import Backend

_DEFAULT_LEASE_SECONDS = 30
_RESOLUTIONS = {
    pb.ACTION_KIND_CALLER_TOOL: "tool_result",
    pb.ACTION_KIND_APPROVAL: "approval",
    pb.ACTION_KIND_QUESTION: "answer",
}


class Actions:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._database = backend.database

    async def claim_action(
        self, request: pb.ClaimActionRequest, caller: Caller
    ) -> pb.ClaimActionResponse:
        checks.required(request, "action_id", "claimant")
        checks.between("lease_seconds", request.lease_seconds, 0, limits.LEASE_SECONDS)
        lease = timedelta(seconds=request.lease_seconds or _DEFAULT_LEASE_SECONDS)
        stored = await actions.find_action(self._backend.pool, caller.account_id, request.action_id)
        if stored.action.kind != pb.ACTION_KIND_CALLER_TOOL:
            raise WrongState(
                f"action {request.action_id} is not a caller's tool, so just answer it"
            )
        action = await actions.claim_action(
            self._database, caller.account_id, stored.action, request.claimant, lease
        )
        return pb.ClaimActionResponse(action=action)

    async def resolve_action(
        self, request: pb.ResolveActionRequest, caller: Caller
    ) -> pb.ResolveActionResponse:
        checks.required(request, "action_id")
        account_id = caller.account_id
        resolved = pb.ActionResolved(resolved_by=request.resolved_by, key_id=caller.own.key_id)
        # The same answer from someone else is a repeat, and the record keeps the first name.
        request.ClearField("resolved_by")
        digest = digest_of(request)
        stored = await actions.find_action(self._backend.pool, account_id, request.action_id)
        if request.WhichOneof("resolution") != (wanted := _RESOLUTIONS[stored.action.kind]):
            raise Invalid(wanted, f"is required for an {pb.ActionKind.Name(stored.action.kind)}")
        if stored.is_answered(digest):
            turn = await turn_view.get_turn(self._backend.pool, account_id, stored.action.turn_id)
            return pb.ResolveActionResponse(turn=turn)
        if request.HasField("approval"):
            answer = _decision(request.approval, resolved)
        else:
            resolved.outcome = "answered"
            result = await self._result(request, stored, account_id)
            answer = Answer(resolved, result, request.tool_result.is_error)
        turn = await actions.resolve_action(
            self._database, account_id, stored.action, digest, answer
        )
        return pb.ResolveActionResponse(turn=turn)

    async def _result(
        self, request: pb.ResolveActionRequest, stored: StoredAction, account_id: str
    ) -> tuple[Part, ...]:
        store = self._backend.store(account_id, stored.root_session_id)
        parts: Sequence[Part]
        if request.HasField("answer"):
            content.check_input("answer", [pb.Part(text=request.answer)])
            if (choices := stored.action.choices) and request.answer not in choices:
                raise Invalid("answer", f"must be one of the choices: {', '.join(choices)[:500]}")
            parts = [Text(request.answer)]
        else:
            parts = await content.accept(store, "tool_result.content", request.tool_result.content)
        plan = (await read_frozen(self._backend.pool, stored.action.turn_id)).plan
        cap = tool_output_bytes(self._backend.config.turns.tool_output_tokens, plan.models[0])
        return await store.put_result(parts, cap)


def _decision(approval: pb.Approval, resolved: pb.ActionResolved) -> Answer:
    checks.name("approval.reason", approval.reason, limits.REASON_BYTES)
    resolved.outcome = "approved" if approval.approved else "denied"
    resolved.reason = approval.reason
    if approval.approved:
        return Answer(resolved, None)
    denial = Text(f"A person denied this call: {approval.reason or 'no reason was given'}")
    return Answer(resolved, (denial,), is_error=True)
