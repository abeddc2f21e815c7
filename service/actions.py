"""Claiming and answering a turn's pending actions."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial

from ..artifacts.store import Store
from ..contracts import limits, pb
from ..contracts.errors import Invalid, WrongState
from ..contracts.history import Part, Text
from ..contracts.turns import TurnTerms
from ..db.queries.actions import find_action
from ..db.queries.turns import read_setup
from ..rules.sizes import tool_output_bytes
from ..turns import actions, views
from ..turns.actions import Answer
from . import checks, content
from .access import Caller
from .handlers import Handlers
from .idempotency import digest_of

_DEFAULT_LEASE_SECONDS = 30
_RESOLUTIONS = {
    pb.ACTION_KIND_CALLER_TOOL: "tool_result",
    pb.ACTION_KIND_APPROVAL: "approval",
    pb.ACTION_KIND_QUESTION: "answer",
    pb.ACTION_KIND_CREDENTIAL: "approval",
}


def lease_of(request: pb.ClaimActionRequest | pb.PollActionsRequest) -> timedelta:
    checks.between("lease_seconds", request.lease_seconds, 0, limits.LEASE_SECONDS)
    return timedelta(seconds=request.lease_seconds or _DEFAULT_LEASE_SECONDS)


class Actions(Handlers):
    async def claim_action(self, request: pb.ClaimActionRequest, caller: Caller) -> pb.Action:
        checks.required(request, "action_id", "claimant")
        lease = lease_of(request)
        stored = await find_action(self.pool, caller.account_id, request.action_id)
        if stored.action.kind != pb.ACTION_KIND_CALLER_TOOL:
            raise WrongState(
                f"action {request.action_id} is not a caller's tool, so just answer it"
            )
        claim = partial(
            actions.claim, action_id=request.action_id, claimant=request.claimant, lease=lease
        )
        return await self.writer.change_turn(stored.action.turn_id, claim, caller.account_id)

    async def resolve_action(self, request: pb.ResolveActionRequest, caller: Caller) -> pb.Turn:
        checks.required(request, "action_id")
        account_id = caller.account_id
        resolved = pb.ActionResolved(resolved_by=request.resolved_by, key_id=caller.own.key_id)
        # The same answer from someone else is a repeat, and the record keeps the first name.
        request.ClearField("resolved_by")
        digest = digest_of(request)
        stored = await find_action(self.pool, account_id, request.action_id)
        if request.WhichOneof("resolution") != (wanted := _RESOLUTIONS[stored.action.kind]):
            raise Invalid(wanted, f"is required for an {pb.ActionKind.Name(stored.action.kind)}")
        if actions.is_answered(stored, digest):
            return await views.get_turn(self.pool, account_id, stored.action.turn_id)
        store = self.node.store(account_id, stored.root_session_id)
        terms = (await read_setup(self.pool, stored.action.turn_id)).terms
        answer = await prepare_answer(store, terms, stored.action, request, resolved)
        if caller.token and request.approval.reason and not request.approval.approved:
            # The model reads the reason. One that the backend sends is its own, or its staff's.
            answer = replace(answer, speaker=caller.token.user)
        resolve = partial(actions.resolve, action_id=request.action_id, answer=answer)
        return await self.writer.change_turn(stored.action.turn_id, resolve, account_id)


async def prepare_answer(
    store: Store,
    terms: TurnTerms,
    action: pb.Action,
    request: pb.ResolveActionRequest,
    resolved: pb.ActionResolved,
) -> Answer:
    """Check the request's answer, and store its content. `resolved` says who gives it."""
    digest = digest_of(request)
    if request.HasField("approval"):
        return _approval(request.approval, resolved, digest)
    parts: Sequence[Part]
    if request.HasField("answer"):
        content.check_input("answer", [pb.Part(text=request.answer)])
        if action.choices and request.answer not in action.choices:
            raise Invalid(
                "answer", f"must be one of the choices: {', '.join(action.choices)[:500]}"
            )
        parts = [Text(request.answer)]
    else:
        parts = await content.accept(store, "tool_result.content", request.tool_result.content)
    cap = tool_output_bytes(store.config.turns.tool_output_tokens, terms.models[0])
    resolved.outcome = "answered"
    speaker = resolved.resolved_by if request.HasField("answer") else ""
    result = await store.put_result(parts, cap)
    return Answer(resolved, digest, result, request.tool_result.is_error, speaker)


def _approval(approval: pb.Approval, resolved: pb.ActionResolved, digest: bytes) -> Answer:
    checks.name("approval.reason", approval.reason, limits.REASON_BYTES)
    resolved.outcome = "approved" if approval.approved else "denied"
    resolved.reason = approval.reason
    if approval.approved:
        return Answer(resolved, digest, None)
    denial = Text(f"A person denied this call: {approval.reason or 'no reason was given'}")
    return Answer(resolved, digest, (denial,), is_error=True)
