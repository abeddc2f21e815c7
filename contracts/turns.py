"""A turn's states, what it is accepted with, and the ways in which it waits and ends."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Literal

from . import pb
from .errors import FailureCode
from .models import Model
from .money import Rates, Shortfall, Tariff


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
    JOB = "job"


class StopReason(StrEnum):
    ANSWERED = "answered"
    EMPTY_ANSWER = "empty_answer"
    TRUNCATED = "truncated"
    REFUSED = "refused"
    STEP_LIMIT = "step_limit"
    AWAITING_INPUT = "awaiting_input"
    MAINTENANCE = "maintenance"


Priority = Literal["now", "next", "later"]
Purpose = Literal["step", "compaction", "title", "tool"]
Trigger = Literal["threshold", "overflow", "request"]


@dataclass(frozen=True, slots=True)
class TurnTerms:
    """The models, prices and step limit that a turn was accepted with. Stored in `turns.plan`."""

    # The agent's model, then its fallbacks.
    models: tuple[Model, ...]
    summary_model: Model | None
    title_model: Model | None
    max_steps: int
    markup_percent: Decimal
    output_schema_json: str = ""
    # For the first step: `none`, `required`, a tool's name, or empty to leave it to the model.
    tool_choice: str = ""
    # Of the stored agent, if the turn runs one. A delegate's calls are billed under its parent's name.
    agent_name: str = ""
    agent_version: int = 0
    # Of a step's tool calls, only the first is kept.
    one_call_per_step: bool = False
    # Without compaction, a context that has outgrown the window fails the turn.
    may_compact: bool = True
    # The providers for which the account had keys of its own. Its delegates use those too.
    own_providers: tuple[str, ...] = ()
    # The plan's rates by model, if the turn can have delegates.
    delegate_rates: dict[str, Rates] = field(default_factory=dict)
    # For its own priced tools and its sub-agents'. `rules.tool_prices` explains the keys.
    tool_tariffs: dict[str, Tariff] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class TurnSetup:
    """What a turn runs with, whatever becomes of its session's agent or the configuration."""

    agent: pb.Agent
    terms: TurnTerms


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
    shortfall: Shortfall | None = None

    @classmethod
    def completed(cls, reason: StopReason, output: str = "") -> "End":
        return cls(State.COMPLETED, reason, output=output)

    @classmethod
    def failed(cls, code: FailureCode, message: str, shortfall: Shortfall | None = None) -> "End":
        return cls(State.FAILED, code=code, message=message, shortfall=shortfall)

    @classmethod
    def cancelled(cls, reason: str) -> "End":
        return cls(State.CANCELLED, message=reason)
