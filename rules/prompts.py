"""From a session's context to the items that one model is shown."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..contracts.history import (
    Artifact,
    Block,
    Call,
    Compaction,
    Entry,
    Guidance,
    Item,
    Message,
    Part,
    Step,
    Text,
    ToolOutput,
    UserMessage,
)
from ..contracts.models import PromptItem
from . import files
from .sizes import files_in, images_in

SUMMARY_HEADING = "[Earlier parts of this conversation were compacted. A summary follows.]"
# Vendors want a user to speak first, but an imported conversation may open with a greeting.
OPENING = "[The conversation begins.]"
# In `View.images`, of a file that is sent as its text.
AS_TEXT = "text"
REJECTED = "[Content left out: the model's provider rejected it.]"


@dataclass(frozen=True, slots=True)
class View:
    """How the context is shown in one call."""

    origin: str
    # A checksum of the instructions, tools, model and compaction.
    base: int = 0
    # The model refuses its own reasoning if anything before that has changed.
    binds_reasoning: bool = False
    # The protocol has no images in tool results, so they follow in a user message.
    moves_tool_images: bool = False
    plain_before: int = 0
    withheld: tuple[int, ...] = ()
    # Why each image or file is withheld; "" or AS_TEXT if it is sent. Others have been evicted.
    images: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PromptRecord:
    """Enough for `inspect` to rebuild a step's prompt from history. It holds no content."""

    start: int = 0
    end: int = 0
    view: View | None = None
    tools: tuple[str, ...] = ()
    server_instruction_bytes: int = 0
    skipped: tuple[tuple[int, int], ...] = ()


def instructions(agents_own: str, output_schema_json: str, from_servers: str = "") -> str:
    """`from_servers` is what the turn's MCP servers say about using their tools."""
    demand = f"Your final answer must be only JSON that fits this schema:\n{output_schema_json}"
    return "\n\n".join(filter(None, (agents_own, from_servers, output_schema_json and demand)))


def checksum(text: str, start: int = 0) -> int:
    return zlib.crc32(text.encode(), start)


def build(
    entries: Sequence[Entry], view: View, texts: Mapping[str, str] | None = None
) -> tuple[list[PromptItem], int]:
    """The prompt's items, and a checksum of the prompt. `texts` are of the files that go as text."""
    items: list[PromptItem] = []
    moved: list[Part] = []
    wire_ids: dict[str, str] = {}
    prefix = view.base
    if entries and isinstance(entries[0].item, Step):
        items.append(UserMessage((Text(OPENING),)))

    def shown_file(file: Artifact, move: bool) -> list[Part]:
        route, label = view.images.get(file.id, "evicted"), files.label(file)
        if route == AS_TEXT:
            text = (texts or {}).get(file.id, "[its text]")
            return [Text(f"[{label}]\n{text}\n[End of the file]")]
        if route:
            return [Text(files.without_content(file, route))]
        if not move:
            return [Text(f"[{label}]"), file]
        moved.extend((Text(f"[{label}]"), file))
        return [Text(f"[{label} follows]")]

    def shown(part: Part, move: bool) -> list[Part]:
        if isinstance(part, Text):
            return [part]
        if part.is_file:
            return shown_file(part, move)
        if part.is_stored_output:
            return [Text(f"[Artifact {part.id}]")]
        if reason := view.images.get(part.id, "evicted"):
            return [Text(f"[Image {part.id} is not shown: {part.unavailable_reason or reason}]")]
        if not move:
            return [part]
        moved.extend((Text(f"[Image {part.id}]"), part))
        return [Text(f"[Image {part.id} follows]")]

    def flush_moved() -> None:
        if moved:
            items.append(UserMessage(tuple(moved)))
            moved.clear()

    for entry in entries:
        is_withheld = entry.position in view.withheld
        item = blanked(entry.item) if is_withheld else entry.item
        if not isinstance(item, ToolOutput):
            flush_moved()
        match item:
            case Step():
                is_own = item.origin == view.origin and entry.position >= view.plain_before
                replays = is_own and (item.prefix == prefix or not view.binds_reasoning)
                blocks = item.blocks if replays else _neutral(item.blocks)
                if any(isinstance(block, Artifact) for block in blocks):
                    blocks = tuple(
                        Message(b.id, _text(shown(b, True)[0])) if isinstance(b, Artifact) else b
                        for b in blocks
                    )
                wire_ids = {b.id: b.wire_id for b in blocks if isinstance(b, Call)}
                items.append(item if blocks is item.blocks else replace(item, blocks=blocks))
                prefix = checksum(str(replays), prefix)
            case ToolOutput() | UserMessage():
                move = isinstance(item, ToolOutput) and view.moves_tool_images
                parts = tuple(each for part in item.parts for each in shown(part, move))
                if isinstance(item, ToolOutput):
                    items.append(ToolOutput(wire_ids[item.call_id], parts, item.is_error))
                else:
                    items.append(UserMessage(parts))
            case Guidance(text):
                items.append(UserMessage((Text(f"[Note from the system] {text}"),)))
            case Compaction(summary):
                items.append(UserMessage((Text(f"{SUMMARY_HEADING}\n{summary}"),)))
        if entry.position < view.plain_before:
            _join_user_messages(items)
        routes = [view.images.get(image.id) for image in (*images_in(item), *files_in(item))]
        prefix = checksum(f"{entry.position}{is_withheld}{routes}", prefix)
    flush_moved()
    return items, prefix


def _join_user_messages(items: list[PromptItem]) -> None:
    """Some chat templates want the roles to alternate."""
    match items[-2:]:
        case [UserMessage(first), UserMessage(second)]:
            items[-2:] = [UserMessage(first + second)]


def blanked(item: Item) -> Item:
    if isinstance(item, Step):
        calls = (replace(call, arguments="{}") for call in item.calls)
        return replace(item, blocks=(Message("", REJECTED), *calls))
    if isinstance(item, ToolOutput):
        return replace(item, parts=(Text(REJECTED),))
    return UserMessage((Text(REJECTED),))


def _text(part: Part) -> str:
    return part.text if isinstance(part, Text) else ""


def _neutral(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    """What any model can be shown of a step."""
    neutral: list[Block] = []
    for block in blocks:
        if isinstance(block, Call):
            neutral.append(replace(block, wire_id=block.id, opaque=""))
        elif isinstance(block, Message):
            neutral.append(replace(block, opaque=""))
        elif isinstance(block, Artifact):
            neutral.append(block)
    return tuple(neutral)
