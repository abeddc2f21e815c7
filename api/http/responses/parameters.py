"""The body of a request for a response. A parameter is honoured, cannot change the result, or is refused."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ....contracts import limits, pb
from ....contracts.config import Effort
from ....contracts.errors import Invalid
from ....rules.responses import InputItem
from ....service import checks
from ....service.responses import Asked
from ..bodies import Json, validated


def only(*supported: object) -> AfterValidator:
    """For a parameter that is honoured with just these values."""

    def check(value: object) -> object:
        if value not in supported:
            raise ValueError(
                f"is not supported, except as {' or '.join(map(json.dumps, supported))}"
            )
        return value

    return AfterValidator(check)


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


def _function_only(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type")) != "function":
        raise ValueError(
            f"the type {str(kind)[:50]!r} is not supported; give such tools to a stored agent"
        )
    return tool


class Function(Closed):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    # Arguments are always checked against the schema before a call is given out.
    strict: bool | None = None
    defer_loading: Annotated[bool, only(False), Field(exclude=True)] = False
    allowed_callers: Annotated[list[str], only(["direct"]), Field(exclude=True)] = ["direct"]


class NamedFunction(Closed):
    type: Literal["function"]
    name: str


class AllowedTools(Closed):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[NamedFunction]


class Format(Closed):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "output"
    description: str | None = None
    json_schema: Json | None = Field(None, alias="schema")
    strict: bool = False


class Text(Closed):
    format: Format = Format()
    verbosity: Annotated[str, only("medium")] = "medium"


_Summary = Literal["auto", "concise", "detailed"]


class Reasoning(Closed):
    effort: Effort | None = None
    summary: _Summary | None = None
    generate_summary: _Summary | None = None
    context: Annotated[str, only("auto", "all_turns")] = "auto"
    mode: Annotated[str, only("standard")] = "standard"


# None of these adds to what a response of ours can hold. The model's own reasoning stays in the session.
_INCLUDABLE = (
    "reasoning.encrypted_content",
    "web_search_call.results",
    "web_search_call.action.sources",
    "file_search_call.results",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
)
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]
_Id = Annotated[
    str, BeforeValidator(lambda given: given.get("id") if isinstance(given, dict) else given)
]


class Body(Closed):
    model: str = ""
    input: Any = None
    instructions: str | None = None
    previous_response_id: str = ""
    conversation: _Id = ""
    tools: list[Annotated[Function, BeforeValidator(_function_only)]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    service_tier: str = "auto"
    truncation: Literal["auto", "disabled"] = "auto"
    metadata: Metadata = {}
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    stream: bool = False
    background: bool = False
    store: bool = True
    include: list[Annotated[str, only(*_INCLUDABLE)]] = []
    top_logprobs: Annotated[int, only(0)] = 0
    presence_penalty: Annotated[float, only(0)] = 0
    frequency_penalty: Annotated[float, only(0)] = 0
    # These cannot change the result.
    stream_options: Any = None
    prompt_cache_retention: Any = None
    client_metadata: Any = None


def checked(given: Json) -> Body:
    body = validated(Body, given)
    for name in (
        "model",
        "previous_response_id",
        "conversation",
        "user",
        "safety_identifier",
        "service_tier",
        "prompt_cache_key",
    ):
        checks.name(name, getattr(body, name))
    checks.at_most("tools", body.tools, limits.TOOLS)
    if body.conversation and body.previous_response_id:
        raise Invalid("previous_response_id", "cannot go with `conversation`")
    if not body.store and (body.conversation or body.background):
        raise Invalid(
            "store",
            f"cannot be false with `{'conversation' if body.conversation else 'background'}`",
        )
    if not (body.input or body.conversation or body.previous_response_id or body.instructions):
        raise Invalid("input", "is required")
    return body


def asked(
    body: Body, items: Sequence[InputItem], input_json: str, request_id: str, digest: bytes
) -> Asked:
    choice, allowed = _tool_choice(body)
    agent = pb.Agent(
        instructions=body.instructions or "",
        max_output_tokens=body.max_output_tokens,
        reasoning_effort=body.reasoning.effort or "",
        temperature=body.temperature,
        top_p=body.top_p,
        service_tier="" if body.service_tier in ("auto", "default") else body.service_tier,
        output_schema_json=_output_schema(body.text.format),
    )
    for tool in body.tools:
        if allowed is None or tool.name in allowed:
            schema = json.dumps(tool.parameters, ensure_ascii=False) if tool.parameters else ""
            agent.caller_tools.add(
                name=tool.name, description=tool.description, parameters_json=schema
            )
    return Asked(
        model=body.model,
        agent=agent,
        only_functions=allowed is not None,
        tool_choice=choice,
        one_call_per_step=not body.parallel_tool_calls,
        may_compact=body.truncation == "auto",
        items=items,
        previous_response_id=body.previous_response_id,
        conversation_id=body.conversation,
        user=body.safety_identifier or body.user,
        cache_key=body.prompt_cache_key,
        is_stored=body.store,
        is_background=body.background,
        is_streamed=body.stream,
        request_id=request_id,
        digest=digest,
        settings=_storable(_settings(body)),
        input_json=input_json,
    )


def _tool_choice(body: Body) -> tuple[str, set[str] | None]:
    """With the names of the only functions that may be called, if it lists them."""
    match body.tool_choice:
        case "auto" | "none" | "required" as mode:
            return mode, None
        case {"type": "function"}:
            name = validated(NamedFunction, body.tool_choice, "tool_choice").name
            if name in ("", "auto", "none", "required"):
                raise Invalid("tool_choice.name", f"a function named {name!r} cannot be chosen")
            return name, None
        case {"type": "allowed_tools"}:
            choice = validated(AllowedTools, body.tool_choice, "tool_choice")
            names = {tool.name for tool in choice.tools}
            if unknown := names - {tool.name for tool in body.tools}:
                raise Invalid("tool_choice.tools", f"{min(unknown)[:100]!r} is not among `tools`")
            return choice.mode, names
    raise Invalid("tool_choice", "must be auto, none, required, a function or allowed_tools")


def _output_schema(wanted: Format) -> str:
    if wanted.type == "text":
        return ""
    if wanted.type == "json_object":
        return '{"type": "object"}'
    if wanted.json_schema is None:
        raise Invalid("text.format.schema", "is required")
    about = {"description": wanted.description} if wanted.description else {}
    return json.dumps(about | wanted.json_schema, ensure_ascii=False)


def _settings(body: Body) -> Json:
    """What each Response object repeats of its request."""
    wanted = body.text.format
    shown = (
        wanted.model_dump(by_alias=True) if wanted.type == "json_schema" else {"type": wanted.type}
    )
    same = {
        "instructions",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "max_output_tokens",
    }
    same |= {"truncation", "metadata", "background", "store"}
    same |= {"top_logprobs", "presence_penalty", "frequency_penalty"}
    optional = ("previous_response_id", "user", "safety_identifier", "prompt_cache_key")
    summary = body.reasoning.summary or body.reasoning.generate_summary
    return {
        **body.model_dump(include=same),
        **{name: getattr(body, name) or None for name in optional},
        "conversation": {"id": body.conversation} if body.conversation else None,
        "text": {"format": shown},
        "reasoning": {"effort": body.reasoning.effort, "summary": summary},
        "temperature": 1.0 if body.temperature is None else body.temperature,
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "service_tier": "default" if body.service_tier == "auto" else body.service_tier,
        "max_tool_calls": None,
    }


def _storable(settings: Json) -> Json:
    """Tools that `tool_choice` leaves out are in no agent, so no other check sees them."""
    try:
        size = len(json.dumps(settings, ensure_ascii=False, allow_nan=False))
    except ValueError:
        raise Invalid("tools, text.format", "a schema has a number that is too large") from None
    if size > 2 * limits.AGENT_BYTES:
        raise Invalid("instructions, tools", f"may have {limits.AGENT_BYTES} bytes at most")
    return settings


_NAMES = {
    r"agent\.caller_tools(\[\d+\])\.parameters_json": r"tools\1.parameters",
    r"agent\.(?:caller_)?tools(.*)": r"tools\1",
    r"agent\.output_schema_json": "text.format.schema",
    r"agent\.(.*)": r"\1",
    r"agent": "instructions, tools",
}


def renamed(error: Invalid) -> Invalid:
    """An error in the agent that a request comes to, as one in the request."""
    for pattern, name in _NAMES.items():
        if found := re.fullmatch(pattern, error.field):
            return Invalid(found.expand(name), error.problem)
    return error
