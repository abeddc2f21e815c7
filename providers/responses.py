"""OpenAI Responses, whichever transport carries it."""

import base64
import json
from collections.abc import Hashable
from dataclasses import dataclass, replace

from ..contracts.history import Call, Image, Message, Part, Reasoning, Step, Text, ToolOutput
from ..contracts.models import Finish, PromptItem
from . import failures
from .protocol import (
    Json,
    Protocol,
    count,
    inclusive_usage,
    only_text,
    replayable,
    without_empty,
)
from .replies import Draft, Kind

_KINDS: dict[str, Kind] = {
    "message": "message",
    "reasoning": "reasoning",
    "function_call": "call",
    "custom_tool_call": "call",
}
_KEEP_ALIVES = ("keepalive", "ping", "response.queued", "response.in_progress")


def step_input(step: Step) -> list[Json]:
    """A step as input items, without the ids that would refer to the provider's storage."""
    items: list[Json] = []
    for block in step.blocks:
        if isinstance(block, Reasoning) and block.opaque:
            items.append(json.loads(block.opaque))
        elif isinstance(block, Message):
            message = {"type": "message", "role": "assistant", "content": block.text}
            items.append(without_empty({**message, "phase": block.declared_phase}))
        elif isinstance(block, Call):
            name, arguments = replayable(block)
            call = {"call_id": block.wire_id, "name": name, "arguments": arguments}
            items.append({"type": "function_call", **call})
    return items


