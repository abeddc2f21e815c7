"""Reading the events of OpenAI Responses."""

import base64
import json
from dataclasses import dataclass, replace

from ...contracts.history import Image
from ...contracts.models import Finish
from .. import failures
from ..endings import finish_of
from ..protocol import Json, Reader, without_empty
from ..provider_tools import kind_of, meter_of
from ..replies import Kind, Segment
from ..usage import count, with_usage
from .items import Item, Items

_KEEP_ALIVES = ("keepalive", "ping", "response.queued", "response.in_progress")
_ENDINGS = ("completed", "incomplete", "failed", "cancelled", "done")
_FOR_THE_CLIENT = ("apply_patch_call", "local_shell_call", "computer_call", "mcp_approval_request")
# xAI's own searches of X and of attachments come as custom tool calls, with these call ids.
_XAI_TOOLS = {"xs_": "x_search", "as_": "document_search"}
# Items that the model needs again, and whether the provider wants their ids with them.
_REPLAYED = {
    "compaction": False,
    "tool_search_call": False,
    "tool_search_output": False,
    "program": True,
    "program_output": True,
}


def _xai_tool(fields: Json) -> str:
    is_custom = fields["type"] == "custom_tool_call"
    return _XAI_TOOLS.get(str(fields.get("call_id"))[:3], "") if is_custom else ""


def _kind(fields: Json) -> Kind:
    """An item that the client must act on is a call, even if it is of the vendor's own type."""
    match fields:
        case {"type": "message"}:
            return "message"
        case {"type": "reasoning"}:
            return "reasoning"
        case {"type": "function_call"} | {"type": "tool_search_call", "execution": "client"}:
            return "call"
        case {"type": "custom_tool_call"} if not _xai_tool(fields):
            return "call"
        case {"type": "shell_call"} if "container" not in str(fields.get("environment")):
            return "call"
    return "call" if fields["type"] in _FOR_THE_CLIENT else "provider_tool"


def _name(fields: Json) -> str:
    """Empty for an item that is no use of a tool, such as a result or a compaction."""
    kind = str(fields["type"])
    if kind == "mcp_approval_request":
        return kind
    if kind == "function_call":
        return fields.get("name") or ""
    is_use = kind.endswith("_call") or kind == "program"
    return fields.get("name") or kind.removesuffix("_call") if is_use else ""


