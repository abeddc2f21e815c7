"""What each wire protocol provides, and the little that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic_core import to_json

from ..contracts.config import ProviderConfig
from ..contracts.history import Call, Part, Text
from ..contracts.models import ModelRequest
from ..contracts.money import Usage
from ..rules.tools import SAFE_NAME
from .replies import ReplyBuilder

Json = dict[str, Any]


@dataclass
class Protocol(ABC):
    """One call on one protocol: its request, and the meaning of its frames. It does no I/O."""

    path: ClassVar[str]
    config: ProviderConfig
    request: ModelRequest
    reply: ReplyBuilder

    @staticmethod
    def headers(key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def body(self) -> Json: ...

    @abstractmethod
    def feed(self, frame: Json) -> bool:
        """Returns whether the frame was progress. Raises ProviderFailure for an error."""

    def done(self) -> None:  # noqa: B027 (most protocols need nothing)
        """The stream said `[DONE]`."""


def encode(body: object) -> bytes:
    return to_json(body, inf_nan_mode="null")


def without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def only_text(parts: Sequence[Part]) -> str | None:
    """The parts as one text, unless there are images among them."""
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n\n".join(texts) if len(texts) == len(parts) else None


def replayable(call: Call) -> tuple[str, str]:
    """A name and arguments that no provider refuses. The call's result says what was wrong."""
    name = call.name if SAFE_NAME.fullmatch(call.name) else "invalid_tool_name"
    return name, "{}" if call.malformed else call.arguments


def count(figures: Json | None, name: str) -> int:
    return min(max(int((figures or {}).get(name) or 0), 0), 10**10)


def inclusive_usage(prompt: int, read: int, written: int, output: int, reasoning: int) -> Usage:
    """From OpenAI's convention, in which the prompt's count includes its cached parts."""
    read = min(read, prompt)
    written = min(written, prompt - read)
    return Usage(
        input_tokens=prompt - read - written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=output,
        reasoning_tokens=min(reasoning, output),
    )
