"""History items as the API shows them."""

import json
from collections.abc import Iterable, Iterator
from typing import get_args

from . import pb
from .history import (
    Artifact,
    Call,
    Citation,
    Compaction,
    Content,
    Entry,
    File,
    Guidance,
    Message,
    Part,
    Phase,
    ProviderTool,
    Reasoning,
    Step,
    Text,
    ToolOutput,
    UserMessage,
)
from .text import well_formed

FINAL_STATES = (pb.TURN_STATE_COMPLETED, pb.TURN_STATE_FAILED, pb.TURN_STATE_CANCELLED)
PHASES = {
    "": pb.PHASE_UNSPECIFIED,
    "commentary": pb.PHASE_COMMENTARY,
    "final_answer": pb.PHASE_FINAL_ANSWER,
}
PHASE_NAMES: dict[int, Phase] = {PHASES[name]: name for name in get_args(Phase)}


def artifact(stored: Artifact) -> pb.Artifact:
    return pb.Artifact(
        id=stored.id,
        media_type=stored.media_type,
        size_bytes=stored.size_bytes,
        sha256=stored.sha256,
        unavailable_reason=stored.unavailable_reason,
        name=stored.name,
        problem=stored.problem,
    )


def parts(content: Iterable[Part]) -> list[pb.Part]:
    return [
        pb.Part(text=part.text) if isinstance(part, Text) else pb.Part(artifact=artifact(part))
        for part in content
    ]


def new_part(content: Content) -> pb.Part:
    if isinstance(content, Text):
        return pb.Part(text=content.text)
    name = well_formed(content.name) or "file" if isinstance(content, File) else ""
    return pb.Part(blob=pb.Blob(data=content.data, name=name))


def citations(sources: Iterable[Citation]) -> list[pb.Citation]:
    return [pb.Citation(url=source.url, title=source.title) for source in sources]


def input_taken(message: UserMessage) -> pb.InputTaken:
    return pb.InputTaken(input_id=message.input_id, input=parts(message.parts), user=message.user)


def tool_call(call: Call) -> pb.ToolCall:
    return pb.ToolCall(
        id=call.id, name=call.name, arguments_json=call.arguments, display_name=call.display_name
    )


def tool_finished(output: ToolOutput) -> pb.ToolFinished:
    result = pb.ToolResult(content=parts(output.parts), is_error=output.is_error)
    return pb.ToolFinished(call_id=output.call_id, result=result)


def model_step(step: Step) -> pb.ModelStep:
    shown = pb.ModelStep(model_call_id=step.model_call_id, model=step.model)
    for block in step.blocks:
        match block:
            case Reasoning():
                shown.reasoning += block.text
            case Message():
                shown.messages.add(
                    model_call_id=step.model_call_id,
                    message_id=block.id,
                    phase=PHASES[block.phase],
                    content=[pb.Part(text=block.text)],
                    citations=citations(block.citations),
                    interrupted=step.interrupted,
                )
            case Artifact():
                shown.messages.add(
                    model_call_id=step.model_call_id, message_id=block.id, content=parts([block])
                )
            case Call():
                shown.tool_calls.append(tool_call(block))
            case ProviderTool() if block.name:
                shown.provider_tools.add(
                    model_call_id=step.model_call_id,
                    name=block.name,
                    input_json=block.input_json,
                    citations=citations(block.citations),
                )
    return shown


def as_gen_ai(items: Iterable[UserMessage | Step | ToolOutput]) -> str:
    """Items as OpenTelemetry's GenAI conventions write messages."""

    def message(item: UserMessage | Step | ToolOutput) -> dict[str, object]:
        if isinstance(item, Step):
            said = [{"type": "text", "content": message.text} for message in item.messages]
            said += [
                {"type": "tool_call", "id": c.wire_id, "name": c.name, "arguments": c.arguments}
                for c in item.calls
            ]
            return {"role": "assistant", "parts": said}
        text = "\n".join(p.text if isinstance(p, Text) else f"[{p.id}]" for p in item.parts)
        if isinstance(item, ToolOutput):
            response = {"type": "tool_call_response", "id": item.call_id, "response": text}
            return {"role": "tool", "parts": [response]}
        return {"role": "user", "parts": [{"type": "text", "content": text}]}

    return json.dumps([message(item) for item in items], ensure_ascii=False)


def history_item(entry: Entry) -> pb.HistoryItem:
    shown = pb.HistoryItem(position=entry.position, turn_id=entry.turn_id)
    if entry.time:
        shown.time.FromDatetime(entry.time)
    match entry.item:
        case UserMessage() as message:
            shown.user_message.CopyFrom(input_taken(message))
        case Step() as step:
            shown.model_step.CopyFrom(model_step(step))
        case ToolOutput() as output:
            shown.tool_result.CopyFrom(tool_finished(output))
        case Guidance(text):
            shown.note = text
        case Compaction(summary, kept):
            shown.compaction_summary = summary
            shown.kept_positions.extend(kept)
    return shown


def parts_of(item: pb.HistoryItem) -> Iterator[pb.Part]:
    yield from item.user_message.input
    yield from item.tool_result.result.content
    for message in item.model_step.messages:
        yield from message.content


def is_long_output(part: pb.Part) -> bool:
    """All of a tool's long output. The text before it has the beginning and the end."""
    return not part.artifact.name and part.artifact.media_type.startswith("text/")
