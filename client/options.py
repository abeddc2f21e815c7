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
    """What this process does for a turn while it follows that turn."""

    functions: Sequence[Function]
    """Typed functions that the model may call. They run in this process."""
    on_approval: OnApproval
    """Gets the action of a call that needs approval. Returns True, False or a `pb.Approval`."""
    on_question: OnQuestion
    """Gets the action of an `ask_user` call, and returns the answer."""
    on_credential: OnCredential
    """Is told of a credential that the turn waits for. False declines it, and anything else waits on."""
    lease_seconds: float
    """How long the turn waits if this process dies in a function. The default is 30."""


class AgentOptions(TypedDict, total=False):
    """The agent of a session."""

    model: str
    """A model that the operator has configured."""
    instructions: str
    """The system prompt."""
    tools: Sequence[str | pb.ToolRef]
    """Built-in tools, and those that the operator has configured."""
    agent: pb.Agent
    """Everything else about the agent. The options above are added to it."""
    agent_name: str
    """A stored agent, in place of all the above."""


class SessionOptions(HandlerOptions, AgentOptions, total=False):
    """For a new session."""

    user: str
    """Whose it is, for finding and erasing it."""
    workspace: str
    """Your name for a group of sessions, which share notes and can share a limit."""
    labels: Mapping[str, str]
    """Your own keys and values, by which you can find it."""
    title: str
    """Its title."""
    generate_title: bool
    """Have a model write the title."""
    max_cost_micros: int
    """The most that all of its turns may cost."""
    history: Sequence[pb.HistoryItem]
    """Earlier items to begin with, as `history()` gives them."""
    request_id: str
    """A repeat with the same id returns the same session."""


class UpdateOptions(AgentOptions, total=False):
    """For a change to a session."""

    title: str
    """The new title."""
    labels: Mapping[str, str]
    """They replace all of its labels."""
    muted_notes: Sequence[str]
    """The names of notes that its agent must not see."""


class ForkOptions(AgentOptions, total=False):
    """For a fork. What is not given is copied from the source."""

    title: str
    """The fork's title."""
    labels: Mapping[str, str]
    """The fork's labels."""
    request_id: str
    """A repeat with the same id returns the same fork."""


class TurnOptions(TypedDict, total=False):
    """For a new turn."""

    user: str
    """Who is speaking, for limits, notes, credentials and billing."""
    if_busy: pb.IfBusy.ValueType
    """What to do if a turn is running: queue (the default), reject, interrupt or steer."""
    priority: pb.InputPriority.ValueType
    """How soon a running turn takes input that steers it."""
    output_schema_json: str
    """A JSON Schema that the answer must fit."""
    max_cost_micros: int
    """The most that the turn and its delegates may cost."""
    tool_choice: str
    """For the first step: `none`, `required` or a tool's name."""
    fail_if_over_budget: bool
    """Fail at once if a budget is short, instead of waiting for more."""
    request_id: str
    """A repeat with the same id returns the same turn, even after a restart of your process."""


class RedoOptions(AgentOptions, TurnOptions, total=False):
    """For a turn that is run again in a fork."""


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