@dataclass
class Responses(Protocol):
    path = "/responses"
    _is_refusal = False
    _searches = 0

    def __post_init__(self) -> None:
        # An item is named by its id, its call id or its index, and frames differ in which they give.
        self._keys: dict[Hashable, int] = {}
        self._with_deltas: set[int] = set()
        self._ended: set[int] = set()

    def body(self) -> Json:
        request, profile = self.request, self.request.model.profile
        tools = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": False,
            }
            for tool in request.tools
        ]
        effort = "none" if profile and not profile.thinking else request.reasoning_effort
        summary = {} if effort == "none" else {"summary": "auto"}
        schema = request.output_schema
        output = {"type": "json_schema", "name": "output", "schema": schema, "strict": False}
        return without_empty(
            {
                "model": request.model.upstream,
                "stream": True,
                "store": False,
                "include": ["reasoning.encrypted_content"],
                "max_output_tokens": request.max_output_tokens,
                "temperature": request.temperature,
                "top_p": request.top_p,
                "service_tier": request.service_tier,
                "prompt_cache_key": request.cache_key,
                "reasoning": effort and {"effort": effort, **summary},
                "text": schema and {"format": output},
                "instructions": request.instructions,
                "tools": [*tools, *request.provider_tools],
                "tool_choice": "none" if request.tools_off else None,
                "input": [sent for item in request.items for sent in self._input(item)],
            }
        )

    def _input(self, item: PromptItem) -> list[Json]:
        if isinstance(item, Step):
            return step_input(item)
        text = only_text(item.parts)
        content = [*map(self._part, item.parts)] if text is None else text
        if isinstance(item, ToolOutput):
            output = f"Error: {text}" if item.is_error and text is not None else content
            return [{"type": "function_call_output", "call_id": item.call_id, "output": output}]
        return [{"type": "message", "role": "user", "content": content}]

    def _part(self, part: Part) -> Json:
        if isinstance(part, Text):
            return {"type": "input_text", "text": part.text}
        url = self.request.images[part.id].url
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    def feed(self, frame: Json) -> bool:
        reply, kind = self.reply, frame.get("type", "")
        match kind:
            case "response.output_text.delta" | "response.refusal.delta":
                self._is_refusal |= kind == "response.refusal.delta"
                reply.say(self._streamed(frame), frame["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                reply.think(self._streamed(frame), frame["delta"])
            case "response.reasoning_summary_part.added" if frame.get("summary_index"):
                reply.think(self._streamed(frame), "\n\n")
            case "response.function_call_arguments.delta" | "response.custom_tool_call_input.delta":
                draft = reply.draft(self._key(frame), "call")
                if not draft.is_done:
                    draft.is_done = False
                    reply.add_arguments(draft, frame["delta"])
            case "response.function_call_arguments.done" | "response.custom_tool_call_input.done":
                self._arguments(reply.draft(self._key(frame), "call"), frame)
            case "response.output_item.added" | "response.output_item.done":
                self._item(frame["item"], frame.get("output_index"), kind.endswith("done"))
            case "response.created":
                reply.response_id = frame["response"].get("id", "")
            case "response.completed" | "response.incomplete" | "response.failed":
                self._end(frame["response"], kind)
            case "error" | "":
                error = frame.get("error") or frame
                headers = error.get("headers") if isinstance(error, dict) else None
                raise failures.from_error(error, frame.get("status"), headers)
        return kind not in _KEEP_ALIVES

    def _key(self, source: Json, index: int | None = None) -> int:
        ids = [source[name] for name in ("item_id", "id", "call_id") if source.get(name)]
        index = source.get("output_index", index)
        known = [self._keys[name] for name in ids if name in self._keys]
        key = known[0] if known else self._keys.get(index) if not ids else None
        if key is None:
            key = len(self._keys)
        for name in (*ids, index):
            self._keys[name] = key
        return key

    def _streamed(self, frame: Json) -> int:
        key = self._keys.get(frame.get("item_id") or "")
        key = self._key(frame) if key is None else key
        self._with_deltas.add(key)
        return key

    def _arguments(self, draft: Draft, source: Json) -> None:
        arguments = {"input": source["input"]} if "input" in source else source.get("arguments", "")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self.reply.add_arguments(draft, text, is_all=True)
        draft.name = source.get("name") or draft.name
        draft.is_done = bool(draft.name) and source.get("status") != "incomplete"

    def _item(self, item: Json, index: int | None, is_done: bool) -> None:
        reply, key, kind = self.reply, self._key(item, index), item["type"]
        if key in self._ended:
            return
        is_ours = kind == "tool_search_call" and item.get("execution") == "client"
        draft = reply.draft(key, "call" if is_ours else _KINDS.get(kind, "provider_tool"))
        draft.name = item.get("name") or draft.name or kind.removesuffix("_call")
        draft.provider_id = item.get("call_id") or draft.provider_id or item.get("id") or ""
        if item.get("phase") in ("commentary", "final_answer"):
            draft.phase = item["phase"]
        draft.is_done = is_done or bool(draft.is_done)
        if not is_done:
            return
        self._ended.add(key)
        if draft.kind == "call":
            self._arguments(draft, item)
        elif draft.kind == "message":
            self._message(key, draft, item)
        elif draft.kind == "reasoning":
            if key not in self._with_deltas:
                parts = item.get("summary") or item.get("content") or ()
                reply.think(key, "\n\n".join(part["text"] for part in parts))
            if item.get("encrypted_content") or item.get("content"):
                kept = without_empty(
                    {name: item.get(name) for name in ("content", "encrypted_content")}
                )
                draft.opaque = {"type": "reasoning", "summary": item.get("summary") or [], **kept}
        else:
            self._provider_tool(draft, item)

    def _message(self, key: int, draft: Draft, item: Json) -> None:
        for part in item.get("content") or ():
            self._is_refusal |= part.get("type") == "refusal"
            if key not in self._with_deltas:
                self.reply.say(key, part.get("text") or part.get("refusal") or "")
            for annotation in part.get("annotations") or ():
                draft.cite(annotation)

    def _provider_tool(self, draft: Draft, item: Json) -> None:
        action = dict(item.get("action") or {}) if isinstance(item.get("action"), dict) else {}
        for source in (*(action.pop("sources", None) or ()), *(item.get("results") or ())):
            draft.cite(source)
        given = {
            name: item.get(name) for name in ("arguments", "queries", "code", "revised_prompt")
        }
        self.reply.add_arguments(draft, json.dumps(action or without_empty(given)), is_all=True)
        self._searches += item["type"] == "web_search_call" and action.get("type") == "search"
        if item["type"] == "image_generation_call" and item.get("result"):
            self.reply.images.append(Image(base64.b64decode(item["result"])))

    def _end(self, response: Json, kind: str) -> None:
        reply = self.reply
        reply.response_id = response.get("id") or reply.response_id
        reply.served_model = response.get("model", "")
        reply.service_tier = response.get("service_tier", "")
        if kind != "response.failed":
            for index, item in enumerate(response.get("output") or ()):
                self._item(item, index, is_done=True)
        if usage := response.get("usage"):
            details = usage.get("input_tokens_details")
            tokens = inclusive_usage(
                count(usage, "input_tokens"),
                count(details, "cached_tokens"),
                count(details, "cache_write_tokens"),
                count(usage, "output_tokens"),
                count(usage.get("output_tokens_details"), "reasoning_tokens"),
            )
            searches = count((response.get("tool_usage") or {}).get("web_search"), "num_requests")
            reply.usage = replace(
                tokens, web_searches=searches or self._searches, generated_images=len(reply.images)
            )
        if kind == "response.failed":
            raise failures.from_error(response.get("error") or "the response failed")
        reason = (response.get("incomplete_details") or {}).get("reason")
        if self._is_refusal or reason == "content_filter":
            reply.finish = Finish.REFUSAL
        else:
            is_cut = kind == "response.incomplete" or response.get("status") == "incomplete"
            reply.finish = Finish.LENGTH if is_cut else Finish.STOP
        reply.is_over = True
