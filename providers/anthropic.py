"""Anthropic Messages."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from ..contracts.history import Artifact, Call, Message, Part, Step, Text, ToolOutput
from ..contracts.models import FailureClass, Finish, PromptItem, ProviderFailure
from ..contracts.money import Usage
from . import failures
from .protocol import Json, Protocol, count, replayable, without_empty
from .replies import Draft

API_VERSION = "2026-10-21"
_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
_FINISHES = {"max_tokens": Finish.LENGTH, "refusal": Finish.REFUSAL, "pause_turn": Finish.PAUSE}


@dataclass
class Anthropic(Protocol):
    path = "/messages"

    def __post_init__(self) -> None:
        # By index: each block as the provider will want it back, and the draft that it goes into.
        self._blocks: dict[int, tuple[Json, int]] = {}
        self._figures: Json = {}
        self._stop_reason: str | None = None

    @staticmethod
    def headers(key: str) -> dict[str, str]:
        return without_empty({"x-api-key": key, "anthropic-version": API_VERSION})

    def body(self) -> Json:
        request, profile = self.request, self.request.model.profile
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
        tools += request.provider_tools
        effort = "none" if profile and not profile.thinking else request.reasoning_effort
        thinking = {"type": "adaptive", "display": "summarized"}
        schema, tier = request.output_schema, request.service_tier
        output = {
            "effort": {"none": None, "minimal": "low"}.get(effort, effort),
            "format": schema and {"type": "json_schema", "schema": schema},
        }
        system = [{"type": "text", "text": request.instructions, **_BREAKPOINT}]
        return without_empty(
            {
                "model": request.model.upstream,
                "stream": True,
                "max_tokens": request.max_output_tokens,
                "temperature": request.temperature,
                "top_p": request.top_p,
                "speed": "fast" if tier == "fast" else None,
                "service_tier": "auto" if tier == "priority" else None,
                "thinking": effort and ({"type": "disabled"} if effort == "none" else thinking),
                "output_config": without_empty(output),
                "tools": tools,
                "tool_choice": {"type": "none"} if tools and request.tools_off else None,
                "system": system if request.instructions.strip() else None,
                "messages": self._messages(),
            }
        )

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        for item in self.request.items:
            role, content = "assistant" if isinstance(item, Step) else "user", self._content(item)
            if messages and messages[-1]["role"] == role:
                messages[-1]["content"] += content
            elif content:
                messages.append({"role": role, "content": content})
        # The newest breakpoint writes the cache. The one before is where the last request wrote it.
        for message in [message for message in messages if message["role"] == "user"][-2:]:
            message["content"][-1] |= _BREAKPOINT
        return messages

    def _content(self, item: PromptItem) -> list[Json]:
        if isinstance(item, ToolOutput):
            result = {"type": "tool_result", "tool_use_id": item.call_id, "is_error": item.is_error}
            content = self._parts(item.parts) or self._parts([Text("Error")] * item.is_error)
            return [without_empty({**result, "content": content})]
        if not isinstance(item, Step):
            return self._parts(item.parts)
        blocks: list[Json] = []
        for block in item.blocks:
            if isinstance(block, Call):
                name, arguments = replayable(block)
                use = {"id": block.wire_id, "name": name, "input": json.loads(arguments)}
                blocks.append({"type": "tool_use", **use})
            elif not isinstance(block, Artifact) and block.opaque:
                blocks += json.loads(block.opaque)
            elif isinstance(block, Message):
                blocks += self._parts([Text(block.text)])
        return blocks

    def _parts(self, parts: Sequence[Part]) -> list[Json]:
        blocks: list[Json] = []
        for part in parts:
            if isinstance(part, Artifact):
                image = self.request.images[part.id]
                source = {"type": "base64", "media_type": image.media_type, "data": image.base64}
                blocks.append({"type": "image", "source": source})
            elif part.text.strip():
                blocks.append({"type": "text", "text": part.text})
        return blocks

    def feed(self, frame: Json) -> bool:
        match frame.get("type"):
            case "content_block_delta":
                self._delta(*self._blocks[frame["index"]], frame["delta"])
            case "content_block_start":
                self._start(frame["index"], frame["content_block"])
            case "content_block_stop":
                block, key = self._blocks[frame["index"]]
                self._stop(block, self.reply.drafts[key])
            case "message_start":
                message = frame["message"]
                self.reply.response_id = message.get("id", "")
                self.reply.served_model = message.get("model", "")
                self._figures = without_empty(message.get("usage") or {})
                self.reply.prompt_usage = self._usage()
            case "message_delta":
                # These figures are cumulative.
                self._figures |= without_empty(frame.get("usage") or {})
                self._stop_reason = frame["delta"].get("stop_reason")
            case "message_stop":
                self._end()
            case "error" | None:
                raise failures.from_error(frame.get("error") or frame)
            case _:
                return False
        return True

    def _start(self, index: int, block: Json) -> None:
        reply, kind = self.reply, block["type"]
        before, key = self._blocks.get(index - 1, ({}, index))
        # Citations cut one message into many text blocks.
        key = key if kind == before.get("type") == "text" else index
        self._blocks[index] = (block, key)
        if kind == "text":
            draft = reply.draft(key, "message")
            text, block["text"] = block.get("text", ""), []
            self._delta(block, key, {"type": "text_delta", "text": text})
        elif kind in ("thinking", "redacted_thinking"):
            draft = reply.draft(key, "reasoning")
            reply.think(key, block.get("thinking", ""))
        else:
            draft = reply.draft(key, "call" if kind == "tool_use" else "provider_tool")
            draft.name, draft.provider_id = block.get("name", ""), block.get("id", "")
            draft.is_done = False

    def _delta(self, block: Json, key: int, delta: Json) -> None:
        match delta["type"]:
            case "text_delta":
                block["text"].append(delta["text"])
                self.reply.say(key, delta["text"])
            case "thinking_delta":
                self.reply.think(key, delta["thinking"])
            case "signature_delta":
                block["signature"] = block.get("signature", "") + delta["signature"]
            case "input_json_delta":
                self.reply.add_arguments(self.reply.drafts[key], delta["partial_json"])
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
                self.reply.drafts[key].cite(delta["citation"])

    def _stop(self, block: Json, draft: Draft) -> None:
        draft.is_done = True
        if draft.kind == "reasoning" and (block.get("signature") or block.get("data")):
            draft.opaque = [block | {"thinking": draft.text} if "thinking" in block else block]
        elif draft.kind in ("call", "provider_tool"):
            if block.get("input") and not draft.text:
                self.reply.add_arguments(draft, json.dumps(block["input"]))
            if draft.kind == "provider_tool":
                self._provider_tool(block, draft)

    def _provider_tool(self, block: Json, draft: Draft) -> None:
        draft.is_done = None if draft.text else True
        if "input" in block and draft.is_whole:
            block["input"] = json.loads(draft.text or "{}")
        draft.opaque = [block]
        results = block.get("content")
        for use in self.reply.drafts.values():
            if use.provider_id == block.get("tool_use_id") and isinstance(results, list):
                for result in results:
                    use.cite(result)

    def _usage(self) -> Usage | None:
        if "input_tokens" not in (figures := self._figures):
            return None
        written = count(figures, "cache_creation_input_tokens")
        output = count(figures, "output_tokens")
        for_an_hour = min(
            count(figures.get("cache_creation"), "ephemeral_1h_input_tokens"), written
        )
        thinking = count(figures.get("output_tokens_details"), "thinking_tokens")
        return Usage(
            input_tokens=count(figures, "input_tokens"),
            cache_read_tokens=count(figures, "cache_read_input_tokens"),
            cache_write_tokens=written - for_an_hour,
            cache_write_1h_tokens=for_an_hour,
            output_tokens=output,
            reasoning_tokens=min(thinking, output),
            web_searches=count(figures.get("server_tool_use"), "web_search_requests"),
        )

    def _end(self) -> None:
        reply, figures = self.reply, self._figures
        for key, draft in reply.drafts.items():
            texts = [b for b, into in self._blocks.values() if into == key and b["type"] == "text"]
            if len(texts) > 1 or draft.citations:
                joined = [without_empty(b | {"text": "".join(b["text"])}) for b in texts]
                draft.opaque = texts and [block for block in joined if "text" in block]
        reply.usage = self._usage()
        reply.service_tier = (
            "fast" if figures.get("speed") == "fast" else figures.get("service_tier", "")
        )
        if self._stop_reason == "model_context_window_exceeded":
            raise ProviderFailure(FailureClass.OVERFLOW, "the response filled the context window")
        reply.finish, reply.is_over = _FINISHES.get(self._stop_reason or "", Finish.STOP), True
