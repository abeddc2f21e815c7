"""Whose doing it was that a worker was lost.

A worker dies with the turns of many accounts on it, and only the account that killed it may pay
with a failed turn. Where the evidence does not single one out, the suspects wait for random and
growing times, so that the culprit soon runs without the others.
"""

from collections.abc import Sequence
from datetime import timedelta

from ..contracts.errors import FailureCode
from ..contracts.progress import Losses, Progress
from ..contracts.temporal import Fault
from ..contracts.turns import End

# A turn fails after this many attempts in a row that it was to blame for, or that crashed.
MAX_LOST_ATTEMPTS = 5
# This ends a turn that kills its workers in some other way than by a tool, and is never singled out.
MAX_INTERRUPTIONS = 50
_LONGEST_DELAY_SECONDS = 120


def suspects(running: Sequence[tuple[str, Progress]]) -> list[str]:
    """Given the account and progress of each turn on the worker: the accounts that may be to blame."""
    in_tools = {
        account_id
        for account_id, progress in running
        if any(call.state == "started" for call in progress.tools.pending)
    }
    return sorted(in_tools or {account_id for account_id, _ in running})


def delay(interruptions: int, jitter: float) -> timedelta:
    """For one of several suspects. A first or second loss may be chance, and costs no time."""
    longest = min(2.0 ** (interruptions - 1), _LONGEST_DELAY_SECONDS) if interruptions > 2 else 0
    return timedelta(seconds=longest * jitter)


def ending(losses: Losses, fault: Fault) -> End | None:
    """How the turn fails, if it has lost too many attempts in a row."""
    if losses.lost_attempts >= MAX_LOST_ATTEMPTS:
        count = losses.lost_attempts
    elif losses.interruptions >= MAX_INTERRUPTIONS:
        count = losses.interruptions
    else:
        return None
    code = FailureCode.INTERNAL_ERROR if fault == "error" else FailureCode.WORKERS_LOST
    what = "crashed; the workers' logs say why" if fault == "error" else "lost their workers"
    return End.failed(code, f"{count} attempts in a row {what}")
