"""A conversation as one raw prompt."""

import json
from dataclasses import replace

from ...contracts.config import ProviderConfig
from ...contracts.history import Reasoning, Step, ToolOutput
from ...contracts.models import ChatTemplate, FailureClass, ModelRequest, ProviderFailure
from ..chat.request import function_tool
from ..protocol import Json, only_text, replayable, without_empty
from .jinja import BadTemplate, render

# For a template that has no form of its own for tools, or one that the profile cannot read.
_TOOL_GUIDE = """You have these tools, each described as JSON:
{tools}
To use one, write exactly this, and then wait for its <tool_response>:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def template_of(request: ModelRequest) -> ChatTemplate:
    if not request.model.template:
        message = "the turn was accepted before its model had a chat template"
        raise ProviderFailure(FailureClass.REJECTED, message, refused=True)
    return request.model.template


def prefill_of(request: ModelRequest) -> str:
    """The rest of a call that was cut off must follow its start directly, and so has none."""
    return "" if request.carry else template_of(request).prefill


def opening(request: ModelRequest) -> str:
    """What the template writes at the start of the assistant's turn, and a little before it."""
    return _render(replace(request, tools=()), [{"role": "user", "content": "?"}])


def body(config: ProviderConfig, request: ModelRequest) -> Json:
    return without_empty(
        {
            "model": request.model.upstream,
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "stop": [*filter(None, [template_of(request).stop])],
            "prompt": _render(request, _messages(request)) + prefill_of(request),
        }
    )


def _tools(request: ModelRequest) -> list[Json]:
    return [] if request.tools_off else [function_tool(tool, "generic") for tool in request.tools]


def _render(request: ModelRequest, messages: list[Json]) -> str:
    template = template_of(request)
    variables: Json = {"tools": _tools(request) or None} if template.takes_tools else {}
    if request.effort:
        variables |= {
            "reasoning_effort": request.effort,
            "enable_thinking": request.effort != "none",
        }
    try:
        return render(template, messages, **variables)
    except BadTemplate as error:
        message = f"the chat template refused the conversation: {error}"
        raise ProviderFailure(FailureClass.REJECTED, message, refused=True) from None


def _messages(request: ModelRequest) -> list[Json]:
    template = template_of(request)
    instructions = request.instructions
    if (tools := _tools(request)) and not template.takes_tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        instructions = f"{instructions}\n\n{_TOOL_GUIDE.format(tools=listed)}".lstrip()
    role = "system" if template.takes_system else "user"
    messages = [{"role": role, "content": instructions}] if instructions else []
    names: dict[str, str] = {}
    for item in request.items:
        if isinstance(item, Step):
            names = {call.wire_id: replayable(call)[0] for call in item.calls}
            message = _assistant(item)
        elif isinstance(item, ToolOutput):
            text = f"{'Error: ' * item.is_error}{only_text(item.parts)}"
            message = {"role": "tool", "content": text}
            message |= {"tool_call_id": item.call_id, "name": names[item.call_id]}
        else:
            message = {"role": "user", "content": only_text(item.parts)}
        _append(messages, message if template.takes_tools else _as_text(message))
    return messages


def _assistant(step: Step) -> Json:
    calls = []
    for call in step.calls:
        name, arguments = replayable(call)
        function = {"name": name, "arguments": json.loads(arguments)}
        calls.append({"id": call.wire_id, "type": "function", "function": function})
    thought = "".join(block.text for block in step.blocks if isinstance(block, Reasoning))
    text = "\n\n".join(message.text for message in step.messages)
    optional = without_empty({"tool_calls": calls, "reasoning_content": thought})
    return {"role": "assistant", "content": text, **optional}


def _as_text(message: Json) -> Json:
    """A call or a result in the form that `_TOOL_GUIDE` describes."""
    if message["role"] == "tool":
        return {
            "role": "user",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>",
        }
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message.pop("tool_calls", ())
    ]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _append(messages: list[Json], message: Json) -> None:
    """Many templates want the roles to alternate, so neighbours with one role are joined."""
    if messages and messages[-1]["role"] == message["role"] != "tool":
        message = message | {"content": f"{messages.pop()['content']}\n\n{message['content']}"}
    messages.append(message)
