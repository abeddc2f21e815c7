"""A model, a request to it, and what comes back: the same on every protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from .config import OpenModelProfile
from .history import Block, Image, Phase, Step, ToolOutput, UserMessage
from .money import Report, Tariff, Usage


@dataclass(frozen=True, slots=True)
class ChatTemplate:
    """What turns a conversation into a raw prompt, and what the template was found to do."""

    source: str
    eos_token: str = ""
    prefill: str = ""
    takes_system: bool = True
    # It writes tools, calls and results itself, in a form that the open-model profile reads.
    takes_tools: bool = True
    # What follows the assistant's turn. A base model has to be stopped there.
    stop: str = ""


@dataclass(frozen=True, slots=True)
class Model:
    """A configured model with its defaults resolved. Turns store a copy."""

    name: str
    provider: str
    upstream: str
    # Zero until it is learned from the server.
    context_window: int
    max_output_tokens: int
    tariff: Tariff
    images: bool = True
    sampling: bool = True
    reasoning_effort: str = ""
    native_output_schema: bool = False
    provider_tools: dict[str, dict[str, Any]] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)
    profile: OpenModelProfile | None = None
    template: ChatTemplate | None = None
    pdfs: bool = False
    # It is called with the account's own key for its provider, and never with the operator's.
    has_customer_key: bool = False

    @property
    def origin(self) -> str:
        return f"{self.provider}/{self.upstream}"


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class InlineImage:
    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


@dataclass(frozen=True, slots=True)
class InlinePdf:
    name: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:application/pdf;base64,{self.base64}"


PromptItem = UserMessage | Step | ToolOutput


@dataclass(frozen=True, slots=True)
class ModelRequest:
    model: Model
    instructions: str
    # Each artifact in them is in `images` or `pdfs`; each output's `call_id` is its call's `wire_id`.
    items: Sequence[PromptItem]
    max_output_tokens: int
    call_id: str = ""
    # Requests with the same key may share a socket and a prompt cache.
    cache_key: str = ""
    images: Mapping[str, InlineImage] = field(default_factory=dict)
    tools: Sequence[ToolSpec] = ()
    provider_tools: Sequence[dict[str, Any]] = ()
    tools_off: bool = False
    output_schema: dict[str, Any] | None = None
    reasoning_effort: str = ""
    temperature: float | None = None
    top_p: float | None = None
    service_tier: str = ""
    # The start of a tool call in text, which this response is to finish.
    carry: str = ""
    account_id: str = ""
    pdfs: Mapping[str, InlinePdf] = field(default_factory=dict)
    # `required`, or the name of the tool that the model must call.
    forced_tool: str = ""

    @property
    def effort(self) -> str:
        """The reasoning effort, which the model's profile can switch off."""
        profile = self.model.profile
        return "none" if profile and not profile.thinking else self.reasoning_effort


@dataclass(slots=True)
class Delta:
    message_id: str
    text: str
    is_reasoning: bool = False
    phase: Phase = ""


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    REFUSAL = "refusal"
    # The provider paused its own tools, and wants the conversation sent again.
    PAUSE = "pause"


@dataclass(frozen=True, slots=True)
class Reply:
    blocks: tuple[Block, ...]
    finish: Finish
    # None if the provider reported no usage.
    report: Report | None
    output_bytes: int = 0
    response_id: str = ""
    images: tuple[Image, ...] = ()
    # A tool call in text that never ended.
    carry: str = ""
    # Where only the prompt's part of the usage was reported.
    prompt_usage: Usage | None = None
    # The uses of provider-run tools that the stream showed, by meter.
    uses: Mapping[str, int] = field(default_factory=dict)


class FailureClass(StrEnum):
    TRANSIENT = "transient"
    OVERLOADED = "overloaded"
    RATE_LIMITED = "rate_limited"
    OVERFLOW = "overflow"
    CREDENTIALS = "credentials"
    REJECTED = "rejected"
    # The request was fine, but the provider found the model's output unusable.
    MALFORMED = "malformed"


class ProviderFailure(Exception):
    def __init__(
        self,
        kind: FailureClass,
        message: str,
        *,
        code: str = "",
        refused: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.code = code
        # The provider never began on it, so it cost nothing.
        self.refused = refused
        self.retry_after = retry_after
        # Another key or transport is ready, so there is nothing to wait for.
        self.resend = False
        # The part of the request that the provider blames, if it names one.
        self.parameter = ""
        # The error is not known as an overflow, but hints at the prompt's size or names no cause.
        self.may_be_overflow = False
        self.status: int | None = None
        # What had arrived by then, and whether our own deadline ended it.
        self.output_bytes = 0
        self.uses: Mapping[str, int] = {}
        self.is_past_deadline = False
        self.report: Report | None = None
        self.prompt_usage: Usage | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can be raised in a helper process."""
        return ProviderFailure, (self.kind, self.message), self.__dict__

    @property
    def is_about_content(self) -> bool:
        """Whether the request or the model's output is at fault, and not the provider or our key."""
        return self.kind in (FailureClass.REJECTED, FailureClass.OVERFLOW, FailureClass.MALFORMED)
