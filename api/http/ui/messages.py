"""History as UI messages. A user's message has its input's id, and an answer its turn's."""

from collections.abc import Callable, Sequence
from itertools import groupby

from ....contracts import pb
from ..bodies import Json
from . import parts
from .parts import Links


def whole_turns(newest_first: Sequence[pb.HistoryItem]) -> Sequence[pb.HistoryItem]:
    """Of a page that more items precede: all but its oldest turn, whose beginning may be missing.

    A turn that is longer than a page is cut before one of its steps instead.
    """
    end = len(newest_first)
    while end and newest_first[end - 1].turn_id == newest_first[-1].turn_id:
        end -= 1
    steps = [index for index, item in enumerate(newest_first) if item.HasField("model_step")]
    return newest_first[: end or (steps[-1] + 1 if steps else len(newest_first))]


def user_message(said: pb.InputTaken, turn_id: str, fallback_id: str, links: Links) -> Json:
    shown = {
        "id": said.input_id or fallback_id,
        "role": "user",
        "parts": parts.user_parts(said, links),
    }
    return shown | ({"metadata": {"turnId": turn_id}} if turn_id else {})


def of_history(items: Sequence[pb.HistoryItem], links: Links, continued_turn_id: str) -> list[Json]:
    """`continued_turn_id` names a turn whose later part the client has already, under the turn's id."""
    messages: list[Json] = []
    for turn_id, of_turn in groupby(items, lambda item: item.turn_id):
        answer: list[Json] = []
        for item in of_turn:
            if item.HasField("model_step"):
                answer += _step(item.model_step, links)
            elif item.HasField("tool_result"):
                _add_result(answer, item.tool_result, links)
            elif item.HasField("user_message") and answer:
                answer.append(parts.steering(item.user_message, links))
            elif item.HasField("user_message"):
                messages.append(
                    user_message(item.user_message, turn_id, f"at{item.position}", links)
                )
        if answer:
            message_id = f"{turn_id}.{item.position}" if turn_id == continued_turn_id else turn_id
            messages.append(
                {
                    "id": message_id,
                    "role": "assistant",
                    "metadata": {"turnId": turn_id},
                    "parts": answer,
                }
            )
    return messages


def _step(step: pb.ModelStep, links: Links) -> list[Json]:
    shown: list[Json] = [{"type": "step-start"}]
    if step.reasoning:
        shown.append({"type": "reasoning", "text": step.reasoning, "state": "done"})
    for used in step.provider_tools:
        shown += parts.sources(used.citations)
    for message in step.messages:
        if text := parts.text_of(message.content):
            shown.append({"type": "text", "text": text, "state": "done"})
        shown += [parts.made_file(image, links) for image in parts.files_in(message.content)]
        shown += parts.sources(message.citations)
    return shown + [_call(call) for call in step.tool_calls]


def _call(call: pb.ToolCall) -> Json:
    return {"type": f"tool-{call.name}", "state": "input-available", **parts.call_fields(call)}


def _find_call(answer: Sequence[Json], call_id: str) -> Json | None:
    return next((part for part in reversed(answer) if part.get("toolCallId") == call_id), None)


def _add_result(answer: list[Json], finished: pb.ToolFinished, links: Links) -> None:
    if not (call := _find_call(answer, finished.call_id)):
        return
    text = parts.text_of(finished.result.content)
    if finished.result.is_error:
        call |= {"state": "output-error", "errorText": text}
    else:
        call |= {"state": "output-available", "output": parts.value_of(text)}
    answer += [parts.made_file(file, links) for file in parts.files_in(finished.result.content)]


def add_actions(
    answer: list[Json], actions: Sequence[pb.Action], may_answer: Callable[[pb.Action], bool]
) -> None:
    """Show, in an unfinished turn's message, what the turn waits for."""
    for action in (action for action in actions if not action.credential_name):
        if not (call := _find_call(answer, action.call.id)):
            answer.append(call := _call(action.call))
        if action.kind == pb.ACTION_KIND_APPROVAL:
            about = {
                "requestReason": action.prompt,
                "descriptor": {"mayApprove": may_answer(action)},
            }
            call |= {"state": "approval-requested", "approval": {"id": action.id, **about}}
        else:
            call["providerExecuted"] = not may_answer(action)
