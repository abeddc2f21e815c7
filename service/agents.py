"""Checking what a caller says of a session and its agent."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from ..contracts import limits, pb
from ..contracts.config import DAY, Effort
from ..contracts.errors import Denied, Invalid, NoCredit, TooCostly, WrongState
from ..contracts.models import Model
from ..contracts.money import Shortfall
from ..contracts.text import byte_size
from ..contracts.turns import TurnTerms
from ..db.queries.api_keys import Tenant
from ..isolation import helpers
from ..isolation.shares import current_account
from ..process.runtime import Runtime
from ..rules import pricing
from ..rules.access import Access, agent_tree
from ..rules.admission import BALANCE
from ..rules.schemas import first_bad_schema
from ..rules.terms import terms_for
from ..rules.tools import SAFE_NAME
from ..tools import builtins
from ..tools.sandbox import tools as sandbox
from . import checks

_LONGEST_TIMEOUT = 3650 * DAY
# Digests of the sets of schemas that have passed. Over HTTP, every request brings its tools again.
_good_schemas: set[bytes] = set()
_GOOD_SCHEMAS_KEPT = 10_000


def check_session(labels: Mapping[str, str], muted_notes: Sequence[str]) -> None:
    checks.at_most("labels", labels, limits.LABELS)
    for key, value in labels.items():
        checks.name("labels", key)
        checks.name(f"labels[{key}]", value)
    checks.at_most("muted_notes", muted_notes, limits.NOTES)
    for note in muted_notes:
        checks.name("muted_notes", note, checks.NOTE_NAME_BYTES)


async def check_schemas(texts: Mapping[str, str]) -> None:
    """All the schemas of a request, by field. Call it with no lock held: it may take seconds."""
    if not (texts := {field: text for field, text in texts.items() if text}):
        return
    first = next(iter(texts))
    if sum(map(byte_size, texts.values())) > limits.AGENT_BYTES:
        raise Invalid(first, f"may have {limits.AGENT_BYTES} bytes at most")
    digest = hashlib.sha256(repr([current_account(), *texts.values()]).encode()).digest()
    if digest in _good_schemas:
        return
    try:
        bad = await helpers.run(first_bad_schema, texts, cpu_seconds=limits.SCHEMA_CHECK_SECONDS)
    except TooCostly as error:
        raise Invalid(first, f"the request's schemas cannot be checked: {error}") from None
    if bad:
        raise Invalid(*bad)
    if len(_good_schemas) >= _GOOD_SCHEMAS_KEPT:
        _good_schemas.clear()
    _good_schemas.add(digest)


async def check_schemas_of(agent: pb.Agent) -> None:
    _check_size(agent)
    texts = {}
    for path, member in agent_tree(agent):
        texts[f"{path}.output_schema_json"] = member.output_schema_json
        for index, tool in enumerate(member.caller_tools):
            texts[f"{path}.caller_tools[{index}].parameters_json"] = tool.parameters_json
    await check_schemas(texts)


def _check_size(agent: pb.Agent) -> None:
    if agent.ByteSize() > limits.AGENT_BYTES:
        raise Invalid("agent", f"may have {limits.AGENT_BYTES} bytes at most")
    if sum(1 for _ in agent_tree(agent)) > limits.SUB_AGENTS + 1:
        raise Invalid("agent.sub_agents", f"may be {limits.SUB_AGENTS} at most, at all levels")


def check_access(runtime: Runtime, access: Access, agent: pb.Agent) -> None:
    if denial := access.first_denial(runtime.config, runtime.catalog.default, agent):
        raise Denied(denial)


def check_tool_choice(runtime: Runtime, agent: pb.Agent, choice: str) -> None:
    """An MCP server's tools are known only once the turn has asked it."""
    config = runtime.config
    refs = [ref.name for ref in agent.tools if ref.policy != pb.TOOL_POLICY_DENY]
    names = [name for name in refs if name in config.tools or name in builtins.NAMES]
    names += [tool.name for tool in agent.caller_tools if tool.policy != pb.TOOL_POLICY_DENY]
    names += sandbox.NAMES if any(name in config.sandboxes for name in refs) else ()
    names += ["delegate"] * bool(agent.sub_agents)
    choices = dict.fromkeys(["auto", "none", *["required"] * bool(refs or names), *names])
    may_be_a_servers = SAFE_NAME.fullmatch(choice) and any(name in config.mcp for name in refs)
    if choice not in choices and not may_be_a_servers:
        raise Invalid(
            "tool_choice", f"must be one of {', '.join(choices)}, for this session's agent"
        )


