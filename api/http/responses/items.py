"""Items as the API shows them. An item's id is a prefix and the id of what it shows."""

from collections.abc import Sequence

from ....contracts import pb
from ....contracts.errors import Invalid
from ....contracts.messages import PHASE_NAMES, is_long_output
from ..bodies import Json
from ..exchange import Exchange

# The protocol has approvals only for the tools of an MCP server.
_SERVER_LABEL = "turngate"


def output_text(text: str, citations: Sequence[pb.Citation] = ()) -> Json:
    """Which words a source is for is not known, so each stands at the end."""
    at = {"start_index": len(text), "end_index": len(text)}
    annotations = [
        {"type": "url_citation", "url": c.url, "title": c.title, **at} for c in citations
    ]
    return {"type": "output_text", "text": text, "annotations": annotations, "logprobs": []}


def text_of(message: pb.MessageCompleted) -> str:
    return "".join(part.text or f"[Image {part.artifact.id}]" for part in message.content)


def output_message(
    item_id: str, content: list[Json], phase: int, status: str = "completed"
) -> Json:
    message = {
        "type": "message",
        "id": item_id,
        "role": "assistant",
        "status": status,
        "content": content,
    }
    name = PHASE_NAMES.get(phase)
    return message | ({"phase": name} if name else {})


def reasoning(item_id: str, summary: list[Json], status: str) -> Json:
    return {"type": "reasoning", "id": item_id, "summary": summary, "status": status}


def input_message(item_id: str, role: str, parts: Sequence[pb.Part]) -> Json:
    content = [_input_part(part) for part in parts]
    return {
        "type": "message",
        "id": item_id,
        "role": role,
        "status": "completed",
        "content": content,
    }


def _input_part(part: pb.Part) -> Json:
    """A file's bytes are left out. If it has been stored, `file_id` is its artifact's id."""
    if part.WhichOneof("kind") == "text":
        return {"type": "input_text", "text": part.text}
    stored = {"file_id": part.artifact.id or None}
    if name := part.blob.name or part.artifact.name:
        return {"type": "input_file", "filename": name, **stored}
    return {"type": "input_image", "image_url": None, "detail": "auto", **stored}


def function_call(call: pb.ToolCall) -> Json:
    return {
        "type": "function_call",
        "id": f"fc_{call.id}",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments_json,
        "status": "completed",
    }


def function_output(finished: pb.ToolFinished) -> Json:
    parts = [part for part in finished.result.content if not is_long_output(part)]
    is_text = all(part.WhichOneof("kind") == "text" for part in parts)
    return {
        "type": "function_call_output",
        "id": f"fco_{finished.call_id}",
        "call_id": finished.call_id,
        "output": "\n".join(part.text for part in parts) if is_text else [*map(_input_part, parts)],
        "status": "completed",
    }


def approval_request(action_id: str, call: pb.ToolCall) -> Json:
    return {
        "type": "mcp_approval_request",
        "id": action_id,
        "server_label": _SERVER_LABEL,
        "name": call.name,
        "arguments": call.arguments_json,
    }


def approval_response(action_id: str, approval: pb.Approval) -> Json:
    return {
        "type": "mcp_approval_response",
        "id": f"mcpa_{action_id}",
        "approval_request_id": action_id,
        "approve": approval.approved,
        "reason": approval.reason or None,
    }


def of_history(entry: pb.HistoryItem) -> list[Json]:
    """What has no id of its own is named by its position."""

    def message_id(own: str, index: int = 0) -> str:
        return f"msg_{own or f'at{entry.position}.{index}'}"

    match entry.WhichOneof("kind"):
        case "user_message":
            return [
                input_message(
                    message_id(entry.user_message.input_id), "user", entry.user_message.input
                )
            ]
        case "note":
            return [input_message(message_id(""), "system", [pb.Part(text=entry.note)])]
        case "tool_result":
            return [function_output(entry.tool_result)]
    said = [
        output_message(
            message_id(m.message_id, index), [output_text(text_of(m), m.citations)], m.phase
        )
        for index, m in enumerate(entry.model_step.messages)
    ]
    return said + [function_call(call) for call in entry.model_step.tool_calls]


def page_of(found: Sequence[Json], count: int, has_more: bool = False) -> Json:
    data = found[:count]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else "",
        "last_id": data[-1]["id"] if data else "",
        "has_more": has_more or len(found) > count,
    }


def list_query(exchange: Exchange) -> tuple[int, bool, str]:
    """How many are wanted, whether the newest come first, and the id that they follow."""
    if (order := exchange.query("order") or "desc") not in ("asc", "desc"):
        raise Invalid("order", "must be asc or desc")
    return exchange.number("limit", 20, 1, 100), order == "desc", exchange.query("after")


def following(found: Sequence[Json], after: str) -> Sequence[Json]:
    ids = [item["id"] for item in found]
    if after and after not in ids:
        raise Invalid("after", "is not the id of an item of this list")
    return found[ids.index(after) + 1 :] if after else found
