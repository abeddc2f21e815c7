"""What a request for a response asks for, and the agent and terms that it comes to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from ..contracts import pb
from ..contracts.errors import Invalid, NotFound
from ..contracts.progress import Needs
from ..contracts.turns import TurnSetup
from ..db.queries.agents import get_agent
from ..db.queries.sessions import read_agent
from ..process.node import Node
from ..rules import responses as rules
from ..rules.agent_names import AgentName
from ..rules.responses import InputItem
from ..turns.responses import NewResponse
from .access import Caller
from .agents import check_agent, check_schemas_of, current_terms, model_choices


@dataclass(frozen=True, slots=True)
class Asked:
    # A configured model or a stored agent. Without one, that of the response that this one
    # follows runs, or else the session's own agent.
    model: str
    # Its instructions and functions are added to that agent's, and its other fields replace them.
    agent: pb.Agent
    # The agent's own tools are not to be used.
    only_functions: bool
    tool_choice: str
    one_call_per_step: bool
    may_compact: bool
    items: Sequence[InputItem]
    previous_response_id: str
    conversation_id: str
    user: str
    cache_key: str
    is_stored: bool
    is_background: bool
    is_streamed: bool
    request_id: str
    # Of the request as it was sent.
    digest: bytes
    # These are only kept, to be shown again.
    settings: Mapping[str, object]
    input_json: str


async def new_response(
    node: Node, caller: Caller, asked: Asked, session: pb.Session, *, in_conversation: bool
) -> NewResponse:
    agent, stored = await _base_agent(node, caller, asked.model, session)
    _add_request(agent, asked)
    for tool in agent.caller_tools if not in_conversation else ():
        tool.timeout_seconds = tool.timeout_seconds or node.config.http.function_seconds
    check_agent(node.runtime, caller.own.access, agent)
    await check_schemas_of(asked.agent)
    terms = replace(
        current_terms(node.runtime, caller.own, agent, asked.tool_choice),
        agent_name=stored.name,
        agent_version=stored.version,
        one_call_per_step=asked.one_call_per_step,
        may_compact=asked.may_compact,
    )
    for name in ("temperature", "top_p"):
        is_changed = asked.agent.HasField(name) and getattr(asked.agent, name) != 1
        if is_changed and not terms.models[0].sampling:
            raise Invalid(name, f"is not taken by the model {terms.models[0].name!r}")
    is_live = asked.is_streamed and not asked.is_background
    is_whole = not (asked.previous_response_id or asked.conversation_id)
    shown_model = asked.model or session.agent_name or terms.models[0].name
    return NewResponse(
        model=asked.model,
        setup=TurnSetup(agent, terms),
        needs=Needs(
            fails_if_over_budget=not asked.is_background,
            live_answer="" if not is_live else "json" if terms.output_schema_json else "text",
            is_response=True,
        ),
        user=asked.user or session.user,
        in_conversation=in_conversation,
        kept_for=None
        if asked.is_stored
        else timedelta(seconds=node.config.retention.unstored_seconds),
        settings_json=json.dumps({**asked.settings, "model": shown_model}, ensure_ascii=False),
        input_json=asked.input_json,
        request_digest=caller.own.key_id.encode() + asked.digest,
        input_digest=rules.digest(asked.items) if is_whole else None,
    )


async def _base_agent(
    node: Node, caller: Caller, model: str, session: pb.Session
) -> tuple[pb.Agent, AgentName]:
    """With its name and version, if it is a stored one."""
    agent, name = pb.Agent(model=model), AgentName("")
    if not model:
        if session.agent_name:
            own = await read_agent(node.pool, session.id)
            return pb.Agent.FromString(own.agent), AgentName(own.name, own.version)
        agent.CopyFrom(session.agent)
        return agent, name
    try:
        node.runtime.catalog.find(model)
    except LookupError:
        try:
            stored = await get_agent(node.pool, caller.account_id, AgentName.parse(model))
        except (Invalid, NotFound):
            choices = model_choices(node.runtime, caller.own.access)
            raise NotFound(
                "model", model, f"{choices}, or a stored agent" if choices else ""
            ) from None
        agent, name = stored.agent, AgentName(stored.name, stored.version)
    # The system messages that opened a conversation are its session's own instructions.
    if not session.agent_name:
        agent.instructions = _joined(agent.instructions, session.agent.instructions)
    return agent, name


def _joined(*instructions: str) -> str:
    return "\n\n".join(filter(None, instructions))


def _add_request(agent: pb.Agent, asked: Asked) -> None:
    instructions = _joined(agent.instructions, asked.agent.instructions)
    own = {tool.name: tool for tool in agent.caller_tools}
    agent.ClearField("caller_tools")
    agent.MergeFrom(asked.agent)
    agent.instructions = instructions
    # A client must declare a function in order to run it, but cannot lift the agent's policy on it.
    for tool in agent.caller_tools:
        if known := own.pop(tool.name, None):
            tool.policy, tool.timeout_seconds = known.policy, known.timeout_seconds
    if asked.only_functions:
        agent.ClearField("tools")
        agent.ClearField("sub_agents")
    else:
        agent.caller_tools.extend(own.values())