@dataclass
class ResponsesReader(Reader):
    def __post_init__(self) -> None:
        self._items = Items()
        self._is_refusal = False
        self._containers: set[str] = set()

    def feed(self, frame: Json) -> bool:
        reply, kind, index = self.reply, frame.get("type", ""), frame.get("output_index")
        match kind.removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                self._is_refusal |= kind == "response.refusal.delta"
                self._stream(self._items.find("message", frame, index), frame["delta"])
            case "reasoning_summary_text.delta" | "reasoning_text.delta" | "reasoning.delta":
                self._stream(self._items.find("reasoning", frame, index), frame["delta"])
            case "reasoning_summary_part.added" if frame.get("summary_index"):
                self._stream(self._items.find("reasoning", frame, index), "\n\n")
            case "function_call_arguments.delta":
                segment = reply.segment(self._items.find("function_call", frame, index), "call")
                if not segment.is_done:
                    segment.is_done = False
                    reply.add_arguments(segment, frame["delta"])
            case "function_call_arguments.done":
                item = self._items.find("function_call", frame, index)
                self._arguments(reply.segment(item, "call"), frame)
            case "output_item.added":
                self._describe(self._items.added(frame["item"], index), frame["item"])
            case "output_item.done":
                fields = frame["item"]
                self._complete(self._items.find(fields["type"], fields, index), fields)
            case "created":
                reply.response_id = frame["response"].get("id", "")
            case ending if ending in _ENDINGS:
                self._end(frame["response"], ending)
            case "error" | "":
                reply.reported = with_usage(reply.reported, frame.get("usage"))
                error = frame.get("error") or frame
                headers = error.get("headers") if isinstance(error, dict) else None
                raise failures.from_error(error, frame.get("status"), headers)
        return kind not in _KEEP_ALIVES

    def _stream(self, item: Item, text: str) -> None:
        if not item.is_ended:
            item.pieces.append(text)
            (self.reply.say if item.type == "message" else self.reply.think)(item, text)

    def _stream_rest(self, item: Item, whole: str) -> None:
        """Whatever the item's whole text has beyond its deltas."""
        if whole.startswith(streamed := "".join(item.pieces)):
            self._stream(item, whole.removeprefix(streamed))

    def _describe(self, item: Item, fields: Json) -> Segment:
        segment = self.reply.segment(item, _kind(fields))
        segment.kind, segment.name = _kind(fields), _name(fields) or segment.name
        segment.provider_id = fields.get("call_id") or segment.provider_id or fields.get("id") or ""
        if fields.get("phase") in ("commentary", "final_answer"):
            segment.phase = fields["phase"]
        segment.is_done = bool(segment.is_done)
        return segment

    def _complete(self, item: Item, fields: Json) -> None:
        if item.type == "reasoning":
            self._keep_reasoning(self.reply.segment(item, "reasoning"), fields)
        if item.is_ended:
            return
        segment = self._describe(item, fields)
        segment.is_done = True
        if segment.kind == "message":
            parts = fields.get("content") or ()
            self._is_refusal |= any(part.get("type") == "refusal" for part in parts)
            self._stream_rest(item, "".join(p.get("text") or p.get("refusal") or "" for p in parts))
            for annotation in (each for part in parts for each in part.get("annotations") or ()):
                segment.cite(annotation)
        elif segment.kind == "reasoning":
            parts = fields.get("summary") or fields.get("content") or ()
            self._stream_rest(item, "\n\n".join(part["text"] for part in parts))
        elif segment.kind == "call":
            self._arguments(segment, fields)
            segment.opaque = without_empty(
                {name: fields.get(name) for name in ("caller", "namespace")}
            )
            self.reply.is_rewritten |= item.type != "function_call"
        else:
            self._provider_tool(segment, fields)
        item.is_ended = True

    def _keep_reasoning(self, segment: Segment, fields: Json) -> None:
        """From the item's own last frame. Some servers encrypt it only in the final response."""
        kept = without_empty({name: fields.get(name) for name in ("content", "encrypted_content")})
        if kept and "encrypted_content" not in (segment.opaque or {}):
            segment.opaque = {"type": "reasoning", "summary": fields.get("summary") or [], **kept}

    def _arguments(self, segment: Segment, source: Json) -> None:
        arguments = source.get("arguments") or source.get("action") or source.get("operation")
        if "input" in source:
            arguments = {"input": source["input"]}
        if arguments:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            self.reply.add_arguments(segment, text, is_all=True)
        segment.name = segment.name or source.get("name") or ""
        segment.is_done = bool(segment.name) and source.get("status") != "incomplete"

    def _provider_tool(self, segment: Segment, fields: Json) -> None:
        action = dict(fields["action"]) if isinstance(fields.get("action"), dict) else {}
        for source in (*(action.pop("sources", None) or ()), *(fields.get("results") or ())):
            segment.cite(source)
        names = ("arguments", "input", "queries", "code", "revised_prompt")
        given = without_empty({name: fields.get(name) for name in names})
        self.reply.add_arguments(segment, json.dumps(action or given), is_all=True)
        if fields["type"] == "image_generation_call" and fields.get("result"):
            self.reply.images.append(Image(base64.b64decode(fields["result"])))
        if fields["type"] in _REPLAYED:
            dropped = ("created_by",) if _REPLAYED[fields["type"]] else ("created_by", "id")
            segment.opaque = {name: value for name, value in fields.items() if name not in dropped}
        if segment.name and self._is_billed(fields, action):
            self.reply.shown_uses[meter_of(_xai_tool(fields) or kind_of(fields["type"]))] += 1

    def _is_billed(self, fields: Json, action: Json) -> bool:
        if container := fields.get("container_id") or (fields.get("environment") or {}).get(
            "container_id"
        ):
            # OpenAI bills the container, however much code runs in it.
            is_new = container not in self._containers
            self._containers.add(container)
            return is_new
        if fields["type"] == "image_generation_call":
            return bool(fields.get("result"))
        # Opening a page that a search has found, or looking through it, is no search.
        is_free = action.get("type") in ("open_page", "find_in_page", "find")
        return not is_free and fields.get("status") != "failed"

    def _end(self, response: Json, ending: str) -> None:
        reply = self.reply
        reply.is_over = True
        reply.response_id = response.get("id") or reply.response_id
        reply.served_model = response.get("model") or ""
        reply.service_tier = response.get("service_tier") or ""
        reply.reported = with_usage(reply.reported, response.get("usage"))
        searches = count(response, "tool_usage.web_search.num_requests")
        if reply.reported and searches:
            uses = {**reply.reported.uses, meter_of("web_search"): searches}
            reply.reported = replace(reply.reported, uses=uses)

        status = (
            (response.get("status") or "completed") if ending in ("completed", "done") else ending
        )
        if response.get("error") or status not in ("completed", "incomplete"):
            raise failures.from_error(response.get("error") or f"the response ended as {status}")
        for item, fields in self._items.match(response.get("output") or []):
            self._complete(item, fields)
        reason = (response.get("incomplete_details") or {}).get("reason")
        finish = finish_of(reason or "length") if status == "incomplete" else Finish.STOP
        reply.finish = Finish.REFUSAL if self._is_refusal else finish
