"""Conversations in files: Turngate's own history items, or Chat Completions messages."""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

from ..contracts import pb
from ..contracts.errors import SetupError
from ..contracts.text import one_line, well_formed
from .files import json_values, read_text

# What a value is called in an error, such as `line 3`, and the value.
Placed = tuple[str, Any]


@dataclass(slots=True)
class Conversation:
    # From the system messages that open it.
    instructions: list[str] = field(default_factory=list)
    items: list[pb.HistoryItem] = field(default_factory=list)
    # Where in the file each item is.
    places: list[str] = field(default_factory=list)


def read_conversations(path: Path) -> list[Conversation]:
    """A value that has a list of messages is a conversation. So are all other values together."""
    lists: list[list[Placed]] = []
    loose: list[Placed] = []
    for line, value in json_values(path, read_text(path)):
        members = value.get("messages", value.get("items")) if isinstance(value, dict) else value
        if isinstance(members, list):
            lists.append([(f"line {line}, message {n}", each) for n, each in enumerate(members, 1)])
        else:
            loose.append((f"line {line}", value))
    if lists and loose:
        raise SetupError(f"{path}: {loose[0][0]}: it is not a conversation, as the other lines are")
    if not any(lists) and not loose:
        raise SetupError(f"{path}: it has no messages")
    return [_conversation(path, values) for values in lists or [loose]]


def _conversation(path: Path, values: Sequence[Placed]) -> Conversation:
    conversation = Conversation()
    for place, value in values:
        try:
            item = _item(value, conversation)
        except (ParseError, ValueError) as error:
            raise SetupError(f"{path}: {place}: {one_line(str(error), 300)}") from None
        except RecursionError:
            raise SetupError(f"{path}: {place}: it is nested too deeply") from None
        if item is not None:
            conversation.items.append(item)
            conversation.places.append(place)
    return conversation


def _item(value: object, so_far: Conversation) -> pb.HistoryItem | None:
    """None for a message that adds nothing to history."""
    match value:
        case {"role": "system" | "developer", **rest}:
            text = "\n".join(part.text for part in _parts(rest.get("content")))
            if not so_far.items:
                so_far.instructions.append(text)
            return pb.HistoryItem(note=text) if so_far.items and text.strip() else None
        case {"role": "user", **rest}:
            return pb.HistoryItem(user_message=pb.InputTaken(input=_parts(rest.get("content"))))
        case {"role": "assistant", **rest}:
            step = _step({str(name): each for name, each in rest.items()})
            return pb.HistoryItem(model_step=step) if step.ByteSize() else None
        case {"role": "tool", "tool_call_id": call_id, **rest} | {
            "role": "function",
            "name": call_id,
            **rest,
        }:
            content = rest.get("content")
            is_parts = isinstance(content, list) and all(
                isinstance(p, dict) and "type" in p for p in content
            )
            result = pb.ToolResult(content=_parts(content if is_parts else _as_text(content)))
            return pb.HistoryItem(
                tool_result=pb.ToolFinished(call_id=_as_text(call_id), result=result)
            )
        case {"role": role}:
            known = "system, developer, user, assistant, or tool with a tool_call_id"
            raise ValueError(f"its role is {role!r}; use {known}")
        case dict():
            return ParseDict(value, pb.HistoryItem())
    raise ValueError("it is not a JSON object")


def _as_text(value: object) -> str:
    """Logs often have JSON where the protocol wants its text."""
    if value is None:
        return ""
    return well_formed(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _step(message: dict[str, Any]) -> pb.ModelStep:
    step = pb.ModelStep(
        reasoning=_as_text(message.get("reasoning_content") or message.get("reasoning"))
    )
    if parts := [*_parts(message.get("content") or message.get("refusal") or None)]:
        step.messages.add(content=parts)
    calls = message.get("tool_calls") or []
    if isinstance(function := message.get("function_call"), dict):
        # In this older form, a result names its function.
        calls = [{"id": function.get("name"), "function": function}]
    for call in calls if isinstance(calls, list) else [calls]:
        match call:
            case {"id": call_id, "function": {"name": name, **rest}}:
                arguments = _as_text(rest.get("arguments"))
                step.tool_calls.add(
                    id=_as_text(call_id), name=_as_text(name), arguments_json=arguments
                )
            case _:
                raise ValueError("each of its tool_calls needs an id, and a function with a name")
    return step


def _parts(content: object) -> Iterator[pb.Part]:
    match content:
        case None:
            return
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            yield pb.Part(text=well_formed(text))
        case list():
            for part in content:
                yield from _parts(part)
        case {"image_url": {"url": str(url)} | str(url)}:
            yield _blob(url, "")
        case {"file": {"file_data": str(data), **rest}}:
            yield _blob(data, _as_text(rest.get("filename")) or "file")
        case {"input_audio": {"data": str(data), **rest}}:
            yield _blob(data, f"audio.{_as_text(rest.get('format')) or 'bin'}")
        case _:
            raise ValueError(
                f"its content is not text, an image or a file's data: {_as_text(content)[:80]}"
            )


def _blob(encoded: str, name: str) -> pb.Part:
    if "://" in encoded[:16]:
        raise ValueError("it links to a file, and links are not fetched; use a data: URL")
    digits = "".join(encoded.rpartition(",")[2].split())
    return pb.Part(blob=pb.Blob(data=base64.b64decode(digits, validate=True), name=name))
