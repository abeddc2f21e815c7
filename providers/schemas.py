"""Fitting a JSON Schema to what vendors take.

A fitted schema only guides the model: its calls and answers are validated against the original.
So a rule that a vendor would refuse is moved into the description, where the model still reads it.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from ..contracts.config import Dialect
from ..rules import schema_drafts
from .protocol import Json, encode

_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_UNIONS = ("anyOf", "oneOf")
_COMBINATIONS = (*_UNIONS, "allOf")
_ONE_SCHEMA = (
    "items",
    "additionalProperties",
    "contains",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
)
_SCHEMA_LISTS = (*_COMBINATIONS, "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# What draft 2020-12 wants as the value of each other keyword that vendors check.
_VALUES: dict[str, Any] = {
    **dict.fromkeys(("title", "description", "format", "pattern"), str),
    **dict.fromkeys((*_BOUNDS, "multipleOf"), int | float),
    **dict.fromkeys(_SIZES, int),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), bool),
    **dict.fromkeys(("enum", "examples"), list),
    **dict.fromkeys(("const", "default"), object),
}
# These say nothing to a model, or are replaced when references are gathered.
_DROPPED = ("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$comment", "$defs", "definitions")
_TOP_LEVEL = ("type", "properties", "required", "additionalProperties", "title", "description")
_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "uri",
    "ipv4",
    "ipv6",
    "uuid",
)
_DEEPEST = 64
_LONGEST_PATTERN = 500


def _described(schema: Json, rules: Json) -> Json:
    """The schema with these rules in its description."""
    if not rules:
        return schema
    told = f"It must also satisfy: {json.dumps(rules, ensure_ascii=False)}"
    return schema | {"description": f"{schema.get('description', '')}\n\n{told}".lstrip()}


def _types(schema: Json) -> list[Any]:
    given = schema.get("type", [])
    return given if isinstance(given, list) else [given]


def _is_portable(pattern: str) -> bool:
    """Whether it has only what all regex engines know. Compiling a tenant's could take seconds."""
    if len(pattern) > _LONGEST_PATTERN or re.search(r"\(\?[^:]|\\[^\WdDsSwWnrt]", pattern):
        return False
    structure = re.sub(r"\\.|\[(\\.|[^\]\\])+\]", "", pattern)
    return structure.count("(") == structure.count(")") and "[" not in structure


def _tidied(given: Json) -> Json:
    """One schema's own keywords, with a valid `type` and `required` or else none."""
    schema = {name: value for name, value in given.items() if name not in _DROPPED}
    types = [kind.lower() for kind in _types(schema) if str(kind).lower() in _TYPES]
    if schema.pop("nullable", None) is True and types:
        types.append("null")
    if types := list(dict.fromkeys(types)):
        schema["type"] = types if len(types) > 1 else types[0]
    else:
        schema.pop("type", None)
    if isinstance(listed := schema.get("required"), list):
        schema["required"] = list(dict.fromkeys(name for name in listed if isinstance(name, str)))
    else:
        schema.pop("required", None)
    return schema


