"""The operator's Python functions as tools."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from ..contracts.config import Config, PythonToolConfig, first_problem
from ..contracts.history import Call
from ..contracts.models import ToolSpec
from ..credentials.vault import Credential
from ..isolation.functions import call_function
from ..isolation.threads import BLOCKING_CALLS
from ..rules.signatures import Signature
from .context import ToolContext, ToolError
from .jobs import result_of
from .tool import ExternalTool, Result, load_plugin


def load_functions(config: Config) -> dict[str, ExternalTool]:
    return {
        name: load_plugin(
            rules.function, config.folder, f"tools.{name}", partial(_tool, name, rules)
        )
        for name, rules in config.tools.items()
    }


def _tool(name: str, rules: PythonToolConfig, function: Callable[..., Any]) -> ExternalTool:
    signature = Signature(function)

    async def run(call: Call, context: ToolContext, credential: Credential | None) -> Result:
        context = replace(context, credential=credential.value if credential else None)
        try:
            bound = signature.bind(call.arguments, context)
        except ValidationError as error:
            raise ToolError(f"Invalid arguments: {first_problem(error)}") from None
        return await result_of(await call_function(bound, BLOCKING_CALLS), name, context)

    spec = ToolSpec(name, signature.description, signature.parameters)
    needs = name if rules.credential else ""
    # The hint may be a string, or a union.
    starts_jobs = bool(re.search(r"\bJob\b", str(inspect.signature(function).return_annotation)))
    return ExternalTool(
        spec, rules, run, credential_name=needs, billed_as=name, starts_jobs=starts_jobs
    )
