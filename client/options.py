"""The keyword options of the client's methods, and what they become in a request."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from ..contracts import pb
from ..contracts.history import File, Image, Text
from ..contracts.messages import new_part
from ..contracts.text import well_formed
from .handlers import Function, Handlers, OnApproval, OnCredential, OnQuestion, caller_tool

Input = str | Sequence[str | Image | File | pb.Part]


class HandlerOptions(TypedDict, total=False):
    # Typed functions that the model may call. They run here, while a turn is being followed.
    functions: Sequence[Function]
    on_approval: OnApproval
    on_question: OnQuestion
    # Told of a credential that the turn waits for. False declines it, and anything else waits on.
    on_credential: OnCredential
    # How long after this process dies in a function the turn goes on without it. The default is 30.
    lease_seconds: float


class AgentOptions(TypedDict, total=False):
    model: str
    instructions: str
    # Tools that the operator has configured.
    tools: Sequence[str | pb.ToolRef]
    # Everything else about the agent. The options above are added to it.
    agent: pb.Agent
    # A stored agent, in place of all the above.
    agent_name: str


class SessionOptions(HandlerOptions, AgentOptions, total=False):
    user: str
    workspace: str
    labels: Mapping[str, str]
    title: str
    generate_title: bool
    max_cost_micros: int
    history: Sequence[pb.HistoryItem]
    request_id: str


class UpdateOptions(AgentOptions, total=False):
    title: str
    labels: Mapping[str, str]
    muted_notes: Sequence[str]


class ForkOptions(AgentOptions, total=False):
    title: str
    labels: Mapping[str, str]
    request_id: str


class TurnOptions(TypedDict, total=False):
    user: str
    if_busy: pb.IfBusy.ValueType
    priority: pb.InputPriority.ValueType
    output_schema_json: str
    max_cost_micros: int
    tool_choice: str
    fail_if_over_budget: bool
    # Give your own to make the call safe to repeat across restarts of your process.
    request_id: str


class RedoOptions(AgentOptions, TurnOptions, total=False):
    pass


# The options that are fields of an agent.
AGENT_FIELDS = ("model", "instructions", "tools")


def check(options: Mapping[str, object], kind: type) -> None:
    if unknown := sorted(options.keys() - kind.__annotations__):
        raise TypeError(f"unknown option {unknown[0]!r}; use {', '.join(kind.__annotations__)}")
    if isinstance(options.get("tools"), str):
        raise TypeError("`tools` must be a list of names")


def among(options: Mapping[str, object], kind: type) -> Any:
    return {name: value for name, value in options.items() if name in kind.__annotations__}


def fields_of(options: Mapping[str, object], request: Any) -> dict[str, Any]:
    """The options that are fields of this kind of request, apart from its agent."""
    names = request.DESCRIPTOR.fields_by_name
    return {name: value for name, value in options.items() if name in names and name != "agent"}


def handlers_of(options: HandlerOptions) -> Handlers:
    return Handlers(**among(options, HandlerOptions))


def agent_of(options: AgentOptions, functions: Sequence[Function] = ()) -> pb.Agent:
    agent = pb.Agent()
    agent.CopyFrom(options.get("agent") or agent)
    added = pb.Agent(
        model=options.get("model", ""),
        instructions=well_formed(options.get("instructions", "")),
        tools=[pb.ToolRef(name=t) if isinstance(t, str) else t for t in options.get("tools", ())],
        # A stored agent declares its own.
        caller_tools=() if options.get("agent_name") else map(caller_tool, functions),
    )
    agent.MergeFrom(added)
    return agent


def parts_of(input: Input) -> list[pb.Part]:
    pieces = [input] if isinstance(input, str | Image | File) else input
    contents = [Text(well_formed(piece)) if isinstance(piece, str) else piece for piece in pieces]
    return [each if isinstance(each, pb.Part) else new_part(each) for each in contents]
