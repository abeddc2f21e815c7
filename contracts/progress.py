"""How far a turn and its session have got: enough for any attempt to carry on.

These values are stored as JSON, without the fields that have their defaults. So a new field needs a
default, and a default never changes. An alias is the key under which a field is stored, where that
differs from its name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from .money import Shortfall, Usage
from .turns import End, Priority, Purpose, Trigger, Wait, WaitReason


@dataclass(frozen=True, slots=True)
class PendingInput:
    id: str
    user: str = ""
    priority: Priority = "next"
    # It made this turn, and is cancelled with it. Other input moves on to the next turn.
    own: bool = False
    text_bytes: int = 0
    # The `before_turn` hooks have let it pass.
    is_checked: bool = False


@dataclass(frozen=True, slots=True)
class Inbox:
    """Input that has been accepted for the turn, but is not in its history yet."""

    pending: Annotated[tuple[PendingInput, ...], Field(alias="inbox")] = ()
    # The last tool call was `sleep`, after which input of the priority `later` is taken too.
    just_slept: bool = False
    # Someone other than the turn's user has steered it, so that user's notes and credentials are
    # closed to it.
    has_other_user: bool = False
    # The attempt's worker has `before_turn` hooks, so only checked input may be taken.
    is_screened: bool = False
    has_taken: bool = False

    @property
    def is_steered(self) -> bool:
        return any(pending.priority != "later" for pending in self.pending)


@dataclass(frozen=True, slots=True)
class StartedJob:
    tool: str
    handle_json: str
    # As `module:name`. It need not have the second.
    poll: str
    cancel: str
    poll_seconds: float
    timeout_seconds: float
    start_time: datetime | None = None


# A `deferred` call could not be afforded, or may not overtake an earlier one. It is tried again once
# no other call runs or waits.
CallState = Literal["new", "approved", "deferred", "started", "action", "delegate", "sleep", "job"]


@dataclass(frozen=True, slots=True)
class PendingCall:
    """A tool call that has no result yet."""

    call_id: str
    # The place in history that is reserved for its result.
    position: int
    # The same for calls with the same name and arguments.
    digest: str
    state: CallState = "new"
    # In the last four states: the action or child turn that it waits for, and for how long.
    waits_for: str = ""
    deadline: datetime | None = None
    # Of a caller's tool: it may run again after a claim on it has lapsed.
    idempotent: bool = False
    # Of a priced tool, once it is admitted. The hold lasts until its result, through any reruns.
    hold_id: str = ""
    # While this is set, to run the call is to poll its job.
    job: StartedJob | None = None


@dataclass(frozen=True, slots=True)
class Tools:
    pending: Annotated[tuple[PendingCall, ...], Field(alias="receipts")] = ()
    # Digests of calls whose outcome is unknown.
    unknown_calls: tuple[str, ...] = ()
    # The digest of the call that failed last, and how often in a row.
    failing: tuple[str, int] = ("", 0)


@dataclass(frozen=True, slots=True)
class Credentials:
    # The actions that ask for MCP servers' credentials, with their deadlines. No tool or model
    # runs meanwhile. An action for a single call's credential is in that call's state.
    asked: Mapping[str, datetime] = field(default_factory=dict)
    # By name: those that the turn goes on without, and why.
    declined: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Steps:
    """The model's replies so far, and what its next request should be like."""

    count: Annotated[int, Field(alias="steps")] = 0
    # 0 for the agent's own model, and then each of its fallbacks.
    model_index: int = 0
    # The step limit has been reached, so the model gets one last call, without tools.
    wrapping_up: bool = False
    # How often the model has been asked again: for any answer, for valid JSON, and for the rest
    # of a tool call that was cut off, whose beginning is `carry`.
    nudged: bool = False
    repairs: int = 0
    continuations: int = 0
    carry: str = ""
    loosen_sampling: bool = False
    # To be added to history before the next call.
    guidance: Annotated[tuple[str, ...], Field(alias="notes")] = ()
    # The position in history of the newest step that said something.
    last_text: int = 0


@dataclass(frozen=True, slots=True)
class Search:
    """A search for the fewest items to withhold from a provider. `rules.caution` explains it."""

    withheld: tuple[int, ...]
    # The whole prompt has been rejected again since, so the fault was not a passing one.
    is_confirmed: bool = False
    # Groups of those items that have yet to be tried in the prompt, and how many have been.
    untried: tuple[tuple[int, ...], ...] = ()
    probes: int = 0


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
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
    beginning: Annotated[str, Field(alias="draft")] = ""
    continuations: int = 0
    is_truncated: bool = False
    # If the turn's own model failed with an error: the ending that this would give the turn.
    fault: End | None = None


