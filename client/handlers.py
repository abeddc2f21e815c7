"""Answering a turn's actions with local functions and callbacks."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from ..contracts import limits, pb
from ..contracts.history import Text
from ..contracts.messages import new_part
from ..contracts.text import one_line
from ..contracts.tool_context import ToolContext
from ..isolation.functions import run_function
from ..rules.signatures import Signature, name_of

Function = Callable[..., Any]
Decision = bool | pb.Approval
OnApproval = Callable[[pb.Action], Decision | Awaitable[Decision]]
OnCredential = Callable[[pb.Action], object]
OnQuestion = Callable[[pb.Action], str | Awaitable[str]]


def _signature(function: Function) -> Signature:
    try:
        return Signature(function)
    except TypeError as error:
        raise TypeError(f"{name_of(function)} cannot be a tool: {error}") from None


class _Idempotent(partial[Any]):
    """The same function, with a mark."""


def idempotent(function: Function) -> Function:
    """Declare that a function may run twice. If its process dies in a call, another runs it again."""
    return _Idempotent(function)


def caller_tool(
    function: Function,
    *,
    policy: pb.ToolPolicy.ValueType = pb.TOOL_POLICY_UNSPECIFIED,
    timeout_seconds: float = 0,
) -> pb.CallerTool:
    """The function as an agent declares it, for a tool worker to run."""
    signature = _signature(function)
    return pb.CallerTool(
        name=name_of(function),
        description=signature.description,
        parameters_json=json.dumps(signature.parameters),
        idempotent=isinstance(function, _Idempotent),
        policy=policy,
        timeout_seconds=timeout_seconds,
    )


async def _call(function: Function, /, *arguments: object) -> Any:
    """A plain function runs in a thread, so it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    result = await asyncio.to_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result


class Handlers:
    def __init__(
        self,
        functions: Sequence[Function] = (),
        on_approval: OnApproval | None = None,
        on_question: OnQuestion | None = None,
        on_credential: OnCredential | None = None,
        lease_seconds: float = 30,
        threads: Executor | None = None,
    ) -> None:
        """Raises TypeError for a function that cannot be a tool."""
        self._signatures = {name_of(function): _signature(function) for function in functions}
        self.on_approval = on_approval
        self.on_question = on_question
        self.on_credential = on_credential
        self.lease_seconds = lease_seconds
        self._threads = threads

    def __bool__(self) -> bool:
        return bool(self._signatures or self.on_approval or self.on_question or self.on_credential)

    def runs(self, action: pb.Action) -> bool:
        """Whether the action is a call of one of the functions."""
        return action.kind == pb.ACTION_KIND_CALLER_TOOL and action.call.name in self._signatures

    async def answer(self, action: pb.Action) -> pb.ResolveActionRequest | None:
        """None leaves the action for someone else."""
        request = pb.ResolveActionRequest(action_id=action.id)
        if self.runs(action):
            request.tool_result.CopyFrom(
                await _run(self._signatures[action.call.name], action, self._threads)
            )
        elif action.kind == pb.ACTION_KIND_APPROVAL and self.on_approval:
            decision = await _call(self.on_approval, action)
            is_full = isinstance(decision, pb.Approval)
            request.approval.CopyFrom(
                decision if is_full else pb.Approval(approved=decision is True)
            )
        elif action.kind == pb.ACTION_KIND_QUESTION and self.on_question:
            request.answer = await _call(self.on_question, action)
        elif action.kind == pb.ACTION_KIND_CREDENTIAL and self.on_credential:
            if await _call(self.on_credential, action) is not False:
                return None
            request.approval.SetInParent()
        else:
            return None
        return request


async def _run(signature: Signature, action: pb.Action, threads: Executor | None) -> pb.ToolResult:
    who = (action.account_id, action.session_id, action.turn_id, action.workspace, action.user)
    context = ToolContext(action.call.id, *who, action.has_other_user)
    try:
        content = await run_function(signature.bind(action.call.arguments_json, context), threads)
    except Exception as error:
        problem = one_line(f"{type(error).__name__}: {error}", 2000)
        return pb.ToolResult(content=[pb.Part(text=problem)], is_error=True)
    if len(content) > limits.PARTS:
        # The service would refuse so many parts.
        text = "\n".join(part.text for part in content if isinstance(part, Text))
        content = [Text(text), *(part for part in content if not isinstance(part, Text))]
    return pb.ToolResult(content=map(new_part, content))
