"""Checking what a caller says of a session and its agent."""

from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from ..contracts import limits, pb
from ..contracts.config import Effort
from ..contracts.errors import Invalid
from ..contracts.models import Model
from ..contracts.text import byte_size
from ..rules.schemas import parse_schema
from ..rules.tools import SAFE_NAME
from ..tools import builtins
from . import checks
from .backend import Backend


def check_session(labels: Mapping[str, str], muted_notes: Sequence[str]) -> None:
    checks.at_most("labels", labels, limits.LABELS)
    for key, value in labels.items():
        checks.name("labels", key)
        checks.name(f"labels[{key}]", value)
    checks.at_most("muted_notes", muted_notes, limits.NOTES)
    for note in muted_notes:
        checks.name("muted_notes", note, 400)


def check_schema(field: str, text: str) -> dict[str, object]:
    if byte_size(text) > limits.AGENT_BYTES:
        raise Invalid(field, f"may have {limits.AGENT_BYTES} bytes at most")
    try:
        return parse_schema(text) if text else {}
    except ValueError as error:
        raise Invalid(field, str(error)) from None


def check_agent(backend: Backend, agent: pb.Agent, path: str = "agent", depth: int = 0) -> None:
    if agent.ByteSize() > limits.AGENT_BYTES:
        raise Invalid(path, f"may have {limits.AGENT_BYTES} bytes at most")
    models = _check_models(backend, agent, path)
    _check_settings(agent, models[0], path)
    _check_tools(backend, agent, models, path)
    check_schema(f"{path}.output_schema_json", agent.output_schema_json)
    if agent.sub_agents and depth >= limits.DELEGATION_DEPTH:
        raise Invalid(
            f"{path}.sub_agents", f"delegates nest {limits.DELEGATION_DEPTH} deep at most"
        )
    checks.at_most(f"{path}.sub_agents", agent.sub_agents, limits.TOOLS)
    _check_names(f"{path}.sub_agents", (sub.name for sub in agent.sub_agents))
    for index, sub in enumerate(agent.sub_agents):
        check_agent(backend, sub.agent, f"{path}.sub_agents[{index}].agent", depth + 1)


def _check_models(backend: Backend, agent: pb.Agent, path: str) -> list[Model]:
    def find(field: str, name: str) -> Model:
        checks.name(f"{path}.{field}", name)
        try:
            return backend.catalog.find(name)
        except LookupError as error:
            raise Invalid(f"{path}.{field}", str(error)) from None

    checks.at_most(f"{path}.fallback_models", agent.fallback_models, limits.FALLBACK_MODELS)
    models = [
        find("model", agent.model),
        *(find("fallback_models", n) for n in agent.fallback_models),
    ]
    if agent.summary_model:
        find("summary_model", agent.summary_model)
    return models


def _check_settings(agent: pb.Agent, model: Model, path: str) -> None:
    ranges = {
        "max_steps": (1, limits.STEPS),
        "max_output_tokens": (1, 2**31 - 1),
        "temperature": (0, 2),
        "top_p": (0, 1),
    }
    for field, value in agent.ListFields():
        if field.name in ranges:
            checks.between(f"{path}.{field.name}", value, *ranges[field.name])
    if agent.reasoning_effort not in ("", *get_args(Effort)):
        raise Invalid(f"{path}.reasoning_effort", f"must be one of {', '.join(get_args(Effort))}")
    if agent.service_tier not in model.tariff.prices:
        raise Invalid(f"{path}.service_tier", f"model {model.name!r} has no price for that tier")


def _check_names(field: str, names: Iterable[str], taken: Iterable[str] = ()) -> None:
    seen = set(taken)
    for index, name in enumerate(names):
        if not SAFE_NAME.fullmatch(name):
            raise Invalid(f"{field}[{index}].name", f"must match {SAFE_NAME.pattern}")
        if name in seen:
            raise Invalid(f"{field}[{index}].name", f"{name!r} is already taken")
        seen.add(name)


def _check_tools(backend: Backend, agent: pb.Agent, models: list[Model], path: str) -> None:
    config = backend.config
    checks.at_most(
        f"{path}.tools", [*agent.tools, *agent.caller_tools], limits.TOOLS - len(builtins.IMPLIED)
    )
    run_by_provider = {name for model in models for name in model.provider_tools}
    known = {*builtins.NAMES, *config.tools, *config.mcp, *run_by_provider}
    names = [ref.name for ref in agent.tools]
    for index, ref in enumerate(agent.tools):
        field = f"{path}.tools[{index}]"
        if ref.name not in known:
            choices = ", ".join(sorted(known - set(builtins.IMPLIED)))
            raise Invalid(f"{field}.name", f"unknown tool {ref.name[:100]!r}; use {choices}")
        if ref.name in names[:index]:
            raise Invalid(f"{field}.name", f"{ref.name!r} is listed twice")
        if not {ref.policy, *ref.tool_policies.values()} <= set(pb.ToolPolicy.values()):
            raise Invalid(f"{field}.policy", "is not a ToolPolicy")
        if ref.name in run_by_provider and ref.policy == pb.TOOL_POLICY_ASK:
            raise Invalid(f"{field}.policy", "the provider runs this tool without asking")
    # A caller's tool that took a listed tool's name would not take its policy.
    reserved = [*builtins.IMPLIED, *names]
    _check_names(f"{path}.caller_tools", (tool.name for tool in agent.caller_tools), reserved)
    for index, tool in enumerate(agent.caller_tools):
        field = f"{path}.caller_tools[{index}].parameters_json"
        if check_schema(field, tool.parameters_json).get("type", "object") != "object":
            raise Invalid(field, "must describe an object")
