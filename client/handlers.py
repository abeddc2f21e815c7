"""Answering a turn's actions with local functions and callbacks."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..contracts import pb
from ..contracts.history import Text
from ..contracts.text import one_line
from ..rules.signatures import Signature, result_content

Function = Callable[..., Any]
Decision = bool | pb.Approval
OnApproval = Callable[[pb.Action], Decision | Awaitable[Decision]]
OnQuestion = Callable[[pb.Action], str | Awaitable[str]]


def caller_tool(function: Function) -> pb.CallerTool:
    signature = Signature(function)
    return pb.CallerTool(
        name=function.__name__,
        description=signature.description,
        parameters_json=json.dumps(signature.parameters),
    )


async def _call(function: Function, /, *arguments: object, **named: object) -> Any:
    """A plain function runs in a thread, so it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **named)
    result = await asyncio.to_thread(function, *arguments, **named)
    return await result if inspect.isawaitable(result) else result


@dataclass(frozen=True)
class Handlers:
    functions: Sequence[Function] = ()
    on_approval: OnApproval | None = None
    on_question: OnQuestion | None = None

    def __bool__(self) -> bool:
        return bool(self.functions or self.on_approval or self.on_question)

    async def answer(self, action: pb.Action) -> pb.ResolveActionRequest | None:
        """None leaves the action for someone else."""
        request = pb.ResolveActionRequest(action_id=action.id)
        function = next((f for f in self.functions if f.__name__ == action.call.name), None)
        if action.kind == pb.ACTION_KIND_CALLER_TOOL and function:
            request.tool_result.CopyFrom(await _run(function, action.call))
        elif action.kind == pb.ACTION_KIND_APPROVAL and self.on_approval:
            decision = await _call(self.on_approval, action)
            is_full = isinstance(decision, pb.Approval)
            request.approval.CopyFrom(
                decision if is_full else pb.Approval(approved=decision is True)
            )
        elif action.kind == pb.ACTION_KIND_QUESTION and self.on_question:
            request.answer = await _call(self.on_question, action)
        else:
            return None
        return request


async def _run(function: Function, call: pb.ToolCall) -> pb.ToolResult:
    try:
        value = await _call(function, **Signature(function).bind(call.arguments_json))
    except Exception as error:
        problem = one_line(f"{type(error).__name__}: {error}", 2000)
        return pb.ToolResult(content=[pb.Part(text=problem)], is_error=True)
    return pb.ToolResult(
        content=[
            pb.Part(text=part.text)
            if isinstance(part, Text)
            else pb.Part(blob=pb.Blob(data=part.data))
            for part in result_content(value)
        ]
    )
