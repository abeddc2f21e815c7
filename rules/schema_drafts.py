"""Forms from older JSON Schema drafts, rewritten so that a newer validator gives them their meaning.

Schemas in the wild mix drafts, and seldom say which one they follow. A form is recognised by the
type of its value, which no newer draft allows for that keyword.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Schema = dict[str, Any]
# Changes one subschema in place, and leaves those below it alone.
Rewrite = Callable[[Schema], None]

# Keywords whose value maps names of the author's choosing to subschemas.
_BY_NAME = {
    "properties",
    "patternProperties",
    "definitions",
    "$defs",
    "dependencies",
    "dependentSchemas",
}
# Keywords whose value is data, however much it looks like a schema.
_DATA = {"const", "default", "enum", "example", "examples", "dependentRequired"}


def subschemas(node: object) -> Iterator[Schema]:
    """Parents before children. Unknown keywords are entered too, since `$ref` may point there."""
    if isinstance(node, list):
        for item in node:
            yield from subschemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif keyword not in _DATA:
                yield from subschemas(value)


def rewritten(schema: Schema, rewrites: Sequence[Rewrite]) -> Schema:
    """A copy in the newer forms. It names no draft, or jsonschema would go back to that one's."""
    copy: Schema = json.loads(json.dumps(schema))
    for node in subschemas(copy):
        if isinstance(node.get("$schema"), str):
            del node["$schema"]
        for rewrite in rewrites:
            rewrite(node)
    return copy


def _required_flags(node: Schema) -> None:
    """Draft 3 has `required: true` in a property, where later drafts list its name in the parent."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, listed = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(listed, list):
        flagged = [
            name
            for name, rules in properties.items()
            if isinstance(rules, dict) and rules.get("required") is True and name not in listed
        ]
        if flagged:
            node["required"] = listed + flagged


def _draft_3_spellings(node: Schema) -> None:
    if isinstance(node.get("divisibleBy"), int | float):
        node.setdefault("multipleOf", node.pop("divisibleBy"))
    if node.get("type") == "any":
        del node["type"]
    if isinstance(dependencies := node.get("dependencies"), dict):
        node["dependencies"] = {
            name: [needed] if isinstance(needed, str) else needed
            for name, needed in dependencies.items()
        }


def _exclusive_flags(node: Schema) -> None:
    """Until draft 6, `exclusiveMinimum` was a flag on `minimum`, and not a bound of its own."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool):
            is_exclusive = node.pop(flag)
            if is_exclusive and bound in node:
                node[flag] = node.pop(bound)


def _tuples(node: Schema) -> None:
    """Until 2020, a list under `items` described a tuple, and `additionalItems` what follows it."""
    if isinstance(node.get("items"), list):
        if positions := node.pop("items"):
            node["prefixItems"] = positions
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    if isinstance(target := node.get("$ref"), str):
        target = re.sub(r"/items(?=/\d+(/|$))", "/prefixItems", target)
        node["$ref"] = re.sub(r"(?<!/properties)/additionalItems(?=/|$)", "/items", target)


def _identifiers(node: Schema) -> None:
    """Until 2019, `id` or `$id` could name an anchor as well as a document."""
    keyword = "$id" if "$id" in node else "id"
    if not isinstance(node.get(keyword), str):
        return
    document, _, anchor = node.pop(keyword).partition("#")
    if re.fullmatch(r"[A-Za-z_][-A-Za-z0-9._]*", anchor):
        node.setdefault("$anchor", anchor)
    # Generators put an `id` on every subschema as a label, and still refer to the root by `#`.
    if document and (keyword == "$id" or "definitions" in node):
        node["$id"] = document


TO_DRAFT_4: Sequence[Rewrite] = (_required_flags, _draft_3_spellings)
TO_DRAFT_6: Sequence[Rewrite] = (*TO_DRAFT_4, _exclusive_flags)
TO_DRAFT_2020: Sequence[Rewrite] = (*TO_DRAFT_6, _tuples, _identifiers)
