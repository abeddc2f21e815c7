"""Whose doing it was that a worker was lost.

A worker dies with the turns of many accounts on it, and only the account that killed it may pay
with a failed turn. Where the evidence does not single one out, the suspects wait for random and
growing times, so that the culprit soon runs without the others.
"""

from collections.abc import Sequence
from datetime import timedelta

from ..contracts.turns import Progress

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
        if any(receipt.state == "started" for receipt in progress.receipts)
    }
    return sorted(in_tools or {account_id for account_id, _ in running})


def delay(interruptions: int, jitter: float) -> timedelta:
    """For one of several suspects. A first or second loss may be chance, and costs no time."""
    longest = min(2.0 ** (interruptions - 1), _LONGEST_DELAY_SECONDS) if interruptions > 2 else 0
    return timedelta(seconds=longest * jitter)
