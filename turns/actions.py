"""Actions: what a turn waits for from its caller, who may claim them and answers them."""

import copy
from dataclasses import dataclass, replace
from datetime import UTC, timedelta

from ..contracts import messages, pb
from ..contracts.errors import AlreadyExists, Claimed, WrongState
from ..contracts.history import Call, Part
from ..db.effects import Notify
from ..db.notifications import ATTEMPTS, EVENTS
from ..db.queries import actions
from ..db.queries.actions import StoredAction
from ..rules.tools import OUTCOME_UNKNOWN, pending_call, with_call
from .drafts import TurnDraft
from .notices import add_notice
from .tool_calls import finish_call, finish_unknown, make_wait, mark

# The stored state of an action that got no answer, by its outcome.
_STATES = {"expired": "expired", "lapsed": "expired", "closed": "closed"}
_DECLINED = {"denied": "connecting it was declined", "expired": "nobody connected it in time"}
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
    # The user whose own words it has, if any.
    speaker: str = ""


def approvals_key(turn_id: str) -> str:
    """The notification that tells a running attempt of an approval."""
    return f"{turn_id}/approved"


def tool_calls_key(account_id: str) -> str:
    """The notification that tells an account's polls of a call that can be claimed."""
    return f"{account_id}/calls"


def open_action(
    turn: TurnDraft, call: Call | None, asked: pb.Action, seconds: float, topic: str | None = None
) -> None:
    """Make a call, or else the whole turn, wait for the caller.

    `asked` has the action's kind, and any prompt and choices. It can be found by its `topic`.
    """
    row, deadline = turn.row, turn.now + timedelta(seconds=seconds)
    action = pb.Action(
        id=turn.draft.new_id("act"),
        turn_id=turn.id,
        account_id=row.account_id,
        session_id=row.session_id,
        workspace=turn.session.row.workspace,
        user=row.user_name,
        has_other_user=turn.inbox.has_other_user,
        call=messages.tool_call(call) if call else None,
    )
    action.MergeFrom(asked)
    action.expire_time.FromDatetime(deadline)
    if call:
        make_wait(turn, call.id, "action", seconds, action.id)
    else:
        waits = {**turn.credentials.asked, action.id: deadline}
        turn.credentials = replace(turn.credentials, asked=waits)
    turn.draft.write(actions.insert(row, action, topic))
    turn.draft.actions[action.id] = action
    _add_notice(turn, "action_pending", action, expire_time=action.expire_time.ToJsonString())
    _count_actions(turn, +1)


def open_caller_tool(turn: TurnDraft, call: Call, seconds: float, *, idempotent: bool) -> None:
    topic = None if turn.progress.needs.is_response else call.name
    open_action(turn, call, pb.Action(kind=pb.ACTION_KIND_CALLER_TOOL), seconds, topic)
    waiting = replace(pending_call(turn.tools, call.id), idempotent=idempotent)
    turn.tools = with_call(turn.tools, waiting)
    if topic:
        _tell_polls(turn)


def _tell_polls(turn: TurnDraft) -> None:
    turn.draft.after_commit(Notify(EVENTS, tool_calls_key(turn.row.account_id)))


def _own(turn: TurnDraft, action_id: str) -> tuple[pb.Action, bool]:
    """An open action of the turn's, and whether it has ever been claimed."""
    if action := turn.draft.actions.get(action_id):
        return action, False
    stored = turn.draft.read(actions.open_of_turn, turn.row.root_turn_id, turn.id)[action_id]
    return stored.action, stored.was_claimed


def close_action(
    turn: TurnDraft, action_id: str, outcome: pb.ActionResolved, digest: bytes | None = None
) -> bool:
    """`outcome` says how it ended, and by whose hand. Returns whether it had been claimed."""
    draft, (action, was_claimed) = turn.draft, _own(turn, action_id)
    if action_id in (asked := turn.credentials.asked):
        left = {other: deadline for other, deadline in asked.items() if other != action_id}
        turn.credentials = replace(turn.credentials, asked=left)
    if action.credential_name and outcome.outcome in _DECLINED:
        why = ": ".join(filter(None, (_DECLINED[outcome.outcome], outcome.reason)))
        declined = {**turn.credentials.declined, action.credential_name: why}
        turn.credentials = replace(turn.credentials, declined=declined)
    draft.write(actions.close(action.id, _STATES.get(outcome.outcome, "resolved"), digest))
    draft.actions[action.id] = None
    resolved = pb.ActionResolved(action_id=action.id, kind=action.kind, call_id=action.call.id)
    resolved.MergeFrom(outcome)
    turn.emit(pb.Event(action_resolved=resolved))
    by = {"resolved_by": outcome.resolved_by, "key_id": outcome.key_id}
    _add_notice(turn, "action_resolved", action, outcome=outcome.outcome, **by)
    _count_actions(turn, -1)
    return was_claimed


def _add_notice(turn: TurnDraft, kind: str, action: pb.Action, **data: object) -> None:
    word = pb.ActionKind.Name(action.kind).removeprefix("ACTION_KIND_").lower()
    named = {"credential": action.credential_name} if action.credential_name else {}
    add_notice(turn, kind, action_id=action.id, action_kind=word, **named, **data)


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


def _require_open(turn: TurnDraft, stored: StoredAction) -> None:
    if stored.state != "open":
        raise WrongState(f"action {stored.action.id} {_WHY_NOT_OPEN[stored.state]}")
    if stored.action.expire_time.ToDatetime(UTC) <= turn.now:
        raise WrongState(f"action {stored.action.id} has expired")


