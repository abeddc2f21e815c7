"""A session's history, in a form that belongs to no provider. These are stored as JSON."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

Phase = Literal["", "commentary", "final_answer"]
IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    kind: Literal["text"] = "text"


@dataclass(frozen=True, slots=True)
class Artifact:
    id: str
    media_type: str
    size_bytes: int
    sha256: str
    unavailable_reason: str = ""
    # Every file has a name, and an image may. A tool's long output has none.
    name: str = ""
    # Of a PDF that a provider would take as it is.
    pages: int = 0
    # The artifact that has a file's text in UTF-8, which may be this one.
    text_id: str = ""
    text_bytes: int = 0
    # Why a PDF or a text file has no text.
    problem: str = ""
    kind: Literal["artifact"] = "artifact"

    @property
    def is_file(self) -> bool:
        return bool(self.name) and self.media_type not in IMAGE_TYPES

    @property
    def is_stored_output(self) -> bool:
        return not self.name and self.media_type.startswith("text/")

    @property
    def is_image(self) -> bool:
        """So is what a tool gave as an image, even if it turned out to be none."""
        return not (self.is_file or self.is_stored_output)

    @property
    def can_be_paged(self) -> bool:
        """Whether `read_artifact` can read it."""
        return self.is_stored_output or bool(self.text_id)


Part = Annotated[Text | Artifact, Field(discriminator="kind")]


@dataclass(frozen=True, slots=True)
class Image:
    """A PNG, JPEG, WebP or GIF image that has not been stored yet."""

    data: bytes


@dataclass(frozen=True, slots=True)
class File:
    """A file of any kind that has not been stored yet. Its bytes say what it is."""

    data: bytes
    name: str


# What a tool returns.
Content = Text | Image | File


@dataclass(frozen=True, slots=True)
class Citation:
    url: str
    title: str


# In the blocks of a step, `opaque` is JSON that only the model which made it can take back.


@dataclass(frozen=True, slots=True)
class Message:
    id: str
    text: str
    phase: Phase = ""
    declared_phase: Phase = ""
    citations: tuple[Citation, ...] = ()
    opaque: str = ""
    kind: Literal["message"] = "message"


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str
    opaque: str = ""
    kind: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str
    # The id that the model knows it by: its own if that is usable, else ours.
    wire_id: str
    # The arguments are not a JSON object, so providers would refuse them in a replay.
    malformed: bool = False
    display_name: str = ""
    opaque: str = ""
    kind: Literal["call"] = "call"


@dataclass(frozen=True, slots=True)
class ProviderTool:
    """A tool that the provider ran. A block without a name only carries a result for replay."""

    name: str
    input_json: str
    citations: tuple[Citation, ...] = ()
    opaque: str = ""
    kind: Literal["provider_tool"] = "provider_tool"


Block = Annotated[Message | Reasoning | Call | ProviderTool | Artifact, Field(discriminator="kind")]


@dataclass(frozen=True, slots=True)
class UserMessage:
    parts: tuple[Part, ...]
    input_id: str = ""
    user: str = ""
    kind: Literal["user"] = "user"


@dataclass(frozen=True, slots=True)
class Step:
    model_call_id: str
    model: str
    blocks: tuple[Block, ...]
    # Who can take its opaque blocks back.
    origin: str = ""
    interrupted: bool = False
    # The context's size after this step as reported, valid while the prompt has the same `base`.
    tokens: int = 0
    cached: bool = False
    base: int = 0
    # A checksum of all that came before it, to which some models bind their reasoning.
    prefix: int = 0
    kind: Literal["step"] = "step"

    @property
    def calls(self) -> list[Call]:
        return [block for block in self.blocks if isinstance(block, Call)]

    @property
    def messages(self) -> list[Message]:
        return [block for block in self.blocks if isinstance(block, Message)]

    @property
    def text(self) -> str:
        """The final answer if there is one, else all that was said."""
        final = [message for message in self.messages if message.phase == "final_answer"]
        return "".join(message.text for message in final or self.messages)


@dataclass(frozen=True, slots=True)
class ToolOutput:
    call_id: str
    parts: tuple[Part, ...]
    is_error: bool = False
    kind: Literal["tool_output"] = "tool_output"


@dataclass(frozen=True, slots=True)
class Guidance:
    """Something that Turngate itself tells the model. The API and stored JSON call it `note`."""

    text: str
    hidden: bool = False
    kind: Literal["note"] = "note"


# Keeps the place of an item that the caller has deleted. Nobody is shown it.
REMOVED = Guidance("", hidden=True)


@dataclass(frozen=True, slots=True)
class Compaction:
    """Replaces all earlier items except those at the `kept` positions, which follow it."""

    summary: str
    kept: tuple[int, ...]
    kind: Literal["compaction"] = "compaction"


Item = Annotated[
    UserMessage | Step | ToolOutput | Guidance | Compaction, Field(discriminator="kind")
]


@dataclass(frozen=True, slots=True)
class Entry:
    position: int
    turn_id: str
    item: Item
    # Known only where history is listed or imported.
    time: datetime | None = field(default=None, compare=False)

    @property
    def is_hidden(self) -> bool:
        return isinstance(self.item, Guidance) and self.item.hidden
