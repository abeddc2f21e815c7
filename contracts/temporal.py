"""What crosses Temporal: names, ids, counters and short reasons."""

from dataclasses import dataclass
from typing import Literal

from temporalio.common import SearchAttributeKey

TURN_WORKFLOW = "Turn"
SWEEP_WORKFLOW = "Sweep"
FIRING_WORKFLOW = "Firing"
WAKE_SIGNAL = "wake"
ATTEMPT_ACTIVITY = "run_attempt"
CANCEL_ACTIVITY = "cancel_turn"
SWEEP_ACTIVITY = "sweep"
FIRE_ACTIVITY = "fire_schedule"
# Workers notice a lost peer. Temporal's heartbeat timeout is the backstop, of this many attempt
# timeouts: long enough for an attempt to outlive a minute's outage of Temporal itself.
BACKSTOP_TIMEOUTS = 15

ACCOUNT = SearchAttributeKey.for_keyword("TurngateAccount")
SESSION = SearchAttributeKey.for_keyword("TurngateSession")
ROOT_TURN = SearchAttributeKey.for_keyword("TurngateRootTurn")
MODEL = SearchAttributeKey.for_keyword("TurngateModel")
WAIT_REASON = SearchAttributeKey.for_keyword("TurngateWaitReason")
SEARCH_ATTRIBUTES = (ACCOUNT, SESSION, ROOT_TURN, MODEL, WAIT_REASON)
# Temporal sets this on the workflows that its schedules start.
SCHEDULED_TIME = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")


def workflow_id(turn_id: str) -> str:
    return f"turn/{turn_id}"


@dataclass(frozen=True)
class TurnArgs:
    turn_id: str
    attempt_timeout_seconds: float
    # Attempts made by earlier runs of this workflow.
    attempts: int = 0


Fault = Literal["", "timeout", "error"]


@dataclass(frozen=True)
class AttemptArgs:
    turn_id: str
    number: int
    # What became of the last attempt, if it gave no outcome.
    fault: Fault = ""
    cancel_requested: bool = False


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended. `again` and `outage` ask for another, at once or after a backoff."""

    kind: Literal["completed", "failed", "cancelled", "waiting", "again", "outage"]
    # A stop reason, a failure code, a wait reason or a few words.
    reason: str = ""
    detail: str = ""
    # When waiting: for how long at most, and the last wake that the attempt has seen.
    seconds: float = 0
    wake: int = 0


@dataclass(frozen=True)
class FiringArgs:
    schedule_id: str
    # When Temporal meant it to fire, in ISO 8601.
    time: str
