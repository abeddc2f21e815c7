"""Doing without an optional part of a request, once the provider has refused it.

What a model takes can depend on the organisation, or on a name that tells nothing, such as that of
an Azure deployment. So the refusal is remembered, and the request is sent again without that part.
It is remembered only for that account and that value, so no tenant's request can change another's.
"""

import hashlib
import json
import re
import time
from collections.abc import Hashable

import structlog

from ..contracts.models import FailureClass, ProviderFailure
from .protocol import Json, encode, without_empty

log = structlog.get_logger()

# Optional fields by their paths, with the words by which an error names each.
_SETTINGS = {
    "include": r"\binclude\b|encrypted content is not supported",
    "reasoning.summary": r"reasoning[. ]summar",
    "reasoning.effort": r"reasoning[._ ]?effort",
    "reasoning_effort": r"reasoning[._ ]?effort",
    "thinking": r"thinking\.\w|(adaptive|extended|support) thinking",
    "output_config.effort": r"\beffort\b",
    "output_config.format": r"output_(config\.)?format|schema is too complex",
    "response_format": r"response_format|json_schema",
    "text.format": r"response_format|text\.format",
    "temperature": r"temperature",
    "top_p": r"top_p",
    "prompt_cache_key": r"prompt_cache_key",
    "stream_options": r"stream_options",
    "chat_template_kwargs": r"chat_template_kwargs",
    "max_tokens": r"max_tokens\W.*max_completion_tokens\W+instead",
    "max_completion_tokens": r"max_completion_tokens",
}
# The output cap is what the hold rests on, so it changes its name and is never left out.
_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_NOT_TAKEN = re.compile(
    r"unsupported|not (currently )?support|unknown|unrecognized|not permitted|extra_forbidden"
    r"|must be verified|deprecated|invalid schema|too complex"
    r"|must be one of|valid values|not (enabled|allowed|available)|does not (accept|allow)"
)
# On Chat Completions, some of OpenAI's models take tools only when told not to reason.
_WANTS_NO_EFFORT = re.compile(r"set reasoning_effort to \W?none")
_TOOL_FIELDS = {
    "description": re.compile(r"tools\W+\d+[\w\].]*description"),
    "schema": re.compile(
        r"schema for (function|tool)|input_schema|invalid_(function_parameters|json_schema)"
        r"|tools\W+\d+[\w\].\[]*parameters|function_declarations|schema conversion failed"
    ),
}
# Past this many tools of one request, all of them give the field up.
_MOST_SINGLE_TOOLS = 3
_DESCRIPTION_CHARACTERS = 1024
_REMEMBERED_SECONDS = 3600
_MOST_REMEMBERED = 10_000


def _value(body: Json, path: str) -> object:
    table, _, name = path.rpartition(".")
    return (body.get(table, {}) if table else body).get(name)


def _digest(value: object) -> bytes:
    return hashlib.sha256(encode(value)).digest()


class Concessions:
    """For one provider. Refusals hold within a `scope`. A `body` is as it was first built."""

    def __init__(self) -> None:
        # Until when each refusal is remembered, oldest first.
        self._refused: dict[Hashable, float] = {}

    def _has(self, *refusal: Hashable) -> bool:
        return self._refused.get(refusal, 0) > time.monotonic()

    def _add(self, *refusal: Hashable) -> None:
        self._refused.pop(refusal, None)
        self._refused[refusal] = time.monotonic() + _REMEMBERED_SECONDS
        if len(self._refused) > _MOST_REMEMBERED:
            del self._refused[next(iter(self._refused))]

    def apply(self, scope: Hashable, body: Json) -> Json:
        """The body without what has been refused."""
        if not self._refused:
            return body
        sent = dict(body)
        for path in _SETTINGS:
            if (value := _value(body, path)) is not None and self._has(scope, path, _digest(value)):
                table, _, name = path.rpartition(".")
                if table:
                    sent[table] = without_empty(sent[table] | {name: None})
                else:
                    sent[name] = None
                if name in _OTHER_NAMES:
                    sent[_OTHER_NAMES[name]] = value
        if self._has(scope, "any effort"):
            sent["reasoning_effort"] = "none"
        tools = _digest(body.get("tools"))
        for field, simplify in (("schema", _without_schema), ("description", _cut_description)):
            sent["tools"] = [
                simplify(tool)
                if self._has(scope, field, tools, index) or self._has(scope, field, tools)
                else tool
                for index, tool in enumerate(sent.get("tools", ()))
            ]
        return without_empty(sent)

    def learn(self, scope: Hashable, body: Json, sent: Json, failure: ProviderFailure) -> bool:
        """Returns whether the next request will be without something that this one had."""
        if failure.kind is not FailureClass.REJECTED or not failure.refused:
            return False
        said = f"{failure.parameter} {failure.message}".lower()
        # An error names its subject first, and may then quote anything.
        named = [
            (found.start(), path)
            for path, sign in _SETTINGS.items()
            if _value(sent, path) is not None and (found := re.search(sign, said))
        ]
        named = named if _NOT_TAKEN.search(said) else []
        if "tools" in sent:
            signs = {field: sign.search(said) for field, sign in _TOOL_FIELDS.items()}
            named += [(found.start(), field) for field, found in signs.items() if found]
        if _WANTS_NO_EFFORT.search(said):
            named = [(0, "any effort")]
        if not named:
            return False
        _, subject = min(named)
        if subject == "any effort":
            self._add(scope, subject)
        elif subject in _TOOL_FIELDS:
            self._blame_tool(scope, subject, body["tools"], said)
        else:
            self._add(scope, subject, _digest(_value(body, subject)))
        if is_changed := self.apply(scope, body) != sent:
            log.warning(
                "a provider refuses a part of the request", part=subject, model=body["model"]
            )
        return is_changed

    def _blame_tool(self, scope: Hashable, field: str, tools: list[Json], said: str) -> None:
        refusal = (scope, field, _digest(tools))
        blamed = [index for index in range(len(tools)) if self._has(*refusal, index)]
        for index, tool in enumerate(tools):
            name = re.escape(str(_function(tool).get("name")).lower())
            is_named = re.search(rf"tools\W{index}\b|(function|tool) \W{name}\W", said)
            if is_named and index not in blamed and len(blamed) < _MOST_SINGLE_TOOLS:
                self._add(*refusal, index)
                return
        self._add(*refusal)


def _function(tool: Json) -> Json:
    """Chat Completions nests what the other protocols have at the top."""
    function: Json = tool.get("function", tool)
    return function


def _changed(tool: Json, fields: Json) -> Json:
    return tool | ({"function": tool["function"] | fields} if "function" in tool else fields)


def _without_schema(tool: Json) -> Json:
    """The model reads the schema in the description, and its calls are still checked against it."""
    function = _function(tool)
    field = "input_schema" if "input_schema" in function else "parameters"
    if field not in function or "name" not in function:
        return tool
    schema = json.dumps(function[field], ensure_ascii=False)
    description = f"{function.get('description', '')}\n\nIts arguments must fit: {schema}".lstrip()
    anything = {"type": "object", "properties": {}, "additionalProperties": True}
    return _changed(tool, {field: anything, "description": description})


def _cut_description(tool: Json) -> Json:
    description = _function(tool).get("description")
    if not description:
        return tool
    return _changed(tool, {"description": description[:_DESCRIPTION_CHARACTERS]})
