"""Chat Completions. Every dialect's frames are understood; the dialect shapes only the request."""

import json
from urllib.parse import urlsplit

from ..contracts.config import Dialect
from ..contracts.history import Part, Reasoning, Step, Text, ToolOutput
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
from .replies import Draft

_HOSTS: dict[str | None, Dialect] = {
    "api.openai.com": "openai",
    "api.deepseek.com": "deepseek",
    "generativelanguage.googleapis.com": "gemini",
    "openrouter.ai": "openrouter",
}
_FINISHES = {"length": Finish.LENGTH, "content_filter": Finish.REFUSAL}
_FAILED_FINISHES = ("error", "abort", "insufficient_system_resource")
# Gemini wants a signature on every call, and documents this one for calls that it did not make.
_FOREIGN_CALL = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Chat(Protocol):
    path = "/chat/completions"
    _is_refusal = False
    _last_call: Draft | None = None

    @property
    def _dialect(self) -> Dialect:
        return self.config.dialect or _HOSTS.get(urlsplit(self.config.base_url).hostname, "generic")

    def body(self) -> Json:
        request, dialect = self.request, self._dialect
        system = [{"role": "system", "content": request.instructions}] * bool(request.instructions)
        tools = [
            {
                "type": "function",
                "function": {
                    "name": t.name,
                    "description": t.description,
                    "parameters": t.parameters,
                },
            }
            for t in request.tools
        ]
        cap = "max_completion_tokens" if dialect == "openai" else "max_tokens"
        schema = request.output_schema
        return without_empty(
            {
                "model": request.model.upstream,
                "stream": True,
                "stream_options": {"include_usage": True},
                cap: request.max_output_tokens,
                "temperature": request.temperature,
                "top_p": request.top_p,
                "service_tier": request.service_tier,
                "prompt_cache_key": request.cache_key if dialect == "openai" else None,
                "response_format": schema
                and {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}},
                **self._reasoning(dialect),
                "tools": [*tools, *request.provider_tools],
                "tool_choice": "none" if tools and request.tools_off else None,
                "messages": [*system, *filter(None, map(self._message, request.items))],
            }
        )

    def _reasoning(self, dialect: Dialect) -> Json:
        profile = self.request.model.profile
        effort = "none" if profile and not profile.thinking else self.request.reasoning_effort
        if effort == "none" and dialect == "deepseek":
            return {"thinking": {"type": "disabled"}}
        if effort == "none" and (
            dialect in ("vllm", "llama.cpp") or (profile and dialect == "generic")
        ):
            return {"chat_template_kwargs": {"enable_thinking": False}}
        if effort and dialect == "openrouter":
            return {"reasoning": {"effort": effort}}
        return {"reasoning_effort": effort}

    def _message(self, item: PromptItem) -> Json | None:
        if isinstance(item, Step):
            return self._assistant(item)
        text = only_text(item.parts)
        if isinstance(item, ToolOutput):
            content = f"Error: {text}" if item.is_error else text
            return {"role": "tool", "tool_call_id": item.call_id, "content": content}
        return {"role": "user", "content": [*map(self._part, item.parts)] if text is None else text}

    def _part(self, part: Part) -> Json:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        return {"type": "image_url", "image_url": {"url": self.request.images[part.id].url}}

    def _assistant(self, step: Step) -> Json | None:
        text = "\n\n".join(message.text for message in step.messages)
        message: Json = {"role": "assistant", "content": text or None}
        for call in step.calls:
            name, arguments = replayable(call)
            function = {"name": name, "arguments": arguments}
            sent: Json = {"id": call.wire_id, "type": "function", "function": function}
            if call.opaque:
                sent["extra_content"] = json.loads(call.opaque)
            elif "tool_calls" not in message and self._dialect == "gemini":
                sent["extra_content"] = _FOREIGN_CALL
            message.setdefault("tool_calls", []).append(sent)
        if not text and "tool_calls" not in message:
            return None
        if "tool_calls" in message and self._dialect == "deepseek":
            message["reasoning_content"] = ""
        for block in step.blocks:
            if isinstance(block, Reasoning) and block.opaque:
                replay = json.loads(block.opaque)
                if "details" in replay:
                    message["reasoning_details"] = replay["details"]
                else:
                    message[replay["field"]] = block.text
        return message

    def feed(self, frame: Json) -> bool:
        reply, is_progress = self.reply, False
        if error := frame.get("error"):
            raise failures.from_error(error)
        if not reply.response_id:
            is_progress = bool(frame.get("id"))
            reply.response_id, reply.served_model = frame.get("id", ""), frame.get("model", "")
        if tier := frame.get("service_tier"):
            reply.service_tier = tier
        if choices := frame.get("choices"):
            choice = choices[0]
            if delta := choice.get("delta"):
                is_progress |= self._delta(delta)
            if reason := choice.get("finish_reason"):
                if reason in _FAILED_FINISHES:
                    raise failures.from_error(
                        choice.get("error") or f"the stream ended in {reason}"
                    )
                usual = Finish.REFUSAL if self._is_refusal else Finish.STOP
                reply.finish, is_progress = _FINISHES.get(reason, usual), True
        if (usage := frame.get("usage")) and usage.get("prompt_tokens") is not None:
            self._usage(usage)
        return is_progress

    def _delta(self, delta: Json) -> bool:
        reply, text = self.reply, delta.get("content")
        if text and len(delta) == 1:
            reply.say("message", text)
            return True
        for name in ("reasoning_content", "reasoning"):
            if thought := delta.get(name):
                reply.think("reasoning", thought)
                draft = reply.drafts["reasoning"]
                draft.opaque = draft.opaque or {"field": name}
                break
        for detail in delta.get("reasoning_details") or ():
            self._detail(reply.draft("reasoning", "reasoning"), detail)
        if text := text or delta.get("refusal"):
            self._is_refusal |= bool(delta.get("refusal"))
            reply.say("message", text)
        for annotation in delta.get("annotations") or ():
            reply.draft("message", "message").cite(annotation.get("url_citation") or {})
        for fragment in delta.get("tool_calls") or ():
            self._call_fragment(fragment)
        return any(value for name, value in delta.items() if name != "role")

    def _detail(self, draft: Draft, detail: Json) -> None:
        """OpenRouter streams each reasoning block in pieces, and wants the blocks back whole."""
        draft.opaque = draft.opaque or {}
        details: list[Json] = draft.opaque.setdefault("details", [])
        last = details[-1] if details else {}
        is_same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if not is_same or "data" in detail:
            details.append(detail)
            return
        for name, value in without_empty(detail).items():
            last[name] = (last.get(name) or "") + value if name in ("text", "summary") else value

    def _call_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        index, given_id = fragment.get("index"), fragment.get("id")
        at_index = [d for key, d in self.reply.drafts.items() if _is_call_at(key, index)]
        draft = at_index[-1] if at_index else self._last_call if index is None else None
        # Some servers give every call index 0, or none: then a name starts the next call.
        if draft and name and draft.name:
            is_other = (given_id and given_id != draft.provider_id) or name != draft.name
            draft = None if is_other or (arguments.strip() and draft.is_whole) else draft
        draft = self._last_call = draft or self.reply.draft((index, len(self.reply.drafts)), "call")
        draft.name, draft.provider_id = name or draft.name, draft.provider_id or given_id or ""
        draft.opaque = fragment.get("extra_content") or draft.opaque
        self.reply.add_arguments(draft, arguments)

    def _usage(self, usage: Json) -> None:
        prompt, details = count(usage, "prompt_tokens"), usage.get("prompt_tokens_details")
        completion = count(usage, "completion_tokens")
        # Gemini counts thinking in the total alone.
        output = max(completion, count(usage, "total_tokens") - prompt)
        self.reply.usage = inclusive_usage(
            prompt,
            count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
            count(details, "cache_write_tokens"),
            output,
            count(usage.get("completion_tokens_details"), "reasoning_tokens")
            or output - completion,
        )

    def done(self) -> None:
        # Gateways also say this after losing their upstream, so alone it proves nothing.
        are_whole = all(d.is_whole for d in self.reply.drafts.values() if d.kind == "call")
        if are_whole and (self.reply.usage or self._dialect == "ollama"):
            self.reply.finish = self.reply.finish or Finish.STOP
        self.reply.is_over = True


def _is_call_at(key: object, index: object) -> bool:
    return isinstance(key, tuple) and index is not None and key[0] == index