class _Normaliser:
    """Rewrites a schema as valid draft 2020-12, with all that it refers to under `$defs`."""

    def __init__(self, root: Json, takes_pattern: Callable[[str], bool]) -> None:
        self._root = schema_drafts.rewritten(root, schema_drafts.TO_DRAFT_2020)
        self._takes_pattern = takes_pattern
        # For each reference, the name of its definition.
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self._pending: list[tuple[str, Any]] = []

    def whole(self) -> tuple[Json, Json]:
        """The schema, and its definitions."""
        schema, definitions = self._schema(self._root, 0), {}
        # References may overlap, and copies of all their targets would dwarf the schema itself.
        room = 2 * len(encode(self._root)) if self._pending else 0
        # This list grows while it is read.
        for name, target in self._pending:
            definitions[name] = self._schema(target, 0) if room > 0 else {}
            room -= len(encode(definitions[name]))
        return schema, definitions

    def _schema(self, given: Any, depth: int) -> Json:
        if not isinstance(given, dict) or depth > _DEEPEST:
            return {}
        schema: Json = {}
        told: Json = {}
        for name, value in _tidied(given).items():
            if name in ("type", "required"):
                schema[name] = value
            elif name == "$ref":
                schema |= self._reference(value)
            elif name == "additionalProperties" and isinstance(value, bool):
                schema[name] = value
            elif name in _ONE_SCHEMA:
                schema[name] = self._schema(value, depth + 1)
            elif name in _SCHEMA_LISTS and isinstance(value, list) and value:
                schema[name] = [self._schema(member, depth + 1) for member in value]
            elif name in _SCHEMA_MAPS and isinstance(value, dict):
                members = {key: member for key, member in value.items() if member is not False}
                schema[name] = {key: self._schema(m, depth + 1) for key, m in members.items()}
            elif self._takes(name, value):
                schema[name] = value
            elif value not in (None, [], {}):
                told[name] = value
        if "array" in _types(schema):
            schema.setdefault("items", {})
        return _described(schema, told)

    def _takes(self, name: str, value: Any) -> bool:
        wanted = _VALUES.get(name)
        if wanted is None or not isinstance(value, wanted):
            return False
        if isinstance(value, bool):
            return wanted in (bool, object)
        if name == "pattern":
            return self._takes_pattern(value)
        if name in (*_SIZES, "multipleOf"):
            return bool(value > 0 or (value == 0 and name in _SIZES))
        return name != "enum" or bool(value)

    def _reference(self, pointer: Any) -> Json:
        """Nothing, and so any value, for a reference that leads nowhere."""
        if not isinstance(pointer, str) or not pointer.startswith("#"):
            return {}
        if pointer not in self._names:
            try:
                target = self._target(pointer)
            except (LookupError, TypeError, ValueError):
                return {}
            name = re.sub(r"[^\w.-]", "_", pointer.rpartition("/")[2], flags=re.ASCII)
            while name in self._taken:
                name += f"_{len(self._taken)}"
            self._names[pointer] = name
            self._taken.add(name)
            self._pending.append((name, target))
        return {"$ref": f"#/$defs/{self._names[pointer]}"}

    def _target(self, pointer: str) -> Any:
        anchor, *steps = unquote(pointer[1:]).split("/")
        target: Any = self._anchors[anchor] if anchor else self._root
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
        return target

    @cached_property
    def _anchors(self) -> dict[str, Json]:
        nodes = schema_drafts.subschemas(self._root)
        return {str(node["$anchor"]): node for node in nodes if "$anchor" in node}


def _normalised(schema: Json, dialect: Dialect) -> tuple[Json, Json]:
    def takes_pattern(pattern: str) -> bool:
        # llama.cpp turns a schema into a grammar, and fails on much of what patterns can hold.
        return dialect != "llama.cpp" and _is_portable(pattern)

    return _Normaliser(schema, takes_pattern).whole()


def _name_in(reference: Json) -> str:
    return str(reference["$ref"].removeprefix("#/$defs/"))


def _objects(schema: Json, definitions: Json) -> Iterator[tuple[Json, bool]]:
    """The schemas that describe the top-level object, and whether each applies to every value."""
    pending, seen = [(schema, True)], set()
    for part, always in pending:
        yield part, always
        if "$ref" in part and (name := _name_in(part)) not in seen:
            seen.add(name)
            pending.append((definitions[name], always))
        pending += [(member, always) for member in part.get("allOf", ())]
        pending += [(member, False) for union in _UNIONS for member in part.get(union, ())]
        pending += [(part[branch], False) for branch in ("then", "else") if branch in part]


def _as_one_object(schema: Json, definitions: Json) -> Json:
    """An object with the properties of all alternatives, since no vendor takes those at the top."""
    forms: dict[str, dict[str, Json]] = {}
    required: list[str] = []
    for part, always in _objects(schema, definitions):
        for name, form in part.get("properties", {}).items():
            forms.setdefault(name, {})[json.dumps(form)] = form
        required += part.get("required", []) if always else []
    properties = {
        name: {"anyOf": [*found.values()]} if len(found) > 1 else next(iter(found.values()))
        for name, found in forms.items()
    }
    whole = {name: value for name, value in schema.items() if name in _TOP_LEVEL}
    whole |= {"type": "object", "properties": properties}
    if required:
        whole["required"] = list(dict.fromkeys(required))
    return _described(whole, {n: value for n, value in schema.items() if n not in _TOP_LEVEL})


