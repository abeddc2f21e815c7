"""Schemas that vendors refuse as they stand."""

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
BY_ID = {"type": "object", "properties": {"id": NUMBER}, "required": ["id"]}
BY_NAME = {"type": "object", "properties": {"name": TEXT}, "required": ["name"]}
ODD_SCHEMAS = {
    "any_of": {"type": "object", "anyOf": [BY_ID, BY_NAME]},
    "one_of": {"oneOf": [{"$ref": "#/$defs/a"}, BY_NAME], "$defs": {"a": BY_ID}},
    "all_of": {"allOf": [BY_ID, BY_NAME]},
    "reference": {"$ref": "#/definitions/a", "definitions": {"a": BY_ID}},
    "bare": {"type": "object"},
    "empty": {},
    "draft_4": {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "type": "object",
        "properties": {
            "n": NUMBER | {"minimum": 0, "exclusiveMinimum": True},
            "pair": {"type": "array", "items": [TEXT, NUMBER], "additionalItems": False},
        },
    },
    "no_items": {"type": "object", "properties": {"list": {"type": ["array", "null"]}}},
    "odd_names": {"type": "object", "properties": {"$filter": TEXT}, "required": ["$filter"]},
    "look_ahead": {"type": "object", "properties": {"a": TEXT | {"pattern": r"^(?!\.)\p{L}"}}},
    "negated": BY_ID | {"not": {"required": ["name"]}},
}
