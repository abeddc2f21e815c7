"""A tool call's way to its one result."""

from dataclasses import replace
from datetime import timedelta
from typing import Literal

from ..billing.settlement import CallOutcome
from ..contracts import messages, pb
from ..contracts.history import Part, Text, ToolOutput
from ..contracts.money import TOOL_CALLS, Report, Usage
from ..contracts.progress import Losses
from ..rules.tools import after_result, pending_call, with_call
from .drafts import TurnDraft
from .model_calls import close_call, find_open_call


def mark(turn: TurnDraft, call_id: str, state: Literal["approved", "unpaid", "started"]) -> None:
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
    turn: TurnDraft,
    call_id: str,
    result: str | tuple[Part, ...],
    *,
    is_error: bool = False,
    is_unknown: bool = False,
) -> None:
    """Give a call its result, in the place that its step reserved, and settle any hold."""
    call = pending_call(turn.tools, call_id)
    if call.hold_id and (held := find_open_call(turn, call.hold_id)):
        outcome: CallOutcome = "lost" if is_unknown else "failed" if is_error else "completed"
        uses = {} if outcome == "failed" else {TOOL_CALLS: 1}
        close_call(turn, held, outcome, Report(Usage(), is_unknown, uses=uses))
    output = ToolOutput(call_id, (Text(result),) if isinstance(result, str) else result, is_error)
    tools = after_result(turn.tools, call, is_error)
    turn.progress = replace(turn.progress, tools=tools, losses=Losses())
    turn.append(output, call.position)
    turn.emit(pb.Event(tool_finished=messages.tool_finished(output)))


def finish_unknown(turn: TurnDraft, call_id: str, explanation: str) -> None:
    """The call may have had its effect, so an identical one will need approval, unless it is safe."""
    if not (call := pending_call(turn.tools, call_id)).idempotent:
        turn.tools = replace(turn.tools, unknown_calls=(*turn.tools.unknown_calls, call.digest))
    finish_call(turn, call_id, explanation, is_error=True, is_unknown=True)
