"""A request in the form of OpenAI Responses. Nothing is stored at the provider."""

import json

from ...contracts.config import ProviderConfig
from ...contracts.history import (
    Call,
    Message,
    Part,
    ProviderTool,
    Reasoning,
    Step,
    Text,
    ToolOutput,
)
from ...contracts.models import ModelRequest
from .. import families, provider_tools, schemas
from ..dialects import dialect_of
from ..protocol import Json, only_text, openai_tool_choice, replayable, without_empty

# OpenAI refuses a lower cap.
_LEAST_OUTPUT_TOKENS = 16


def body(config: ProviderConfig, request: ModelRequest) -> Json:
    dialect, upstream = dialect_of(config), request.model.upstream
    tools = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": schemas.tool_parameters(tool.parameters, dialect),
            "strict": False,
        }
        for tool in request.tools
    ]
    tools += provider_tools.definitions(config, request)
    effort = families.effort_for(upstream, dialect, request.effort)
    summary = {} if effort == "none" else {"summary": "auto"}
    schema = schemas.openai_output(request.output_schema, dialect)
    output = {"type": "json_schema", "name": "output", "schema": schema, "strict": False}
    named = {"type": "function", "name": request.forced_tool}
    return without_empty(
        {
            "model": upstream,
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"] * families.may_reason(upstream),
            "max_output_tokens": max(request.max_output_tokens, _LEAST_OUTPUT_TOKENS),
            "temperature": request.temperature,
            "top_p": request.top_p,
            "service_tier": request.service_tier,
            "prompt_cache_key": request.cache_key,
            "reasoning": effort and {"effort": effort, **summary},
            "text": schema and {"format": output},
            "instructions": request.instructions,
            **provider_tools.shared_cap(config, request),
            "tools": tools,
            "tool_choice": openai_tool_choice(request, named) if tools else None,
            "input": _input(request),
        }
    )


def step_input(step: Step) -> list[Json]:
    """A step as input items, without the ids that would refer to the provider's storage."""
    items: list[Json] = []
    for block in step.blocks:
        if isinstance(block, Reasoning | ProviderTool) and block.opaque:
            items.append(json.loads(block.opaque))
        elif isinstance(block, Message):
            message = {"type": "message", "role": "assistant", "content": block.text}
            items.append(without_empty({**message, "phase": block.declared_phase}))
        elif isinstance(block, Call):
            name, arguments = replayable(block)
            call = {"call_id": block.wire_id, "name": name, "arguments": arguments}
            items.append({"type": "function_call", **call, **json.loads(block.opaque or "{}")})
    return items


def _input(request: ModelRequest) -> list[Json]:
    items: list[Json] = []
    # A result goes to whoever made the call, which may be a program that the provider runs.
    callers: Json = {}
    for item in request.items:
        if isinstance(item, Step):
            items += (said := step_input(item))
            callers = {call["call_id"]: call["caller"] for call in said if "caller" in call}
            continue
        text = only_text(item.parts)
        content = [_part(request, part) for part in item.parts] if text is None else text
        if isinstance(item, ToolOutput):
            output = f"Error: {text}" if item.is_error and text is not None else content
            result = {"type": "function_call_output", "call_id": item.call_id, "output": output}
            items.append(result | without_empty({"caller": callers.get(item.call_id)}))
        else:
            items.append({"type": "message", "role": "user", "content": content})
    return items


def _part(request: ModelRequest, part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if pdf := request.pdfs.get(part.id):
        return {"type": "input_file", "filename": pdf.name, "file_data": pdf.url}
    return {"type": "input_image", "image_url": request.images[part.id].url, "detail": "auto"}
