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
    # Of a caller's tool: it may run again after a claim on it has lapsed.
    idempotent: bool = False


@dataclass(frozen=True, slots=True)
class PendingInput:
    id: str
    user: str = ""
    priority: Priority = "next"
    # It made this turn, and is cancelled with it. Other input moves on to the next turn.
    own: bool = False
    text_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Search:
    """For the least that must be withheld, once the provider has taken a prompt without some items."""

    withheld: tuple[int, ...]
    # The whole prompt has been rejected again since, so the fault was not a passing one.
    is_confirmed: bool = False
    # Groups of those items that have yet to be tried in the prompt, and how many have been.
    untried: tuple[tuple[int, ...], ...] = ()
    probes: int = 0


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
    search: Search | None = None
    # After a lowered output cap cut the answer off, the least cap worth another try.
    least_output_tokens: int = 0


@dataclass(slots=True)
class SummaryTries:
    """How the search for one compaction's summary stands."""

    # Which of the models that could write it is being asked, and what has gone wrong with that one.
    model_index: int = 0
    failures: int = 0
    resends: int = 0
    shrinks: int = 0
    # A long transcript is summarised in parts: the bytes that are done, and their summary.
    done_bytes: int = 0
    so_far: str = ""
    # The beginning of a summary that reached its output cap, and how often that has happened.
    draft: str = ""
    continuations: int = 0
    is_truncated: bool = False
    # If the turn's own model failed with an error: the ending that this would give the turn.
    fault: End | None = None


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
    summary: SummaryTries = field(default_factory=SummaryTries)
    # No summary could be had, so the next is not asked for until the context no longer fits.
    missed_summary: bool = False
    just_slept: bool = False
    steps: int = 0
    wrapping_up: bool = False
    model_index: int = 0
    retries: Retries = field(default_factory=Retries)
    backoff: Wait | None = None
    # Since when admission has been refusing it, and why.
    refused: tuple[WaitReason, datetime] | None = None
    # The micros and tokens that it waits to hold, which later calls must leave free.
    wanted_hold: tuple[int, int] = (0, 0)
    admitted: bool = False
    # Attempts lost in a row: those that were this account's doing, and all.
    lost_attempts: int = 0
    interruptions: int = 0
    # Someone other than the turn's user has steered it, so that user's notes are closed to it.
    has_other_user: bool = False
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

    def forget_losses(self) -> None:
        """The turn has got further, so whatever ended its earlier attempts did not recur."""
        self.lost_attempts = self.interruptions = 0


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
    # Turns in a row that failed because the context was too long and its summary met an error.
    failed_summaries: int = 0
    first_failed_summary_time: datetime | None = None
    # The input since the last step: its first position, and the bytes of its text.
    unanswered: tuple[int, int] = (0, 0)
    # The first and last positions of unanswered input that is too large to be loaded again.
    skipped: list[tuple[int, int]] = field(default_factory=list)
    # Where an agent has more tools than a request can offer: those that the model has asked for.
    loaded_tools: list[str] = field(default_factory=list)
    # For each MCP server, the connection that holds the session's state.
    connections: dict[str, str] = field(default_factory=dict)
    # Where there are several servers: whose tool each name is, also while that server is down.
    tool_owners: dict[str, str] = field(default_factory=dict)
