"""Validation: numbers are decimal, and forms from older drafts keep their meaning."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turngate.rules.schemas import (
    is_quick_to_check,
    parse_json,
    parse_schema,
    server_schema_problem,
    violation,
)

DRAFT = "http://json-schema.org/draft-0{}/schema#".format
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
FLAGGED = {"properties": {"a": TEXT | {"required": True}, "b": {"required": False}}}
PAIR = {"items": [TEXT, WHOLE], "additionalItems": False}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, [19.99, 0.07, -4.35, 1e308, 10**400, "x", True], [19.995, 1e-9]),
        ({"multipleOf": 3}, [3 * 10**30, 3e30, 9.0], [1e30, 10**30, 4.5]),
        ({"$schema": DRAFT(4), "multipleOf": 0.1}, [0.3], [0.35]),
        ({"$schema": DRAFT(3), "divisibleBy": 0.1}, [0.3], [0.35]),
        ({"divisibleBy": 0.1, "type": "any"}, [0.3], [0.35]),
        ({"items": {"$schema": DRAFT(7), "multipleOf": 0.01}}, [[19.99]], [[0.001]]),
        ({"minimum": 10**23}, [1e23], [10**23 - 1]),
        ({"maximum": 1e23}, [10**23], [10**23 + 1]),
        ({"enum": [1e23]}, [10**23, 1e23], [10**23 + 1]),
        ({"const": [1e23]}, [[1e23]], [[1]]),
        ({"minimum": 5, "exclusiveMinimum": True}, [5.1], [5, 2]),
        ({"minimum": 0, "exclusiveMinimum": False}, [0], [-1]),
        ({"$schema": DRAFT(7), "maximum": 5, "exclusiveMaximum": True}, [4], [5]),
        ({"$schema": DRAFT(4), "maximum": 5, "exclusiveMaximum": True}, [4], [5]),
        (PAIR, [["a"], ["a", 1]], [[1], ["a", "b"], ["a", 1, 2]]),
        (PAIR | {"$schema": DRAFT(7)}, [["a", 1]], [[1], ["a", 1, 2]]),
        ({"items": [TEXT, {"$ref": "#/items/0"}]}, [["a", "b", 1]], [["a", 1]]),
        ({"items": TEXT, "additionalItems": False}, [["a", "b"]], [[1]]),
        ({"$ref": "#/definitions/p", "definitions": {"p": PAIR}}, [["a", 1]], [[1]]),
        ({"$ref": "#/components/schemas/p", "components": {"schemas": {"p": PAIR}}}, [[]], [[1]]),
        ({"dependencies": {"a": ["b"], "c": "b"}}, [{"a": 1, "b": 1}], [{"a": 1}, {"c": 1}]),
        ({"dependencies": {"a": FLAGGED | {"required": ["c"]}}}, [{}], [{"a": "x"}]),
        ({"id": "urn:x", "$ref": "#t", "definitions": {"t": TEXT | {"id": "#t"}}}, ["a"], [1]),
        ({"properties": {"a": TEXT | {"$id": "#/properties/a"}}}, [{"a": "x"}], [{"a": 1}]),
        (FLAGGED, [{"a": "x"}], [{}, {"b": 1}]),
        (FLAGGED | {"$schema": DRAFT(3)}, [{"a": "x"}], [{}]),
        ({"properties": {"o": FLAGGED | {"required": True}}}, [{"o": {"a": ""}}], [{}, {"o": {}}]),
        (TEXT | {"nullable": True, "enum": ["a"]}, [None, "a"], [1, "b"]),
        (TEXT | {"nullable": False}, ["a"], [None]),
        ({"nullable": True, "allOf": [{"$ref": "#/$defs/t"}], "$defs": {"t": TEXT}}, [None], [1]),
        ({"const": {"id": "#a", "required": True}}, [{"id": "#a", "required": True}], [{}]),
        ({"properties": {"required": False, "id": TEXT}}, [{"id": "a"}], [{"required": 1}]),
    ],
)
def test_a_schema_is_accepted_and_enforced_as_its_author_meant(schema, good, bad):
    text = json.dumps(schema)
    assert server_schema_problem(text) is None
    # Only a server may name a draft below the top.
    if "$schema" not in json.dumps(schema.get("items")):
        assert parse_schema(text) == schema
    assert [violation(schema, value) for value in good] == [None] * len(good)
    assert [(violation(schema, value) or "fits")[0] for value in bad] == ["$"] * len(bad)
    assert json.dumps(schema) == text


@given(st.integers(-(10**9), 10**9), st.integers(2, 999), st.integers(-20, 20))
def test_multiples_are_decimal(times, digits, exponent):
    step, unit = Decimal(digits).scaleb(exponent), Decimal(1).scaleb(exponent)
    schema = parse_schema(f'{{"multipleOf": {step}}}')
    assert violation(schema, parse_json(str(step * times))) is None
    assert "not a multiple" in violation(schema, parse_json(str(step * times + unit)))


@pytest.mark.parametrize("schema", [{"type": "int"}, {"required": "a"}, {"items": [5]}])
def test_what_no_draft_allows_is_refused(schema):
    with pytest.raises(ValueError, match="not a JSON Schema"):
        parse_schema(json.dumps(schema))


def test_a_number_beyond_the_range_of_floats_is_not_read_as_infinity():
    with pytest.raises(ValueError, match="Out of range"):
        parse_json('{"n": 1e400}')


@pytest.mark.parametrize(
    ("pattern", "fits", "misfits"),
    [
        (r"^(?=.*\d)\w+$", "abc1", ["abc", "abc1\n"]),
        (r"^(?!admin)", "ada", ["admin"]),
        (r"(?<!-)\b\d", "7", ["-7"]),
        (r"^(?<twice>\p{L})\k<twice>$", "éé", ["éa"]),
    ],
)
def test_look_around_and_back_references_are_enforced(pattern, fits, misfits):
    schema = parse_schema(json.dumps({"pattern": pattern}))
    assert violation(schema, fits) is None
    assert all("does not match" in violation(schema, misfit) for misfit in misfits)


def test_a_pattern_that_cannot_be_enforced_is_refused_by_name():
    with pytest.raises(ValueError, match=r"the pattern '\(\?=a' is not valid"):
        parse_schema('{"pattern": "(?=a"}')


def test_schemas_never_fetch_loop_or_backtrack():
    assert "cannot be resolved" in violation({"$ref": "http://127.0.0.1:9/schema"}, 1)
    assert "cannot be resolved" in violation({"$ref": "#"}, 1)
    assert "is broken" in violation({"type": "int"}, 1)
    assert "does not match" in violation({"pattern": "^(a+)+$"}, "a" * 100 + "!")


@pytest.mark.parametrize(
    ("rules", "text", "is_quick"),
    [
        ({"type": "string", "enum": ["a"], "description": "Has a pattern."}, '{"a": "a"}', True),
        ({"type": "string"}, json.dumps({"a": "a" * 3000}), False),
        ({"description": "long" * 1000}, "{}", False),
        *[({keyword: {}}, "{}", False) for keyword in ("pattern", "$ref", "items", "anyOf", "not")],
        ({"additionalProperties": {"multipleOf": 1e-300}}, "{}", False),
    ],
)
def test_only_a_small_flat_schema_is_checked_without_a_helper(rules, text, is_quick):
    assert is_quick_to_check({"type": "object", "properties": {"a": rules}}, text) is is_quick
