"""A tool call's way to its one result."""

from dataclasses import replace
from datetime import timedelta
from typing import Literal

from ..contracts import messages, pb
from ..contracts.history import Part, Text, ToolOutput
from ..contracts.progress import Losses
from ..rules.tools import after_result, pending_call, with_call
from .drafts import TurnDraft


def mark(turn: TurnDraft, call_id: str, state: Literal["approved", "started"]) -> None:
    call = replace(pending_call(turn.tools, call_id), state=state, waits_for="", deadline=None)
    turn.tools = with_call(turn.tools, call)


def make_wait(
    turn: TurnDraft,
    call_id: str,
    state: Literal["action", "delegate", "sleep"],
    seconds: float,
    waits_for: str = "",
) -> None:
    """The turn parks once all of its calls wait. `advance` ends each wait at its deadline."""
    deadline = turn.now + timedelta(seconds=seconds)
    call = pending_call(turn.tools, call_id)
    call = replace(call, state=state, waits_for=waits_for, deadline=deadline)
    turn.tools = with_call(turn.tools, call)


def finish_call(
    turn: TurnDraft, call_id: str, result: str | tuple[Part, ...], *, is_error: bool = False
) -> None:
    """Give a call its result, in the place that its step reserved."""
    call = pending_call(turn.tools, call_id)
    output = ToolOutput(call_id, (Text(result),) if isinstance(result, str) else result, is_error)
    tools = after_result(turn.tools, call, is_error)
    turn.progress = replace(turn.progress, tools=tools, losses=Losses())
    turn.append(output, call.position)
    turn.emit(pb.Event(tool_finished=messages.tool_finished(output)))


def finish_unknown(turn: TurnDraft, call_id: str, explanation: str) -> None:
    """The call may have had its effect, so an identical one will need approval, unless it is safe."""
    if not (call := pending_call(turn.tools, call_id)).idempotent:
        turn.tools = replace(turn.tools, unknown_calls=(*turn.tools.unknown_calls, call.digest))
    finish_call(turn, call_id, explanation, is_error=True)
