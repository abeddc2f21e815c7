"""A tool call's way to its one result."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Literal

from ..billing.settlement import CallOutcome
from ..contracts import messages, pb, telemetry
from ..contracts.history import Part, Text, ToolOutput
from ..contracts.money import TOOL_CALLS, Report, Usage
from ..contracts.progress import Losses
from ..contracts.tool_context import ToolContext
from ..db.effects import Measure
from ..db.queries import job_cancels
from ..db.rows import SessionRow, TurnRow
from ..rules.tools import after_result, pending_call, with_call
from .drafts import TurnDraft
from .model_calls import close_call, find_open_call


def context_of(turn: TurnRow, session: SessionRow, call_id: str) -> ToolContext:
    who = (turn.account_id, session.id, turn.id, session.workspace, turn.user_name)
    return ToolContext(call_id, *who, turn.progress.inbox.has_other_user)


def mark(turn: TurnDraft, call_id: str, state: Literal["approved", "deferred", "started"]) -> None:
    call = replace(pending_call(turn.tools, call_id), state=state, waits_for="", deadline=None)
    turn.tools = with_call(turn.tools, call)


def make_wait(
    turn: TurnDraft,
    call_id: str,
    state: Literal["action", "delegate", "sleep", "job"],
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
    uses: Mapping[str, int] | None = None,
) -> None:
    """Give a call its result, in the place that its step reserved, and settle any hold.

    It is charged for its `uses`, or without any, for one call that has succeeded.
    """
    call = pending_call(turn.tools, call_id)
    if call.job:
        # The call ends before its job has.
        is_unknown = True
        if call.job.cancel:
            turn.draft.write(
                job_cancels.add(context_of(turn.row, turn.session.row, call_id), call.job)
            )
    if call.hold_id and (held := find_open_call(turn, call.hold_id)):
        outcome: CallOutcome = "completed"
        if uses is None:
            outcome = "lost" if is_unknown else "failed" if is_error else outcome
            uses = {} if outcome == "failed" else {TOOL_CALLS: 1}
        close_call(turn, held, outcome, Report(Usage(), outcome == "lost", uses=uses))
    output = ToolOutput(call_id, (Text(result),) if isinstance(result, str) else result, is_error)
    tools = after_result(turn.tools, call, is_error)
    turn.progress = replace(turn.progress, tools=tools, losses=Losses())
    turn.append(output, call.position)
    turn.emit(pb.Event(tool_finished=messages.tool_finished(output)))
    ending = "unknown" if is_unknown else "error" if is_error else "completed"
    turn.draft.after_commit(Measure(telemetry.tool_calls.add, {"result": ending}))


def finish_unknown(
    turn: TurnDraft,
    call_id: str,
    result: str | tuple[Part, ...],
    uses: Mapping[str, int] | None = None,
) -> None:
    """The call may have had its effect, so an identical one will need approval, unless it is safe."""
    if not (call := pending_call(turn.tools, call_id)).idempotent:
        turn.tools = replace(turn.tools, unknown_calls=(*turn.tools.unknown_calls, call.digest))
    finish_call(turn, call_id, result, is_error=True, is_unknown=True, uses=uses)