def current_terms(
    runtime: Runtime,
    tenant: Tenant,
    agent: pb.Agent,
    tool_choice: str = "",
    output_schema_json: str = "",
    wants_title: bool = False,
) -> TurnTerms:
    """What a turn of this agent would be accepted with now. Refuses one that could not run."""
    check_access(runtime, tenant.access, agent)
    if tool_choice:
        check_tool_choice(runtime, agent, tool_choice)
    title_model = (runtime.config.title_model or "") if wants_title else None
    if title_model and not tenant.access.allows_model(runtime.config, title_model):
        title_model = ""
    payer = tenant.payer
    try:
        terms = terms_for(agent, runtime.catalog.find, payer, output_schema_json, title_model)
    except LookupError as error:
        choices = model_choices(runtime, tenant.access)
        raise WrongState(f"the session's agent cannot run: {error}{choices}") from None
    has_funds = tenant.room_micros > 0 or tenant.is_credit_due
    if not has_funds and not pricing.is_free(terms.models[0].tariff):
        shortfall = Shortfall(BALANCE, 1 - tenant.room_micros, tenant.next_credit_time)
        raise NoCredit(tenant.account_id, None if tenant.token else shortfall)
    return replace(
        terms,
        tool_choice="" if tool_choice == "auto" else tool_choice,
        tool_tariffs=payer.tool_tariffs(runtime.config, agent),
    )


def check_agent(runtime: Runtime, access: Access, agent: pb.Agent) -> None:
    """All but its schemas."""
    _check_size(agent)
    _check_member(runtime, access, agent, "agent", 0)
    check_access(runtime, access, agent)


def _check_member(runtime: Runtime, access: Access, agent: pb.Agent, path: str, depth: int) -> None:
    models = _check_models(runtime, access, agent, path)
    _check_settings(agent, models[0], path)
    _check_tools(runtime, access, agent, models, path)
    if agent.sub_agents and depth >= limits.DELEGATION_DEPTH:
        raise Invalid(
            f"{path}.sub_agents", f"delegates nest {limits.DELEGATION_DEPTH} deep at most"
        )
    checks.at_most(f"{path}.sub_agents", agent.sub_agents, limits.TOOLS)
    _check_names(f"{path}.sub_agents", (sub.name for sub in agent.sub_agents))
    for index, sub in enumerate(agent.sub_agents):
        _check_member(runtime, access, sub.agent, f"{path}.sub_agents[{index}].agent", depth + 1)


def _check_models(runtime: Runtime, access: Access, agent: pb.Agent, path: str) -> list[Model]:
    def find(field: str, name: str) -> Model:
        checks.name(f"{path}.{field}", name)
        try:
            return runtime.catalog.find(name)
        except LookupError as error:
            raise Invalid(f"{path}.{field}", f"{error}{model_choices(runtime, access)}") from None

    checks.at_most(f"{path}.fallback_models", agent.fallback_models, limits.FALLBACK_MODELS)
    models = [
        find("model", agent.model),
        *(find("fallback_models", n) for n in agent.fallback_models),
    ]
    if agent.summary_model:
        find("summary_model", agent.summary_model)
    return models


def model_choices(runtime: Runtime, access: Access) -> str:
    """The end of an error's message. It names no model that the account may not use."""
    names = [name for name in runtime.catalog.names if access.allows_model(runtime.config, name)]
    if not runtime.catalog.names:
        names = list(access.models) or ["openai/<model> or anthropic/<model>"]
    return f"; use {', '.join(names)}" if names else ""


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


def _check_tools(
    runtime: Runtime, access: Access, agent: pb.Agent, models: list[Model], path: str
) -> None:
    config = runtime.config
    checks.at_most(
        f"{path}.tools", [*agent.tools, *agent.caller_tools], limits.TOOLS - len(builtins.IMPLIED)
    )
    run_by_provider = {name for model in models for name in model.provider_tools}
    known = {*builtins.NAMES, *config.tools, *config.mcp, *config.sandboxes, *run_by_provider}
    names = [ref.name for ref in agent.tools]
    for index, ref in enumerate(agent.tools):
        field = f"{path}.tools[{index}]"
        if ref.name not in known:
            listable = sorted(known - set(builtins.IMPLIED))
            choices = ", ".join(name for name in listable if access.allows_tool(config, name))
            raise Invalid(f"{field}.name", f"unknown tool {ref.name[:100]!r}; use {choices}")
        if ref.name in names[:index]:
            raise Invalid(f"{field}.name", f"{ref.name!r} is listed twice")
        if not {ref.policy, *ref.tool_policies.values()} <= set(pb.ToolPolicy.values()):
            raise Invalid(f"{field}.policy", "is not a ToolPolicy")
        if ref.name in run_by_provider and ref.policy == pb.TOOL_POLICY_ASK:
            raise Invalid(f"{field}.policy", "the provider runs this tool without asking")
    if len(sandboxes := config.sandboxes.keys() & names) > 1:
        raise Invalid(f"{path}.tools", "may have only one sandbox, since a session has one folder")
    # A caller's tool that took a listed tool's name would not take its policy.
    reserved = [*builtins.IMPLIED, *names, *(sandbox.NAMES if sandboxes else ())]
    _check_names(f"{path}.caller_tools", (tool.name for tool in agent.caller_tools), reserved)
    for index, tool in enumerate(agent.caller_tools):
        field = f"{path}.caller_tools[{index}]"
        if tool.policy not in pb.ToolPolicy.values():
            raise Invalid(f"{field}.policy", "is not a ToolPolicy")
        checks.between(f"{field}.timeout_seconds", tool.timeout_seconds, 0, _LONGEST_TIMEOUT)