def resolve(turn: TurnDraft, action_id: str, answer: Answer) -> pb.Turn:
    give_answer(turn, action_id, answer)
    return turn.message()


def give_answer(turn: TurnDraft, action_id: str, answer: Answer) -> None:
    stored = turn.draft.read(actions.find_action, turn.row.account_id, action_id)
    if is_answered(stored, answer.digest):
        return
    _require_open(turn, stored)
    for action in _answered_together(turn, stored.action):
        close_action(turn, action.id, answer.resolved, answer.digest)
        if action.call.id and (answer.result is None or action.credential_name):
            # If its credential was declined, the attempt tells the model so.
            mark(turn, action.call.id, "approved")
            turn.draft.after_commit(Notify(ATTEMPTS, approvals_key(turn.id)))
        elif action.call.id and answer.result is not None:
            finish_call(turn, action.call.id, answer.result, is_error=answer.is_error)
    if answer.speaker not in ("", turn.row.user_name):
        _note_other_user(turn)
    turn.wake()


def _answered_together(turn: TurnDraft, action: pb.Action) -> list[pb.Action]:
    """Several calls may wait for one credential."""
    if not action.credential_name:
        return [action]
    own = turn.draft.read(actions.open_of_turn, turn.row.root_turn_id, turn.id).values()
    return [each.action for each in own if each.action.credential_name == action.credential_name]


def _note_other_user(turn: TurnDraft) -> None:
    """Their words reach a delegate's parents too, in its reply."""
    turn.inbox = replace(turn.inbox, has_other_user=True)
    if turn.row.parent_turn_id:
        _note_other_user(turn.draft.turn(turn.row.parent_turn_id))


def claim(turn: TurnDraft, action_id: str, claimant: str, lease: timedelta) -> pb.Action:
    """Give the claimant the sole right to run the call, or renew that right."""
    stored = turn.draft.read(actions.find_action, turn.row.account_id, action_id)
    _require_open(turn, stored)
    call, action = pending_call(turn.tools, stored.action.call.id), stored.action
    may_take_over = _has_lapsed(turn, action) and call.idempotent
    if action.claimant not in ("", claimant) and not may_take_over:
        raise Claimed(f"action {action.id} is claimed by {action.claimant!r}")
    return _set_claim(turn, action, claimant, lease)


def _set_claim(
    turn: TurnDraft, before: pb.Action, claimant: str, lease: timedelta, **more: object
) -> pb.Action:
    action, until = copy.copy(before), turn.now + lease
    turn.draft.write(
        actions.set_claim(action.id, claimant=claimant, claim_expire_time=until, **more)
    )
    action.claimant = claimant
    action.claim_expire_time.FromDatetime(until)
    return action


def claim_for_poll(
    turn: TurnDraft, action_id: str, claimant: str, lease: timedelta, poll_id: str | None
) -> StoredAction:
    """Unlike `claim`, it never renews: two polls may share a claimant's name, but not a call."""
    stored = turn.draft.read(actions.find_action, turn.row.account_id, action_id)
    _require_open(turn, stored)
    if stored.action.claimant:
        raise Claimed(f"action {action_id} is claimed by {stored.action.claimant!r}")
    return replace(stored, action=_set_claim(turn, stored.action, claimant, lease, poll_id=poll_id))


def renew_for_poll(
    turn: TurnDraft, action_id: str, claimant: str, lease: timedelta, poll_id: str
) -> pb.Action:
    """For a repeat of the poll that claimed it."""
    held = turn.draft.read(actions.of_poll, turn.row.account_id, poll_id, claimant)
    if (action_id, turn.id) not in held:
        raise Claimed(f"action {action_id} is no longer this poll's")
    return claim(turn, action_id, claimant, lease)


def release(turn: TurnDraft, claimed: StoredAction) -> None:
    """Undo `claim_for_poll`, whose caller never heard of it, unless a repeat of the poll has since."""
    now = turn.draft.read(actions.find_action, turn.row.account_id, claimed.action.id)
    if now.state == "open" and now.action == claimed.action:
        _offer_again(turn, now.action, may_have_run=claimed.was_claimed)


def _offer_again(turn: TurnDraft, action: pb.Action, *, may_have_run: bool) -> None:
    # A claimant's name stays in the row to show that the call may have run.
    name = action.claimant if may_have_run else ""
    turn.draft.write(
        actions.set_claim(action.id, claimant=name, claim_expire_time=None, poll_id=None)
    )
    unclaimed = turn.draft.actions[action.id] = copy.copy(action)
    unclaimed.ClearField("claimant")
    unclaimed.ClearField("claim_expire_time")
    # The event that this emits tells those who follow the turn to try again.
    _count_actions(turn, 0)
    _tell_polls(turn)


def _has_lapsed(turn: TurnDraft, action: pb.Action) -> bool:
    return bool(action.claimant) and action.claim_expire_time.ToDatetime(UTC) <= turn.now


def end_lapsed_claim(turn: TurnDraft, action_id: str) -> None:
    """Its claimant is taken to have died while it ran the call."""
    stored = turn.draft.read(actions.find_action, turn.row.account_id, action_id)
    if stored.state != "open" or not _has_lapsed(turn, stored.action):
        return
    if (call := pending_call(turn.tools, stored.action.call.id)).idempotent:
        _offer_again(turn, stored.action, may_have_run=True)
    else:
        lapsed = pb.ActionResolved(outcome="lapsed", resolved_by=stored.action.claimant)
        close_action(turn, action_id, lapsed)
        finish_unknown(turn, call.call_id, f"Its caller went silent. {OUTCOME_UNKNOWN}")
        turn.wake()
