"""What follows from the `before_turn` hooks' verdict on an input."""

from dataclasses import replace

from ..contracts import pb
from ..contracts.errors import FailureCode
from ..contracts.turns import End
from ..db.queries import turns
from .drafts import TurnDraft

_GO_ON = "A message that interrupted you was withdrawn. Go on."


def allow(turn: TurnDraft, input_id: str) -> None:
    pending = (replace(p, is_checked=True) if p.id == input_id else p for p in turn.inbox.pending)
    turn.inbox = replace(turn.inbox, pending=tuple(pending))


def refuse(turn: TurnDraft, input_id: str, reason: str) -> None:
    """The input is deleted. The turn goes on, unless it has nothing else to answer."""
    refused = next((pending for pending in turn.inbox.pending if pending.id == input_id), None)
    if not refused:
        return
    turn.inbox = replace(turn.inbox, pending=tuple(p for p in turn.inbox.pending if p != refused))
    turn.draft.write(turns.delete_inputs(turn.session.id, [input_id]))
    turn.emit(pb.Event(input_refused=pb.InputRefused(input_id=input_id, reason=reason)))
    has_begun = turn.inbox.has_taken or turn.steps.count or turn.progress.ending
    if not (has_begun or turn.inbox.is_steered):
        turn.progress = replace(turn.progress, ending=End.failed(FailureCode.INPUT_REFUSED, reason))
    elif refused.priority == "now":
        # It may have cut a reply short, and vendors refuse a prompt that ends in the model's own words.
        turn.steps = replace(turn.steps, guidance=(*turn.steps.guidance, _GO_ON))
