"""A Chat Completions request, in the provider's dialect."""

import hashlib
import json
import re
from dataclasses import dataclass

from ...contracts.config import Dialect, ProviderConfig
from ...contracts.history import Part, Reasoning, Step, Text, ToolOutput
from ...contracts.models import ModelRequest, PromptItem, ToolSpec
from .. import families, provider_tools, schemas
from ..dialects import dialect_of
from ..protocol import Json, only_text, openai_tool_choice, replayable, without_empty

# Gemini wants a signature on every call, and documents this one for calls that it did not make.
_FOREIGN_CALL = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")
_LONGEST_OPENAI_ID = 40


def function_tool(tool: ToolSpec, dialect: Dialect) -> Json:
    parameters = schemas.tool_parameters(tool.parameters, dialect)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def body(config: ProviderConfig, request: ModelRequest) -> Json:
    dialect, upstream = dialect_of(config), request.model.upstream
    # Mistral's rules for a conversation are in its tokenizer, so they hold at other hosts too.
    is_mistral = dialect == "mistral" or families.is_mistral(upstream)
    tools = [function_tool(tool, dialect) for tool in request.tools]
    tools += provider_tools.definitions(config, request)
    has_new_cap = dialect in ("openai", "groq") or (dialect == "azure" and not is_mistral)
    schema = schemas.openai_output(request.output_schema, dialect)
    named = {"type": "function", "function": {"name": request.forced_tool}}
    return without_empty(
        {
            "model": upstream,
            "stream": True,
            # Mistral sends usage unasked, and refuses fields that it does not know.
            "stream_options": None if dialect == "mistral" else {"include_usage": True},
            "max_completion_tokens" if has_new_cap else "max_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "service_tier": request.service_tier,
            "prompt_cache_key": request.cache_key if dialect == "openai" else None,
            "response_format": schema
            and {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}},
            **_reasoning(request, dialect),
            **provider_tools.shared_cap(config, request),
            "tools": tools,
            "tool_choice": openai_tool_choice(request, named) if tools else None,
            "messages": _Conversation(request, dialect, is_mistral).messages(),
        }
    )


def _reasoning(request: ModelRequest, dialect: Dialect) -> Json:
    effort = request.effort
    # DeepSeek refuses to force a tool while it thinks.
    if dialect == "deepseek" and (effort == "none" or request.forced_tool):
        return {"thinking": {"type": "disabled"}}
    if effort == "none" and (
        dialect in ("vllm", "llama.cpp") or (request.model.profile and dialect == "generic")
    ):
        return {"chat_template_kwargs": {"enable_thinking": False}}
    if effort and dialect == "openrouter":
        return {"reasoning": {"effort": effort}}
    return {"reasoning_effort": families.effort_for(request.model.upstream, dialect, effort)}


@dataclass(frozen=True, slots=True)
class _Conversation:
    request: ModelRequest
    dialect: Dialect
    is_mistral: bool

    def messages(self) -> list[Json]:
        instructions = self.request.instructions
        messages = [{"role": "system", "content": instructions}] if instructions else []
        for message in filter(None, map(self._message, self.request.items)):
            follows_tool = bool(messages) and messages[-1]["role"] == "tool"
            if self.is_mistral and follows_tool and message["role"] == "user":
                # Mistral refuses a user's message directly after a tool's result.
                messages.append({"role": "assistant", "content": "OK"})
            messages.append(message)
        return messages

    def _call_id(self, wire_id: str) -> str:
        """An id that the vendor would refuse is replaced by one that is the same every time."""
        if self.is_mistral:
            fits = bool(_MISTRAL_ID.fullmatch(wire_id))
        else:
            fits = self.dialect not in ("openai", "azure") or len(wire_id) <= _LONGEST_OPENAI_ID
        return wire_id if fits else hashlib.sha256(wire_id.encode()).hexdigest()[:9]

    def _message(self, item: PromptItem) -> Json | None:
        if isinstance(item, Step):
            return self._assistant(item)
        text = only_text(item.parts)
        if isinstance(item, ToolOutput):
            content = f"Error: {text}" if item.is_error else text
            return {"role": "tool", "tool_call_id": self._call_id(item.call_id), "content": content}
        return {"role": "user", "content": [*map(self._part, item.parts)] if text is None else text}

    def _part(self, part: Part) -> Json:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if pdf := self.request.pdfs.get(part.id):
            return {"type": "file", "file": {"filename": pdf.name, "file_data": pdf.url}}
        return {"type": "image_url", "image_url": {"url": self.request.images[part.id].url}}

    def _assistant(self, step: Step) -> Json | None:
        text = "\n\n".join(message.text for message in step.messages)
        message: Json = {"role": "assistant", "content": text or None}
        for call in step.calls:
            name, arguments = replayable(call)
            sent: Json = {
                "id": self._call_id(call.wire_id),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            if call.opaque:
                sent["extra_content"] = json.loads(call.opaque)
            elif "tool_calls" not in message and self.dialect == "gemini":
                sent["extra_content"] = _FOREIGN_CALL
            message.setdefault("tool_calls", []).append(sent)
        if not text and "tool_calls" not in message:
            return None
        if "tool_calls" in message and self.dialect == "deepseek":
            message["reasoning_content"] = ""
        for block in step.blocks:
            if isinstance(block, Reasoning) and block.opaque:
                message |= _replayed(block, text)
        return message


def _replayed(reasoning: Reasoning, answer: str) -> Json:
    """Reasoning goes back in the field that it came in."""
    replay = json.loads(reasoning.opaque)
    if "details" in replay:
        return {"reasoning_details": replay["details"]}
    if replay["field"] != "content":
        return {replay["field"]: reasoning.text}
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning.text}]}
    thought |= without_empty({"signature": replay.get("signature")})
    return {"content": [thought, *[{"type": "text", "text": answer}] * bool(answer)]}
