"""The operator's Python functions as tools."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from pydantic import ValidationError

from ..contracts.config import Config, PythonToolConfig, first_problem
from ..contracts.history import Call
from ..contracts.models import ToolSpec
from ..rules.signatures import Signature, result_content
from .context import ToolContext, ToolError
from .tool import ExternalTool, Result, load_plugin

# Blocking tools have threads of their own, so that slow ones cannot hold up name look-ups.
_threads = ThreadPoolExecutor(256, "tool")


def load_functions(config: Config) -> dict[str, ExternalTool]:
    return {
        name: load_plugin(
            rules.function, config.folder, f"tools.{name}", partial(_tool, name, rules)
        )
        for name, rules in config.tools.items()
    }


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except StopIteration as error:
        # A future cannot hold this one, and would never resolve.
        raise RuntimeError("StopIteration") from error


def _tool(name: str, rules: PythonToolConfig, function: Callable[..., Any]) -> ExternalTool:
    signature = Signature(function, injected=ToolContext)

    async def run(call: Call, context: ToolContext) -> Result:
        try:
            arguments = signature.bind(call.arguments)
        except ValidationError as error:
            raise ToolError(f"Invalid arguments: {first_problem(error)}") from None
        if signature.injected_name:
            arguments[signature.injected_name] = context
        if inspect.iscoroutinefunction(function):
            value = await function(**arguments)
        else:
            in_context = partial(contextvars.copy_context().run, _call, function, arguments)
            value = await asyncio.get_running_loop().run_in_executor(_threads, in_context)
        return Result(result_content(await value if inspect.isawaitable(value) else value))

    return ExternalTool(ToolSpec(name, signature.description, signature.parameters), rules, run)
