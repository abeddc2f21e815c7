"""Actions: tool calls that wait for a caller, who may claim them and answers them."""

import copy
from dataclasses import dataclass
from datetime import UTC, timedelta

from ..contracts import messages, pb
from ..contracts.errors import AlreadyExists, Claimed, WrongState
from ..contracts.history import Call, Part
from ..contracts.progress import PendingCall
from ..db.effects import Notify
from ..db.notifications import ATTEMPTS
from ..db.queries import actions
from ..db.queries.actions import StoredAction
from ..rules.tools import OUTCOME_UNKNOWN, pending_call
from .drafts import TurnDraft
from .notices import add_notice
from .tool_calls import finish_call, finish_unknown, make_wait, mark

# The stored state of an action that got no answer, by its outcome.
_STATES = {"expired": "expired", "lapsed": "expired", "closed": "closed"}
_WHY_NOT_OPEN = {
    "resolved": "has been answered",
    "expired": "has expired, or the claim on it has lapsed",
    "closed": "was closed when its turn ended",
}


@dataclass(frozen=True, slots=True)
class Answer:
    # Its outcome, and who gave it.
    resolved: pb.ActionResolved
    # The same for a repeat of this answer.
    digest: bytes
    # None lets the call run.
    result: tuple[Part, ...] | None
    is_error: bool = False


def approvals_key(turn_id: str) -> str:
    """The notification that tells a running attempt of an approval."""
    return f"{turn_id}/approved"


def open_action(turn: TurnDraft, call: Call, asked: pb.Action, seconds: float) -> None:
    """Make a call wait for the caller. `asked` has the action's kind, and any prompt and choices."""
    action = pb.Action(id=turn.draft.new_id("act"), turn_id=turn.id, call=messages.tool_call(call))
    action.MergeFrom(asked)
    action.expire_time.FromDatetime(turn.now + timedelta(seconds=seconds))
    make_wait(turn, call.id, "action", seconds, action.id)
    turn.draft.write(actions.insert(turn.row, action))
    turn.draft.actions[action.id] = action
    _add_notice(turn, "action_pending", action, expire_time=action.expire_time.ToJsonString())
    _count_actions(turn, +1)


def close_action(
    turn: TurnDraft, call: PendingCall, outcome: pb.ActionResolved, digest: bytes | None = None
) -> bool:
    """`outcome` says how it ended, and by whose hand. Returns whether it had been claimed."""
    draft, was_claimed = turn.draft, False
    if not (action := draft.actions.get(call.waits_for)):
        stored = draft.read(actions.open_of_turn, turn.row.root_turn_id, turn.id)[call.waits_for]
        action, was_claimed = stored.action, stored.was_claimed
    draft.write(actions.close(action.id, _STATES.get(outcome.outcome, "resolved"), digest))
    draft.actions[action.id] = None
    resolved = pb.ActionResolved(action_id=action.id, kind=action.kind, call_id=call.call_id)
    resolved.MergeFrom(outcome)
    turn.emit(pb.Event(action_resolved=resolved))
    by = {"resolved_by": outcome.resolved_by, "key_id": outcome.key_id}
    _add_notice(turn, "action_resolved", action, outcome=outcome.outcome, **by)
    _count_actions(turn, -1)
    return was_claimed


def _add_notice(turn: TurnDraft, kind: str, action: pb.Action, **data: object) -> None:
    word = pb.ActionKind.Name(action.kind).removeprefix("ACTION_KIND_").lower()
    add_notice(turn, kind, action_id=action.id, action_kind=word, **data)


def _count_actions(turn: TurnDraft, change: int) -> None:
    """A delegate's actions also show on the turn that the caller started."""
    for shown_on in map(turn.draft.turn, dict.fromkeys((turn.id, turn.row.root_turn_id))):
        shown_on.row = shown_on.row._replace(open_actions=shown_on.row.open_actions + change)
        shown_on.announce()


def is_answered(stored: StoredAction, digest: bytes) -> bool:
    """Whether the action already has this answer. Refuses if it can take none."""
    if stored.state == "resolved" and stored.answer_digest != digest:
        raise AlreadyExists(f"action {stored.action.id} already has a different answer")
    if stored.state not in ("open", "resolved"):
        raise WrongState(f"action {stored.action.id} {_WHY_NOT_OPEN[stored.state]}")
    return stored.state == "resolved"


def _require_open(turn: TurnDraft, stored: StoredAction) -> PendingCall:
    if stored.state != "open":
        raise WrongState(f"action {stored.action.id} {_WHY_NOT_OPEN[stored.state]}")
    if stored.action.expire_time.ToDatetime(UTC) <= turn.now:
        raise WrongState(f"action {stored.action.id} has expired")
    return pending_call(turn.tools, stored.action.call.id)


def resolve(turn: TurnDraft, action_id: str, answer: Answer) -> pb.Turn:
    give_answer(turn, action_id, answer)
    return turn.message()


def give_answer(turn: TurnDraft, action_id: str, answer: Answer) -> None:
    stored = turn.draft.read(actions.find_action, turn.row.account_id, action_id)
    if not is_answered(stored, answer.digest):
        call = _require_open(turn, stored)
        close_action(turn, call, answer.resolved, answer.digest)
        if answer.result is None:
            mark(turn, call.call_id, "approved")
            turn.draft.after_commit(Notify(ATTEMPTS, approvals_key(turn.id)))
        else:
            finish_call(turn, call.call_id, answer.result, is_error=answer.is_error)
        turn.wake()


def claim(turn: TurnDraft, action_id: str, claimant: str, lease: timedelta) -> pb.Action:
    """Give the claimant the sole right to run the call, or renew that right."""
    stored = turn.draft.read(actions.find_action, turn.row.account_id, action_id)
    call, action = _require_open(turn, stored), copy.copy(stored.action)
    may_take_over = _has_lapsed(turn, action) and call.idempotent
    if action.claimant not in ("", claimant) and not may_take_over:
        raise Claimed(f"action {action.id} is claimed by {action.claimant!r}")
    turn.draft.write(
        actions.set_claim(action.id, claimant=claimant, claim_expire_time=turn.now + lease)
    )
    action.claimant = claimant
    action.claim_expire_time.FromDatetime(turn.now + lease)
    return action


def _has_lapsed(turn: TurnDraft, action: pb.Action) -> bool:
    return bool(action.claimant) and action.claim_expire_time.ToDatetime(UTC) <= turn.now


def end_lapsed_claim(turn: TurnDraft, action_id: str) -> None:
    """Its claimant is taken to have died while it ran the call."""
    stored = turn.draft.read(actions.find_action, turn.row.account_id, action_id)
    if stored.state != "open" or not _has_lapsed(turn, stored.action):
        return
    if (call := pending_call(turn.tools, stored.action.call.id)).idempotent:
        # The last claimant's name stays in the row, to show that the call may have run.
        turn.draft.write(actions.set_claim(action_id, claim_expire_time=None))
        unclaimed = turn.draft.actions[action_id] = copy.copy(stored.action)
        unclaimed.ClearField("claimant")
        unclaimed.ClearField("claim_expire_time")
        # The event that this emits tells those who follow the turn to try again.
        _count_actions(turn, 0)
    else:
        close_action(
            turn, call, pb.ActionResolved(outcome="lapsed", resolved_by=stored.action.claimant)
        )
        finish_unknown(turn, call.call_id, f"Its caller went silent. {OUTCOME_UNKNOWN}")
        turn.wake()
