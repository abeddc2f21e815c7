"""What is stored of a turn and its session: enough for any attempt to carry on."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Literal

from .errors import FailureCode
from .models import Model
from .money import Usage


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self in (self.COMPLETED, self.FAILED, self.CANCELLED)


class WaitReason(StrEnum):
    ACTION = "action"
    BUDGET = "budget"
    CAPACITY = "capacity"
    RETRY = "retry"
    DELEGATE = "delegate"
    TIMER = "timer"
    PAUSED = "paused"


class StopReason(StrEnum):
    ANSWERED = "answered"
    EMPTY_ANSWER = "empty_answer"
    TRUNCATED = "truncated"
    REFUSED = "refused"
    STEP_LIMIT = "step_limit"
    AWAITING_INPUT = "awaiting_input"
    MAINTENANCE = "maintenance"


Priority = Literal["now", "next", "later"]
Purpose = Literal["step", "compaction", "title"]
Trigger = Literal["threshold", "overflow", "request"]


@dataclass(frozen=True, slots=True)
class Plan:
    """What is frozen when a turn is accepted, beside its agent."""

    # The agent's model, then its fallbacks.
    models: tuple[Model, ...]
    summary_model: Model | None
    title_model: Model | None
    max_steps: int
    markup_percent: Decimal
    output_schema_json: str = ""


@dataclass(frozen=True, slots=True)
class Wait:
    reason: WaitReason
    until: datetime
    # Also shown in Temporal, so it never holds a caller's or a model's text.
    detail: str


@dataclass(frozen=True, slots=True)
class End:
    state: State
    stop_reason: StopReason | None = None
    code: FailureCode | None = None
    message: str = ""
    output: str = ""

    @classmethod
    def completed(cls, reason: StopReason, output: str = "") -> "End":
        return cls(State.COMPLETED, reason, output=output)

    @classmethod
    def failed(cls, code: FailureCode, message: str) -> "End":
        return cls(State.FAILED, code=code, message=message)

    @classmethod
    def cancelled(cls, reason: str) -> "End":
        return cls(State.CANCELLED, message=reason)


@dataclass(slots=True)
class Receipt:
    """A tool call that has no result yet."""

    call_id: str
    # The place in history that is reserved for its result.
    position: int
    # The same for calls with the same name and arguments.
    digest: str
    state: Literal["new", "approved", "started", "action", "delegate", "sleep"] = "new"
    # In the last three states: the action or child turn that it waits for, and for how long.
    waits_for: str = ""
    deadline: datetime | None = None


@dataclass(frozen=True, slots=True)
class PendingInput:
    id: str
    user: str = ""
    priority: Priority = "next"
    # It made this turn, and is cancelled with it. Other input moves on to the next turn.
    own: bool = False


@dataclass(slots=True)
class Retries:
    """What has gone wrong since the last model call that succeeded."""

    failures: int = 0
    resends: int = 0
    # Replies that the provider found malformed.
    slips: int = 0
    overflows: int = 0
    # A rejection for no known cause is taken for an overflow, until a compaction has not helped.
    overflow_guess: Literal["", "open", "wrong"] = ""
    # How much of the prompt is withheld, because the provider rejected all of it.
    caution: int = 0
    summary_failures: int = 0
    summary_shrinks: int = 0
    # After a lowered output cap cut the answer off, the least cap worth another try.
    least_output_tokens: int = 0


@dataclass(slots=True)
class Progress:
    inbox: list[PendingInput] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)
    # How the turn will end, once nothing else is left to do.
    ending: End | None = None
    # What the model call in flight is for.
    calling: Purpose | None = None
    compaction: Trigger | None = None
    just_compacted: bool = False
    # A compaction was put off because its provider was failing.
    missed_summary: bool = False
    just_slept: bool = False
    steps: int = 0
    wrapping_up: bool = False
    model_index: int = 0
    retries: Retries = field(default_factory=Retries)
    backoff: Wait | None = None
    # Since when admission has been refusing it, and why.
    refused: tuple[WaitReason, datetime] | None = None
    admitted: bool = False
    lost_attempts: int = 0
    nudged: bool = False
    loosen_sampling: bool = False
    repairs: int = 0
    continuations: int = 0
    carry: str = ""
    # The position of the newest step that said something.
    last_text: int = 0
    # Digests of calls whose outcome is unknown.
    unknown_calls: list[str] = field(default_factory=list)
    # The digest of the call that failed last, and how often in a row.
    failing: tuple[str, int] = ("", 0)
    # For the model, before its next call.
    notes: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)

    @property
    def is_steered(self) -> bool:
        return any(pending.priority != "later" for pending in self.inbox)


@dataclass(slots=True)
class ContextState:
    """What a session remembers about its prompt, beside the items."""

    # The position of the newest compaction.
    start: int = 0
    # Opaque reasoning and images before this position are withheld, and so are these items.
    plain_before: int = 0
    withheld: list[int] = field(default_factory=list)
    # The last recorded route and reason of each image that may still be sent.
    routes: dict[str, str] = field(default_factory=dict)
    guided_percent: int = 0
    # The last prompt that a provider took: its model's origin, and its expected tokens.
    accepted: tuple[str, int] = ("", 0)
    has_stored_output: bool = False
    # For each MCP server, the connection that holds the session's state.
    connections: dict[str, str] = field(default_factory=dict)
    # Where there are several servers: whose tool each name is, also while that server is down.
    tool_owners: dict[str, str] = field(default_factory=dict)