def tool_parameters(original: Json, dialect: Dialect = "generic") -> Json:
    """The schema of a tool's arguments, in the form that all vendors take."""
    schema, definitions = _normalised(original, dialect)
    if schema.keys() - _TOP_LEVEL:
        schema = _as_one_object(schema, definitions)
    schema |= {"type": "object", "properties": schema.get("properties", {})}
    return schema | ({"$defs": definitions} if definitions else {})


def anthropic_tool_parameters(original: Json) -> Json:
    """Anthropic also refuses top-level property names such as `$filter` and `ids[]`."""
    schema = tool_parameters(original)
    properties = schema["properties"]
    odd = {name: form for name, form in properties.items() if not _PROPERTY_NAME.fullmatch(name)}
    if not odd:
        return schema
    required = schema.get("required", [])
    schema |= {
        "properties": {name: form for name, form in properties.items() if name not in odd},
        "required": [name for name in required if name not in odd],
        "additionalProperties": True,
    }
    return _described(schema, {"properties": odd, "required": required})


def growth(parameters: Sequence[Json], output: Json | None) -> int:
    """The most bytes that fitting these tools' schemas, and a native output schema, add to a prompt."""
    grown = (
        len(encode(anthropic_tool_parameters(each))) - len(encode(each)) for each in parameters
    )
    natives = (openai_output(output, "generic"), anthropic_output(output))
    return sum(max(size, 0) for size in grown) + max(len(encode(n)) if n else 0 for n in natives)


def openai_output(original: Json | None, dialect: Dialect) -> Json | None:
    """None for an answer that is no object. The instructions give the model the schema anyway."""
    if not original or original.get("type") != "object":
        return None
    return tool_parameters(original, dialect)


class _Inexpressible(Exception):
    pass


def anthropic_output(original: Json | None) -> Json | None:
    """The schema for Anthropic's constrained decoding, which knows few keywords.

    None if that would keep the model from a right answer: where the schema is recursive, or has
    a value of any type or an object with any keys.
    """
    if not original:
        return None
    schema, definitions = _normalised(original, "generic")
    closed: Json = {}
    open_names: set[str] = set()

    def close(part: Json) -> Json:
        if "$ref" in part:
            if part.keys() & {"properties", *_COMBINATIONS}:
                raise _Inexpressible
            if (name := _name_in(part)) not in closed:
                if name in open_names:
                    raise _Inexpressible
                open_names.add(name)
                closed[name] = close(definitions[name])
            return {key: part[key] for key in ("$ref", "description") if key in part}
        return _closed(part, close)

    try:
        return close(schema) | ({"$defs": closed} if closed else {})
    except (_Inexpressible, RecursionError):
        return None


def _closed(part: Json, close: Callable[[Json], Json]) -> Json:
    rest = dict(part)

    def take(*names: str) -> Json:
        return {name: rest.pop(name) for name in names if name in rest}

    kept, types = take("title", "description"), _types(part)
    union = part.get("anyOf") or part.get("oneOf") or []
    literals = [part["const"]] if "const" in part else part.get("enum", [])
    if literals and not any(isinstance(value, dict | list) for value in literals):
        kept |= take("const" if "const" in part else "enum")
        # A list of types beside an enum is refused.
        kept |= take("type") if len(types) == 1 else {}
    elif not types and (members := union or part.get("allOf", [])):
        if "properties" in part or (len(members) > 1 and not union):
            raise _Inexpressible
        take(*_COMBINATIONS)
        kept["anyOf"] = [close(member) for member in members]
    elif not types or "prefixItems" in part or ("object" in types and _has_any_keys(part)):
        raise _Inexpressible
    else:
        kept |= take("type")
        if "object" in types:
            members = take("properties", "additionalProperties").get("properties", {})
            kept["properties"] = {name: close(member) for name, member in members.items()}
            kept |= take("required") | {"additionalProperties": False}
        if "array" in types:
            kept["items"] = close(rest.pop("items"))
            kept |= take("minItems") if rest.get("minItems") in (0, 1) else {}
        if rest.get("format") in _FORMATS:
            kept |= take("format")
    return _described(kept, rest)


def _has_any_keys(schema: Json) -> bool:
    """Whether an object needs keys that are not among its own properties."""
    properties, others = schema.get("properties", {}), schema.get("additionalProperties")
    return bool(
        (not properties and others is not False)
        or (isinstance(others, dict) and others)
        or schema.keys() & {"patternProperties", *_COMBINATIONS}
        or set(schema.get("required", ())) - properties.keys()
    )
