"""What the simulator is told to say, and what it records."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from ...contracts.config import Api

Json = dict[str, Any]
# A place in a stream: after this many chunks of text, before any frame, inside the last call, or
# before the last frames.
Mark = int | Literal["start", "open_call", "calls"]


@dataclass(frozen=True)
class Call:
    name: str
    # Text is sent as it is, so it can be broken on purpose.
    arguments: Mapping[str, object] | str = field(default_factory=dict)
    id: str | None = None

    @property
    def text(self) -> str:
        given = self.arguments
        return given if isinstance(given, str) else json.dumps(dict(given))


@dataclass(frozen=True)
class Tokens:
    """Classes that do not overlap. Each protocol reports them in its own convention."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write


class Gate:
    """Holds a stream until it is opened. It can be used from any thread or event loop."""

    def __init__(self, after: Mark = 0) -> None:
        self.after = after
        self._reached: Future[None] = Future()
        self._opened: Future[None] = Future()

    def open(self) -> None:
        with suppress(InvalidStateError):
            self._opened.set_result(None)

    async def reached(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._reached))

    def wait(self, timeout: float = 30) -> None:
        """Block until a stream has reached the gate."""
        self._reached.result(timeout)

    async def _pass(self) -> None:
        with suppress(InvalidStateError):
            self._reached.set_result(None)
        await asyncio.shield(asyncio.wrap_future(self._opened))


@dataclass(frozen=True)
class Fault:
    """A refusal, or as a reply's `fault`, what happens in its stream.

    `drop` cuts the connection, `end` ends the stream cleanly, `stall` goes silent, `keep_alive`
    sends nothing but keep-alives, and `garbage` sends a frame that is not JSON.
    """

    kind: Literal[
        "server_error",
        "overloaded",
        "rate_limit",
        "quota",
        "auth",
        "overflow",
        "invalid",
        "malformed",
        "drop",
        "end",
        "stall",
        "keep_alive",
        "garbage",
    ]
    after: Mark = 0
    retry_after: float | None = None


@dataclass(frozen=True)
class Reply:
    # A string is streamed word by word.
    text: str | Sequence[str] = ""
    calls: Sequence[Call] = ()
    reasoning: str = ""
    # By default, a token for every four bytes. None reports no usage.
    usage: Tokens | Literal["counted"] | None = "counted"
    finish: Literal["stop", "length", "refusal", "pause"] = "stop"
    # Seconds between chunks.
    delay: float = 0
    gate: Gate | None = None
    fault: Fault | None = None
    service_tier: str | None = None
    # Responses only: the message's declared phase, and an image that the model generated.
    phase: Literal["commentary", "final_answer"] | None = None
    image: bytes | None = None
    # Responses and Anthropic: the URLs that a provider-run web search found.
    search: Sequence[str] = ()


def page_count(pdf: bytes) -> int:
    """Roughly: it misses pages that lie in compressed object streams."""
    return len(re.findall(rb"/Type\s*/Page\b", pdf)) or 1


@dataclass
class Message:
    """One message of a request, the same for every protocol."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    # Of a tool's result.
    call_id: str = ""
    images: list[bytes] = field(default_factory=list)
    # The opaque reasoning that was replayed.
    reasoning: list[str] = field(default_factory=list)
    pdfs: list[bytes] = field(default_factory=list)


@dataclass
class Request:
    api: Api
    transport: Literal["http", "websocket"]
    body: Json
    size: int
    headers: Mapping[str, str]
    query: Mapping[str, str]
    instructions: str = ""
    # The whole conversation, also where only a delta was sent.
    messages: list[Message] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    # `auto`, `none`, `required` or a tool's name, in whichever form it was sent.
    tool_choice: str = "auto"
    max_output_tokens: int = 0
    # Why it was refused as malformed, if it was, and the field that is to blame.
    rejection: str = ""
    rejected_field: str | None = None
    # Its `messages` have lost what did not fit the window.
    was_truncated: bool = False
    response_id: str = ""
    # What was reported, once the stream has been sent to its end.
    usage: Tokens | None = None
    is_over: bool = False
    # The client's address and port, which tell its connections apart.
    peer: object = None

    @property
    def model(self) -> str:
        return str(self.body.get("model"))

    @property
    def key(self) -> str:
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        return bearer or self.headers.get("x-api-key", "")

    @property
    def last(self) -> Message:
        return self.messages[-1]

    @property
    def prompt_tokens(self) -> int:
        said = [
            self.instructions,
            *(m.text + "".join(c.text for c in m.calls) for m in self.messages),
        ]
        images = sum(len(m.images) + sum(map(page_count, m.pdfs)) for m in self.messages)
        return sum(len(text.encode(errors="replace")) // 4 + 4 for text in said) + 800 * images
