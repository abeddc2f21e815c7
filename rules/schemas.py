"""JSON and JSON Schema from callers, servers and models.

A small schema can take any amount of time, so whatever works on a tenant's runs in a helper process.
"""

import json
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any, cast

from jsonschema import (
    Draft3Validator,
    Draft4Validator,
    Draft7Validator,
    Draft202012Validator,
    FormatChecker,
    SchemaError,
    ValidationError,
    validators,
)
from jsonschema.exceptions import best_match
from pydantic_core import from_json
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from ..contracts import limits
from ..contracts.text import one_line
from . import schema_drafts
from .patterns import BadPattern, matcher
from .schema_drafts import Schema

# From here on, floats are further apart than integers.
_EXACT_FLOATS = 2**53
_QUICK_BYTES = 2 * limits.KIB
_QUICK = {"type", "properties", "required", "additionalProperties", "enum"}
_QUICK |= {"title", "description", "default"}


def parse_json(text: str) -> Any:
    """Raises ValueError, also for NaN, 1e999 and lone surrogates. Large integers are kept."""
    value = from_json(text, allow_inf_nan=False)
    # The parser reads a number beyond the range of floats as infinity, which this refuses.
    json.dumps(value, allow_nan=False)
    return value


def is_json_object(text: str) -> bool:
    try:
        return isinstance(parse_json(text), dict)
    except ValueError:
        return False


