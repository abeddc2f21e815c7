"""A turn's events, with the text that they add up to."""

from dataclasses import dataclass

from ..contracts import pb


class TurnFailed(Exception):
    """The turn ended without the answer that was asked for.

    `turn` is the ended turn. `shortfall` is set if it failed for lack of budget.
    """

    def __init__(self, turn: pb.Turn) -> None:
        if turn.failure.code:
            why = f"{turn.failure.code}: {turn.failure.message}"
        elif turn.state == pb.TURN_STATE_CANCELLED:
            why = f"cancelled: {turn.cancel_reason}" if turn.cancel_reason else "cancelled"
        else:
            why = pb.StopReason.Name(turn.stop_reason)
        super().__init__(why)
        self.turn = turn
        self.shortfall = turn.failure.shortfall if turn.failure.HasField("shortfall") else None


class Transcript:
    """What a turn has said so far, without what it has taken back."""

    def __init__(self) -> None:
        # By model call, then by message.
        self._calls: dict[str, dict[str, list[str]]] = {}

    def apply(self, event: pb.Event) -> "Update":
        delta, retracted = event.text_delta.text, ""
        if delta:
            messages = self._calls.setdefault(event.text_delta.model_call_id, {})
            messages.setdefault(event.text_delta.message_id, []).append(delta)
        elif event.HasField("output_discarded"):
            dropped = self._calls.pop(event.output_discarded.model_call_id, {})
            retracted = "".join(piece for pieces in dropped.values() for piece in pieces)
        elif event.HasField("message_completed"):
            message = event.message_completed
            pieces = self._calls.setdefault(message.model_call_id, {}).setdefault(
                message.message_id, []
            )
            # Its deltas may have been pruned.
            whole, seen = "".join(part.text for part in message.content), "".join(pieces)
            delta = "" if seen else whole
            pieces[:] = [whole]
        return Update(event, delta, retracted, self)

    @property
    def text(self) -> str:
        messages = ("".join(pieces) for call in self._calls.values() for pieces in call.values())
        return "\n\n".join(filter(None, messages))


@dataclass(frozen=True, slots=True)
class Update:
    """One event of a turn, with what it does to the text that you show."""

    event: pb.Event
    """The event itself."""
    delta: str
    """New text to show."""
    retracted: str
    """Text at the end of what was shown, which is now void because its model call is made again."""
    _transcript: Transcript

    @property
    def text(self) -> str:
        """All that the turn has said so far."""
        return self._transcript.text