@dataclass(frozen=True, slots=True)
class Compacting:
    # Set while a compaction is due.
    trigger: Annotated[Trigger | None, Field(alias="compaction")] = None
    just_compacted: bool = False
    # No summary could be had, so the next is not asked for until the context no longer fits.
    missed_summary: bool = False


@dataclass(frozen=True, slots=True)
class Admission:
    # What the model call in flight is for.
    calling: Purpose | None = None
    # Why admission has been refusing the turn, and since when.
    refused: tuple[WaitReason, datetime] | None = None
    # The micros and tokens that it waits to hold, which later calls must leave free.
    wanted_hold: tuple[int, int] = (0, 0)
    # It has been counted against limits on the number of turns.
    is_counted: Annotated[bool, Field(alias="admitted")] = False


@dataclass(frozen=True, slots=True)
class Losses:
    """Attempts lost since the turn last got further: those that were its account's doing, and all."""

    lost_attempts: int = 0
    interruptions: int = 0


@dataclass(frozen=True, slots=True)
class Needs:
    """Where the turn's caller needs it to end, and not to wait or try again."""

    fails_if_over_budget: bool = False
    # The caller shows the answer, of this kind, as it streams, and cannot take any of it back.
    live_answer: Literal["", "text", "json"] = ""
    # The caller speaks the Responses API. It runs functions without claiming them, so no tool
    # worker may take one, and it cannot be asked for a credential.
    is_response: bool = False


@dataclass(frozen=True, slots=True)
class Progress:
    inbox: Inbox = Inbox()
    tools: Tools = Tools()
    credentials: Credentials = field(default_factory=Credentials)
    steps: Steps = Steps()
    compacting: Compacting = Compacting()
    admission: Admission = Admission()
    losses: Losses = Losses()
    retries: Retries = Retries()
    summary: SummaryTries = SummaryTries()
    needs: Needs = Needs()
    usage: Usage = field(default_factory=Usage)
    # No model is called before this wait is over.
    backoff: Wait | None = None
    # How the turn will end, once nothing else is left to do.
    ending: End | None = None
    # Of a turn that has failed for lack of budget.
    shortfall: Shortfall | None = None


@dataclass(frozen=True, slots=True)
class FolderState:
    """Of a session's working folder, whose manifest is in `sandbox_files`."""

    # New with each change, so that a worker can tell whether its copy is the committed one.
    version: str = ""
    # The files that were attached up to this position in history have been put in it.
    attached_through: int = 0


@dataclass(frozen=True, slots=True)
class ContextState:
    """What a session remembers about its prompt, beside the items."""

    # The position of the newest compaction.
    start: int = 0
    # Opaque reasoning and images before this position are withheld, and so are these items.
    plain_before: int = 0
    withheld: tuple[int, ...] = ()
    # The last recorded route and reason of each image and file that may still be sent.
    routes: Mapping[str, str] = field(default_factory=dict)
    guided_percent: int = 0
    # The last prompt that a provider took: its model's origin, and its expected tokens.
    accepted: tuple[str, int] = ("", 0)
    has_stored_output: bool = False
    # Turns in a row that failed because the context was too long and its summary met an error.
    failed_summaries: int = 0
    first_failed_summary_time: datetime | None = None
    # The input since the last step: its first position, and the bytes of its text.
    unanswered: tuple[int, int] = (0, 0)
    # Up to two of the users whose input that is. It is enough to tell whether any is someone else.
    unanswered_users: tuple[str, ...] = ()
    # The first and last positions of unanswered input that is too large to be loaded again.
    skipped: tuple[tuple[int, int], ...] = ()
    # Where an agent has more tools than a request can offer: those that the model has asked for.
    loaded_tools: tuple[str, ...] = ()
    # For each MCP server, the connection that holds the session's state.
    connections: Mapping[str, str] = field(default_factory=dict)
    # Where there are several servers: whose tool each name is, also while that server is down.
    tool_owners: Mapping[str, str] = field(default_factory=dict)
    # Of a fork: the session whose prompt cache it goes on using.
    cache_id: str = ""
    folder: FolderState = FolderState()