def _pattern(_: object, pattern: str, value: object, __: object) -> Iterator[ValidationError]:
    if isinstance(value, str) and not matcher(pattern)(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _identity(value: Any) -> Hashable:
    """The same for values that JSON Schema calls equal: 1 and 1.0 are, but 1 and true are not."""
    if isinstance(value, dict):
        return frozenset((name, _identity(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return (bool, value) if isinstance(value, bool) else cast(Hashable, _as_written(value))


def _unique_items(_: object, wanted: bool, value: object, __: object) -> Iterator[ValidationError]:
    # The library compares every pair of objects.
    first_at: dict[Hashable, int] = {}
    for index, item in enumerate(value if wanted and isinstance(value, list) else ()):
        if (first := first_at.setdefault(_identity(item), index)) != index:
            yield ValidationError(f"items {first} and {index} are the same, and must be unique")
            return


def _multiple_of(_: object, step: float, value: object, __: object) -> Iterator[ValidationError]:
    # JSON's numbers are decimal: 19.99 is a multiple of 0.01, though the nearest floats are not.
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _as_written(value: Any) -> Any:
    """A large float as the integer that its digits spell, so that 1e23 equals 10**23."""
    if isinstance(value, float) and _EXACT_FLOATS <= abs(value) < math.inf:
        return int(Fraction(repr(value)))
    return value


def _adapted(keyword: str, check: Callable[..., Any]) -> Callable[..., Any]:
    """A keyword's check, which honours OpenAPI's `nullable` and compares numbers as written."""

    def adapted(validator: object, rule: Any, value: object, schema: Schema) -> Any:
        if value is None and schema.get("nullable") is True:
            return ()
        rule = list(map(_as_written, rule)) if keyword == "enum" else _as_written(rule)
        return check(validator, rule, _as_written(value), schema)

    return adapted


@lru_cache
def _validator_class(dialect: Any) -> Any:
    checks = {
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
        **dialect.VALIDATORS,
        "pattern": _pattern,
        "uniqueItems": _unique_items,
        "divisibleBy" if dialect is Draft3Validator else "multipleOf": _multiple_of,
    }
    adapted = {keyword: _adapted(keyword, check) for keyword, check in checks.items()}
    return validators.extend(dialect, adapted)  # type: ignore[no-untyped-call]


def _in_dialect(schema: Schema) -> tuple[Any, Schema]:
    """The draft that the schema names, or else the newest, and a copy in that draft's forms."""
    named = isinstance(schema.get("$schema"), str)
    dialect: Any = validators.validator_for(schema if named else {}, Draft202012Validator)
    rewrites = {
        Draft3Validator: (),
        Draft4Validator: schema_drafts.TO_DRAFT_4,
        Draft202012Validator: schema_drafts.TO_DRAFT_2020,
    }.get(dialect, schema_drafts.TO_DRAFT_6)
    return dialect, schema_drafts.rewritten(schema, rewrites)


def _check_nodes(node: object, depth: int) -> None:
    if not isinstance(node, dict | list):
        return
    if depth > limits.SCHEMA_DEPTH:
        raise ValueError(f"nested more than {limits.SCHEMA_DEPTH} levels deep")
    if isinstance(node, dict):
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(target := node.get(keyword), str) and not target.startswith("#"):
                raise ValueError(f"the remote reference {target[:100]!r} is not allowed")
        if depth > 1 and isinstance(node.get("$schema"), str):
            raise ValueError("$schema is allowed only at the top")
        if "patternProperties" in node:
            raise ValueError("patternProperties is not supported; use propertyNames")
    for child in node.values() if isinstance(node, dict) else node:
        _check_nodes(child, depth + 1)


def _parse_object(text: str) -> Schema:
    try:
        schema = parse_json(text)
    except ValueError as error:
        raise ValueError(f"not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("must be a JSON object")
    return schema


_FORMATS = FormatChecker(())


@_FORMATS.checks("regex", raises=BadPattern)
def _is_pattern(pattern: object) -> bool:
    return not isinstance(pattern, str) or bool(matcher(pattern))


def _check_keywords(dialect: Any, schema: Schema) -> None:
    try:
        dialect.check_schema(schema, format_checker=_FORMATS)
    except SchemaError as error:
        raise ValueError(
            f"not a JSON Schema: {one_line(str(error.cause or error.message))}"
        ) from None


def parse_schema(text: str) -> Schema:
    """A caller's schema, as it was written. Raises ValueError, saying what is wrong with it."""
    schema = _parse_object(text)
    _check_nodes(schema, 1)
    _check_keywords(*_in_dialect(schema))
    return schema


def _count_values(node: object) -> int:
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return 1 + sum(map(_count_values, children))


def first_bad_schema(texts: Mapping[str, str]) -> tuple[str, str] | None:
    """Of a request's schemas by field: the first field that is wrong, and why."""
    objects = values = 0
    for field, text in texts.items():
        try:
            schema = _parse_object(text)
            if (values := values + _count_values(schema)) > limits.SCHEMA_VALUES:
                most = limits.SCHEMA_VALUES
                raise ValueError(f"the schemas of a request may have {most} JSON values at most")
            objects += sum(1 for _ in schema_drafts.subschemas(schema))
            if objects > limits.SCHEMA_OBJECTS:
                most = limits.SCHEMA_OBJECTS
                raise ValueError(f"the schemas of a request may have {most} JSON objects at most")
            kind = parse_schema(text).get("type", "object")
            if field.endswith("parameters_json") and kind != "object":
                raise ValueError("must describe an object")
        except ValueError as error:
            return field, str(error)
    return None


def _check_references(dialect: Any, schema: Schema) -> None:
    draft = specification_with(dialect.ID_OF(dialect.META_SCHEMA))
    root = draft.create_resource(schema)
    pending = [(root, Registry().resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        if isinstance(resource.contents, dict) and (target := resource.contents.get("$ref")):
            try:
                resolver.lookup(target)
            except Unresolvable:
                raise ValueError(f"the reference {target[:100]!r} cannot be resolved") from None
        pending += [
            (child, resolver.in_subresource(child))
            for child in resource.subresources()
            if isinstance(child.contents, dict)
        ]


@lru_cache(maxsize=1024)
def server_schema_problem(text: str) -> str | None:
    """Why a tool server's schema cannot be used, if so. The limits on callers do not apply."""
    try:
        dialect, current = _in_dialect(_parse_object(text))
        _check_keywords(dialect, current)
        _check_references(dialect, current)
    except ValueError as error:
        return str(error)
    except Exception as broken:
        # The libraries raise whatever a schema's odd shape leads them to.
        return f"not a JSON Schema ({type(broken).__name__})"
    return None


def violation(schema: Schema, value: object) -> str | None:
    """What is wrong with the value, if anything. The empty registry never fetches."""
    try:
        dialect, current = _in_dialect(schema)
        validator = _validator_class(dialect)(current, registry=Registry())
        error = best_match(validator.iter_errors(value))
    except (Unresolvable, RecursionError):
        return "the schema has a reference that cannot be resolved"
    except BadPattern as bad:
        return str(bad)
    except MemoryError:
        raise
    except Exception as broken:
        # A reference may point at what is no schema.
        return f"the schema itself is broken ({type(broken).__name__})"
    return error and one_line(f"{error.json_path}: {error.message}")


def text_violation(schema: Schema | str, text: str) -> str | None:
    """The same for a value, and perhaps a schema, that are still JSON text."""
    try:
        value = parse_json(text)
    except ValueError as error:
        return f"not JSON: {error}"
    return violation(json.loads(schema) if isinstance(schema, str) else schema, value)


def is_quick_to_check(schema: Schema, text: str) -> bool:
    """Whether both are small, and each keyword looks once at one value, as for most tools."""
    is_small = len(text) <= _QUICK_BYTES and len(json.dumps(schema)) <= _QUICK_BYTES
    return is_small and all(node.keys() <= _QUICK for node in schema_drafts.subschemas(schema))
