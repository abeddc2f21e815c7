"""Reading history that a caller has brought. Nothing is uploaded until all of it has passed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..artifacts.files import UNKNOWN, plain_name
from ..artifacts.store import Store
from ..contracts import limits, messages, pb
from ..contracts.errors import Invalid
from ..contracts.history import (
    Artifact,
    Block,
    Call,
    Citation,
    Compaction,
    Entry,
    Guidance,
    Item,
    Message,
    Part,
    ProviderTool,
    Reasoning,
    Step,
    Text,
    ToolOutput,
    UserMessage,
)
from ..contracts.ids import new_id
from ..contracts.text import one_line
from ..db.queries.artifacts import find_artifact
from ..rules.imports import Given, arrange
from ..rules.schemas import is_json_object
from . import checks, content


async def read_history(
    store: Store, history: Sequence[pb.HistoryItem], taken_ids: Iterable[str] = ()
) -> list[Entry]:
    reader = _Reader(store)
    given = [await reader.read(f"history[{i}]", item) for i, item in enumerate(history)]
    entries = arrange(given, taken_ids)
    if not reader.uploads:
        return entries
    stored = {name: await content.upload(store, new) for name, new in reader.uploads.items()}
    return [replace(entry, item=_with_uploads(entry.item, stored)) for entry in entries]


def _with_uploads(item: Item, stored: dict[str, Artifact]) -> Item:
    if isinstance(item, Step):
        return replace(
            item,
            blocks=tuple(
                stored.get(b.id, b) if isinstance(b, Artifact) else b for b in item.blocks
            ),
        )
    if isinstance(item, UserMessage | ToolOutput):
        return replace(
            item,
            parts=tuple(stored.get(p.id, p) if isinstance(p, Artifact) else p for p in item.parts),
        )
    return item


def _names(field: str, message: object, *names: str) -> None:
    for name in names:
        checks.name(f"{field}.{name}", getattr(message, name))


def _text(field: str, text: str) -> str:
    if not text.strip():
        raise Invalid(field, "is blank")
    return text


def _citations(given: Sequence[pb.Citation]) -> tuple[Citation, ...]:
    return tuple(Citation(citation.url, citation.title) for citation in given)


class _Reader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._examiner = content.Examiner()
        # By the id of the artifact that stands in for each.
        self.uploads: dict[str, content.Upload] = {}

    async def read(self, field: str, given: pb.HistoryItem) -> Given:
        _names(field, given, "turn_id")
        item = await self._item(field, given)
        if messages.history_item(Entry(0, "", item)).ByteSize() > limits.ITEM_BYTES:
            raise Invalid(field, f"may have {limits.ITEM_BYTES} bytes at most, beside its blobs")
        try:
            return Given(item, given.position, given.turn_id, checks.moment(given, "time"))
        except Invalid as error:
            raise Invalid(f"{field}.time", error.problem) from None

    async def _item(self, field: str, given: pb.HistoryItem) -> Item:
        kind = given.WhichOneof("kind")
        if kind is None:
            raise Invalid(
                field,
                "is empty: set user_message, model_step, tool_result, note or compaction_summary",
            )
        field = f"{field}.{kind}"
        match kind:
            case "user_message":
                said = given.user_message
                _names(field, said, "input_id", "user")
                content.check_input(f"{field}.input", said.input)
                return UserMessage(
                    await self._parts(f"{field}.input", said.input), said.input_id, said.user
                )
            case "tool_result":
                _names(field, given.tool_result, "call_id")
                result = given.tool_result.result
                # A native result can have a text and a stored output beside this many attachments.
                parts = await self._parts(
                    f"{field}.result.content", result.content, 2 * limits.PARTS
                )
                return ToolOutput(given.tool_result.call_id, parts, result.is_error)
            case "model_step":
                return await self._step(field, given.model_step)
            case "note":
                return Guidance(_text(field, given.note))
        return Compaction(_text(field, given.compaction_summary), tuple(given.kept_positions))

    async def _step(self, field: str, step: pb.ModelStep) -> Step:
        _names(field, step, "model_call_id", "model")
        checks.at_most(f"{field}.tool_calls", step.tool_calls, limits.CALLS_PER_STEP)
        blocks: list[Block] = [Reasoning(step.reasoning)] if step.reasoning else []
        blocks += [
            ProviderTool(t.name, t.input_json, _citations(t.citations)) for t in step.provider_tools
        ]
        for index, message in enumerate(step.messages):
            blocks += await self._message(f"{field}.messages[{index}]", message)
        for index, call in enumerate(step.tool_calls):
            _names(where := f"{field}.tool_calls[{index}]", call, "id")
            if not call.id:
                raise Invalid(f"{where}.id", "is required")
            arguments = call.arguments_json if call.arguments_json.strip() else "{}"
            name, shown = one_line(call.name, 200), one_line(call.display_name, 200)
            blocks.append(
                Call(call.id, name, arguments, call.id, not is_json_object(arguments), shown)
            )
        # A step of ours can have nothing but what only its provider could read.
        if not blocks and not step.model_call_id:
            raise Invalid(field, "has neither text nor a tool call")
        is_interrupted = any(message.interrupted for message in step.messages)
        return Step(step.model_call_id, step.model, tuple(blocks), interrupted=is_interrupted)

    async def _message(self, field: str, message: pb.MessageCompleted) -> list[Block]:
        _names(field, message, "message_id")
        parts = await self._parts(f"{field}.content", message.content)
        images = [part for part in parts if isinstance(part, Artifact)]
        if not all(image.is_image for image in images):
            raise Invalid(f"{field}.content", "may have only text and images")
        text = "".join(part.text for part in parts if isinstance(part, Text))
        phase = messages.PHASE_NAMES.get(message.phase, "")
        said = Message(message.message_id, text, phase, citations=_citations(message.citations))
        return [said, *images] if text.strip() else [*images]

    async def _parts(
        self, field: str, parts: Sequence[pb.Part], most: int = limits.PARTS
    ) -> tuple[Part, ...]:
        checks.at_most(field, parts, most)
        return tuple([await self._part(f"{field}[{i}]", part) for i, part in enumerate(parts)])

    async def _part(self, field: str, part: pb.Part) -> Part:
        match part.WhichOneof("kind"):
            case "text":
                return Text(part.text)
            case "blob":
                new = self.uploads[stand_in := new_id("art")] = await self._examiner.examine(
                    f"{field}.blob", part.blob
                )
                return Artifact(stand_in, new.found.media_type, 0, "", name=new.file.name)
            case "artifact":
                return await self._artifact(f"{field}.artifact", part.artifact)
        raise Invalid(field, "is empty: set text, blob or artifact")

    async def _artifact(self, field: str, given: pb.Artifact) -> Artifact:
        _names(field, given, "id", "media_type", "unavailable_reason")
        found = await find_artifact(self._store.database.pool, self._store.account_id, given.id)
        if found and not found.unavailable_reason:
            return found
        if not (reason := found.unavailable_reason if found else given.unavailable_reason):
            raise Invalid(
                field, f"the account has no artifact {given.id!r}; give its bytes as a blob"
            )
        # Its bytes are gone, so the model is only told that it was there.
        name, media_type = given.name and plain_name(given.name), given.media_type or UNKNOWN
        return Artifact(
            found.id if found else new_id("art"), media_type, given.size_bytes, "", reason, name
        )
