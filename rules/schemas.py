"""JSON and JSON Schema from callers, servers and models."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from pydantic_core import SchemaError as UnsupportedPattern
from pydantic_core import SchemaValidator, core_schema, from_json
from referencing import Registry
from referencing.exceptions import Unresolvable

from ..contracts import limits
from ..contracts.text import one_line


def parse_json(text: str) -> Any:
    """Raises ValueError, also for NaN and lone surrogates. Large integers are kept."""
    return from_json(text, allow_inf_nan=False)


def is_json_object(text: str) -> bool:
    try:
        return isinstance(parse_json(text), dict)
    except ValueError:
        return False


@lru_cache(maxsize=1024)
def _linear_matcher(pattern: str) -> SchemaValidator | None:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except UnsupportedPattern:
        return None


def _pattern(_: object, pattern: str, value: object, __: object) -> Iterator[ValidationError]:
    # A backtracking engine would let one caller's pattern stall every turn on the worker.
    matcher = _linear_matcher(pattern)
    if isinstance(value, str) and matcher and not matcher.isinstance_python(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


@lru_cache
def _with_linear_patterns(dialect: Any) -> Any:
    return validators.extend(dialect, {"pattern": _pattern})  # type: ignore[no-untyped-call]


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


def parse_schema(text: str) -> dict[str, Any]:
    """A caller's schema. Raises ValueError, saying what is wrong with it."""
    try:
        schema = parse_json(text)
    except ValueError as error:
        raise ValueError(f"not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("must be a JSON object")
    _check_nodes(schema, 1)
    try:
        _dialect(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema: {one_line(error.message)}") from None
    return schema


def _dialect(schema: dict[str, Any]) -> Any:
    named = isinstance(schema.get("$schema"), str)
    return validators.validator_for(schema if named else {}, Draft202012Validator)


def violation(schema: dict[str, Any], value: object) -> str | None:
    """What is wrong with the value, if anything. The empty registry never fetches."""
    # jsonschema would go back to its own class wherever it met `$schema` again.
    body = {keyword: rule for keyword, rule in schema.items() if keyword != "$schema"}
    validator = _with_linear_patterns(_dialect(schema))(body, registry=Registry())
    try:
        error = best_match(validator.iter_errors(value))
    except (Unresolvable, RecursionError):
        return "the schema has a reference that cannot be resolved"
    except Exception as broken:
        # A server's schema is unchecked, and a reference may point at what is no schema.
        return f"the schema itself is broken ({type(broken).__name__})"
    return error and one_line(f"{error.json_path}: {error.message}")
