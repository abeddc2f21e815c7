"""A request in Anthropic's form."""

import json
from collections.abc import Sequence

from ...contracts.config import ProviderConfig
from ...contracts.history import Artifact, Call, Message, Part, Step, Text, ToolOutput
from ...contracts.models import ModelRequest, PromptItem
from .. import families, provider_tools, schemas
from ..protocol import Json, replayable, without_empty

API_VERSION = "2026-10-21"
# The type of a stored block that is no content. It names the container of a step's unfinished code.
CONTAINER = "container"
_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
_FAST_BETA = "fast-mode-2026-02-01"
_TOOL_BETAS = {
    "advisor_20260301": "advisor-tool-2026-03-01",
    "code_execution_20250522": "code-execution-2025-05-22",
    "mcp_toolset": "mcp-client-2025-11-20",
}
_LEAST_BUDGET = 1024
_BUDGETS = {
    "minimal": 1024,
    "low": 2048,
    "medium": 4096,
    "high": 16384,
    "xhigh": 32768,
    "max": 65536,
}


def headers(key: str) -> dict[str, str]:
    return without_empty({"x-api-key": key, "anthropic-version": API_VERSION})


def beta_headers(body: Json) -> dict[str, str]:
    betas = [_TOOL_BETAS.get(tool.get("type")) for tool in body.get("tools", ())]
    betas.append(_FAST_BETA if body.get("speed") == "fast" else None)
    return without_empty({"anthropic-beta": ",".join(filter(None, betas))})


def body(config: ProviderConfig, request: ModelRequest) -> Json:
    tools = [
        {
            "name": tool.name,
            "description": tool.description,
            "input_schema": schemas.anthropic_tool_parameters(tool.parameters),
        }
        for tool in request.tools
    ]
    tools += provider_tools.definitions(config, request)
    thinking, effort = _thinking(request)
    schema, tier = schemas.anthropic_output(request.output_schema), request.service_tier
    output = {"effort": effort, "format": schema and {"type": "json_schema", "schema": schema}}
    system = [{"type": "text", "text": request.instructions, **_BREAKPOINT}]
    messages, container = _messages(request)
    return without_empty(
        {
            "model": request.model.upstream,
            "stream": True,
            "max_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "speed": "fast" if tier == "fast" else None,
            "service_tier": "auto" if tier == "priority" else None,
            "thinking": thinking,
            "output_config": without_empty(output),
            "container": container,
            "tools": tools,
            "tool_choice": _tool_choice(request) if tools else None,
            "system": system if request.instructions.strip() else None,
            "messages": messages,
        }
    )


def _tool_choice(request: ModelRequest) -> Json | None:
    if request.tools_off:
        return {"type": "none"}
    if request.forced_tool == "required":
        return {"type": "any"}
    return {"type": "tool", "name": request.forced_tool} if request.forced_tool else None


def _thinking(request: ModelRequest) -> tuple[Json, str]:
    """The thinking setting and the effort that come closest to what was asked."""
    model, asked = families.claude(request.model.upstream), request.effort
    if not asked or not model.thinking:
        return {}, ""
    if asked == "none" and model.off:
        return {"type": model.off}, ""
    effort = families.nearest(asked, model.efforts)
    if model.thinking == "adaptive":
        return {"type": "adaptive", "display": "summarized"}, effort
    if request.forced_tool:
        # Anthropic refuses that beside a budget for thinking.
        return {}, effort
    # The budget is a part of the output cap, and a quarter of that is left for the answer.
    budget = min(_BUDGETS[asked], request.max_output_tokens * 3 // 4)
    return {"type": "enabled", "budget_tokens": budget} if budget >= _LEAST_BUDGET else {}, effort


def _messages(request: ModelRequest) -> tuple[list[Json], str]:
    """The messages, and the container in which the last step's code is waiting, if any."""
    messages: list[Json] = []
    container = ""
    for item in request.items:
        role, content = "user", _content(request, item)
        if isinstance(item, Step):
            container = next((b["id"] for b in content if b["type"] == CONTAINER), "")
            role, content = "assistant", [b for b in content if b["type"] != CONTAINER]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += content
        elif content:
            messages.append({"role": role, "content": content})
    # The newest breakpoint writes the cache. The one before is where the last request wrote it.
    for message in [message for message in messages if message["role"] == "user"][-2:]:
        message["content"][-1] |= _BREAKPOINT
    return messages, container


def _content(request: ModelRequest, item: PromptItem) -> list[Json]:
    if isinstance(item, ToolOutput):
        result = {"type": "tool_result", "tool_use_id": item.call_id, "is_error": item.is_error}
        content = _parts(request, item.parts) or _parts(request, [Text("Error")] * item.is_error)
        return [without_empty({**result, "content": content})]
    if not isinstance(item, Step):
        return _parts(request, item.parts)
    blocks: list[Json] = []
    for block in item.blocks:
        if isinstance(block, Call):
            name, arguments = replayable(block)
            use = {"id": block.wire_id, "name": name, "input": json.loads(arguments)}
            blocks.append({"type": "tool_use", **use, **json.loads(block.opaque or "{}")})
        elif not isinstance(block, Artifact) and block.opaque:
            blocks += json.loads(block.opaque)
        elif isinstance(block, Message):
            blocks += _parts(request, [Text(block.text)])
    return blocks


def _parts(request: ModelRequest, parts: Sequence[Part]) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, Artifact) and (pdf := request.pdfs.get(part.id)):
            source = {"type": "base64", "media_type": "application/pdf", "data": pdf.base64}
            blocks.append({"type": "document", "source": source})
        elif isinstance(part, Artifact):
            image = request.images[part.id]
            source = {"type": "base64", "media_type": image.media_type, "data": image.base64}
            blocks.append({"type": "image", "source": source})
        elif part.text.strip():
            blocks.append({"type": "text", "text": part.text})
    return blocks
