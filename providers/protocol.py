"""What each wire protocol provides, and the little that they share. None of it does I/O."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from ..contracts.config import ProviderConfig
from ..contracts.history import Call, Part, Text
from ..contracts.models import ModelRequest
from ..rules.tools import SAFE_NAME
from .replies import ReplyBuilder

Json = dict[str, Any]


@dataclass
class Reader(ABC):
    """Reads the frames of one response into `reply`."""

    config: ProviderConfig
    request: ModelRequest
    reply: ReplyBuilder

    @abstractmethod
    def feed(self, frame: Json) -> bool:
        """Returns whether the frame was progress.

        Raises ProviderFailure for an error, after taking the frame's usage. Later frames are still
        fed, because they may have the usage of the failed call.
        """

    def done(self) -> None:
        """The stream said `[DONE]`."""
        self.reply.is_over = True


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True, slots=True)
class Protocol:
    path: str
    body: Callable[[ProviderConfig, ModelRequest], Json]
    reader: type[Reader]
    # The headers that go with a key, and those that a particular body needs.
    headers: Callable[[str], dict[str, str]] = bearer
    feature_headers: Callable[[Json], dict[str, str]] = lambda body: {}


def encode(body: object) -> bytes:
    return to_json(body, inf_nan_mode="null")


def without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def merged(body: Json, extra: Json) -> Json:
    """`extra` over `body`, table by table."""
    return body | {
        name: merged(body[name], value)
        if isinstance(value, dict) and isinstance(body.get(name), dict)
        else value
        for name, value in extra.items()
    }


def openai_tool_choice(request: ModelRequest, named: Json) -> Json | str | None:
    """`named` is the protocol's form for a choice of one tool."""
    if request.tools_off:
        return "none"
    return named if request.forced_tool not in ("", "required") else request.forced_tool


def only_text(parts: Sequence[Part]) -> str | None:
    """The parts as one text, unless there are images or PDFs among them."""
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n\n".join(texts) if len(texts) == len(parts) else None


def replayable(call: Call) -> tuple[str, str]:
    """A name and arguments that no provider refuses. The call's result says what was wrong."""
    name = call.name if SAFE_NAME.fullmatch(call.name) else "invalid_tool_name"
    return name, "{}" if call.malformed else call.arguments
