"""A call's wait for the job that it has started. If the call ends first, `finish_call` cancels the job."""

from dataclasses import replace

from ..contracts.progress import Losses, StartedJob
from ..rules.tools import OUTCOME_UNKNOWN, pending_call, with_call
from .drafts import TurnDraft
from .tool_calls import finish_unknown, make_wait

# A job's age is this many times the wait for its next poll, up to the longest wait.
_SLOWING = 10
_LONGEST_WAIT_SECONDS = 60


def wait_for_job(turn: TurnDraft, call_id: str, job: StartedJob) -> None:
    call = pending_call(turn.tools, call_id)
    start_time = (call.job and call.job.start_time) or turn.now
    turn.tools = with_call(turn.tools, replace(call, job=replace(job, start_time=start_time)))
    turn.losses = Losses()
    if (age := (turn.now - start_time).total_seconds()) >= job.timeout_seconds:
        late = f"Its job did not end within {job.timeout_seconds:g} s, and was given up."
        finish_unknown(turn, call_id, f"{late} {OUTCOME_UNKNOWN}")
    else:
        seconds = max(job.poll_seconds, min(age / _SLOWING, _LONGEST_WAIT_SECONDS))
        make_wait(turn, call_id, "job", min(seconds, job.timeout_seconds - age))


def end_job(turn: TurnDraft, call_id: str) -> None:
    """It has ended by itself, so there is nothing to cancel."""
    turn.tools = with_call(turn.tools, replace(pending_call(turn.tools, call_id), job=None))
