"""The schemas and settings that vendors refuse, each from their docs or their errors.

None of this shares code with `providers`, so that a mistake there is not repeated here.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from jsonschema import Draft202012Validator, SchemaError

from ...contracts.config import Dialect
from .conversations import require
from .script import Json, Request, page_count

_COMBINATIONS = {"anyOf", "oneOf", "allOf"}
_NOT_DECODABLE = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems", "prefixItems", "contains"),
    *("oneOf", "not", "nullable", "patternProperties", "propertyNames"),
}
_ALL_EFFORTS = "low medium high xhigh max"
# The thinking types and efforts of each Claude model. The first prefix that matches counts.
_CLAUDES = {
    ("haiku-4-5", "sonnet-4-5"): ("enabled disabled", ""),
    ("opus-4-5",): ("enabled disabled", "low medium high"),
    ("opus-4-6", "sonnet-4-6"): ("adaptive enabled disabled", "low medium high max"),
    ("sonnet-5-5",): ("adaptive between_tools", _ALL_EFFORTS),
    ("opus-5-", "sonnet-5-", "fable", "mythos"): ("adaptive", _ALL_EFFORTS),
    ("",): ("adaptive disabled", _ALL_EFFORTS),
}
_UNKNOWN_FIELDS: dict[Dialect, tuple[str, ...]] = {
    "mistral": ("stream_options", "max_completion_tokens", "chat_template_kwargs"),
    "groq": ("prompt_cache_key", "chat_template_kwargs"),
}


def check(request: Request, dialect: Dialect, is_verified: bool) -> None:
    """Raises Malformed."""
    if request.api == "anthropic":
        _check_anthropic(request)
    elif request.api != "openai-completions":
        _check_openai_schemas(request.body)
        _check_openai_settings(request, dialect, is_verified)
    if dialect == "mistral":
        _check_mistral(request)


def truncate_as_ollama(request: Request, window: int) -> None:
    """The oldest messages go. If the last is too long by itself, so does its beginning."""
    request.was_truncated = True
    while request.prompt_tokens > window and len(request.messages) > 1:
        del request.messages[0]
    if (tokens := request.prompt_tokens) > window:
        request.last.text = request.last.text[4 * (tokens - window // 2 - 2) :]


def _subschemas(schema: object) -> Iterator[Json]:
    """The schema and all those inside it."""
    if not isinstance(schema, dict):
        return
    yield schema
    inner = [schema.get(name) for name in ("items", "additionalProperties", "not")]
    inner += [each for name in (*_COMBINATIONS, "prefixItems") for each in schema.get(name, ())]
    for name in ("properties", "$defs", "definitions"):
        inner += schema.get(name, {}).values()
    for each in inner:
        yield from _subschemas(each)


def _is_current_draft(schema: Json) -> bool:
    return _fits_metaschema(json.dumps(schema))


# The check is slow, and each request of a session repeats its tools.
@lru_cache(256)
def _fits_metaschema(text: str) -> bool:
    try:
        Draft202012Validator.check_schema(json.loads(text))
    except SchemaError:
        return False
    return True


def _check_openai_schemas(body: Json) -> None:
    for index, tool in enumerate(body.get("tools", ())):
        function = tool.get("function", tool)
        if tool["type"] == "function" and "parameters" in function:
            subject = f"function '{function['name']}'"
            _check_openai_schema(function["parameters"], subject, f"tools[{index}].parameters")
    native = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get(
        "format"
    )
    if native:
        _check_openai_schema(native["schema"], "response_format", "response_format")


def _check_openai_schema(schema: Json, subject: str, field: str) -> None:
    def demand(condition: object, problem: str) -> None:
        require(condition, f"Invalid schema for {subject}: {problem}", field)

    demand(_is_current_draft(schema), "it is not valid under the metaschema")
    demand(
        schema.get("type") == "object" and not schema.keys() & {*_COMBINATIONS, "enum", "not"},
        "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top",
    )
    demand("properties" in schema, "object schema missing properties")
    for part in _subschemas(schema):
        demand("array" not in part.get("type", "") or "items" in part, "array schema missing items")
        demand(not re.search(r"\(\?<?[=!]", part.get("pattern", "")), "lookaround is not supported")


def _check_openai_settings(request: Request, dialect: Dialect, is_verified: bool) -> None:
    body, reasoning = request.body, request.body.get("reasoning", {})

    def refuse(field: str, is_there: object) -> None:
        require(not is_there, f"Unsupported parameter: '{field}' is not supported here.", field)

    for field in _UNKNOWN_FIELDS.get(dialect, ()):
        refuse(field, field in body)
    require(
        dialect not in ("openai", "azure") or "max_tokens" not in body,
        "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
        "max_tokens",
    )
    if request.model.startswith(("gpt-3", "gpt-4")):
        require(
            "include" not in body, "Encrypted content is not supported with this model.", "include"
        )
        refuse("reasoning.effort", "effort" in reasoning)
        refuse("reasoning_effort", "reasoning_effort" in body)
    require(
        is_verified or "summary" not in reasoning,
        "Your organization must be verified to generate reasoning summaries.",
        "reasoning.summary",
    )
    require(body.get("max_output_tokens", 16) >= 16, "the least is 16", "max_output_tokens")
    for index, tool in enumerate(body.get("tools", ())):
        require("max_uses" not in tool, "Unknown parameter.", f"tools[{index}].max_uses")


def _check_mistral(request: Request) -> None:
    for call in (call for message in request.messages for call in message.calls):
        problem = f"Tool call id was {call.id} but must be a-z, A-Z, 0-9, with a length of 9."
        require(re.fullmatch(r"[a-zA-Z0-9]{9}", call.id or ""), problem)
    roles = pairwise(message.role for message in request.messages)
    require(("tool", "user") not in roles, "Unexpected role 'user' after role 'tool'")


def _check_anthropic(request: Request) -> None:
    body = request.body
    for index, tool in enumerate(body.get("tools", ())):
        if "input_schema" in tool:
            _check_input_schema(tool["input_schema"], f"tools.{index}.custom.input_schema")
    if native := body.get("output_config", {}).get("format"):
        _check_decodable(native["schema"])
    betas = request.headers.get("anthropic-beta", "").split(",")
    is_fast = body.get("speed") == "fast"
    require(not is_fast or "fast-mode-2026-02-01" in betas, "speed: Extra inputs are not permitted")
    pages = sum(page_count(pdf) for message in request.messages for pdf in message.pdfs)
    require(pages <= 100, "A maximum of 100 PDF pages may be provided.")
    if request.model.startswith("claude-"):
        _check_claude(request.model.removeprefix("claude-"), body)


def _check_input_schema(schema: Json, field: str) -> None:
    require(_is_current_draft(schema), f"{field}: JSON schema must match draft 2020-12")
    require(schema.get("type") == "object", f"{field}.type: Field required")
    require(
        not schema.keys() & _COMBINATIONS,
        f"{field}: input_schema does not support oneOf, allOf, or anyOf at the top level",
    )
    for name in schema.get("properties", ()):
        is_plain = re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name)
        require(is_plain, f"{field}.properties: Property keys should match pattern")


def _check_decodable(schema: Json) -> None:
    def demand(condition: object, problem: str) -> None:
        require(condition, f"output_config.format.schema: {problem} is not supported")

    demand(_is_current_draft(schema), "an invalid schema")
    for part in _subschemas(schema):
        demand(not (found := part.keys() & _NOT_DECODABLE), f"{sorted(found)}")
        demand(part.get("minItems", 0) <= 1, "minItems above 1")
        demand(part.keys() & {"type", "$ref", "enum", "const", *_COMBINATIONS}, "an empty schema")
        demand("anyOf" not in part or not part.keys() & {"type", "properties"}, "anyOf with a type")
        is_open = "object" in part.get("type", "") and part.get("additionalProperties") is not False
        demand(not is_open, "an object without additionalProperties: false")
        demand(part.get("$ref") != "#", "recursion")
    for name, definition in schema.get("$defs", {}).items():
        targets = [part.get("$ref") for part in _subschemas(definition)]
        demand(f"#/$defs/{name}" not in targets, "recursion")


def _check_claude(name: str, body: Json) -> None:
    types, efforts = next(taken for names, taken in _CLAUDES.items() if name.startswith(names))
    is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    require(
        not (is_forced and name.startswith(("opus-5-5", "sonnet-5-5", "fable-5-", "mythos-5-"))),
        'tool_choice: type "tool" and "any" are not supported for this model.',
    )
    if thinking := body.get("thinking"):
        problem = "Thinking may not be enabled when tool_choice forces tool use."
        require(not (is_forced and thinking["type"] == "enabled"), problem)
        kind = thinking["type"]
        require(kind in types.split(), f'"thinking.type.{kind}" is not supported for this model.')
        fits = kind != "enabled" or 1024 <= thinking["budget_tokens"] < body["max_tokens"]
        require(fits, "budget_tokens must be at least 1024, and less than max_tokens")
    effort = body.get("output_config", {}).get("effort")
    require(
        effort in (None, *efforts.split()), f"This model does not support effort level {effort!r}."
    )
    for field in ("temperature", "top_p"):
        require(field not in body, f"{field}: Extra inputs are not permitted")
