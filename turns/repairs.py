"""What the reconciler does to a turn that nothing else would move."""

from ..billing.settlement import estimate
from .drafts import TurnDraft
from .endings import cancel, release, supersede
from .model_calls import close_call, find_open_call


def close_orphan(turn: TurnDraft) -> None:
    """The turn's workflow has closed, so nothing else will end the turn or free its session."""
    cancel(turn, "its workflow was terminated")
    release(turn)


def settle_lapsed_call(turn: TurnDraft, call_id: str) -> None:
    if turn.session.row.open_call_id == call_id:
        supersede(turn, "attempt_lost", "lost", keep_text=False)
    elif call := find_open_call(turn, call_id):
        close_call(turn, call, "lost", estimate(call, 0))
