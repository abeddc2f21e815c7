"""The regular expressions of JSON Schema, which are JavaScript's."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import regex
from pydantic_core import SchemaError, SchemaValidator, core_schema

# An escape, a class or a dollar sign. The first two are matched so that what is in them is skipped.
_PIECES = regex.compile(r"\\k<(?P<group>\w+)>|\\.|\[(?:\\.|[^\]\\])*+\]|\$", regex.DOTALL)


class BadPattern(Exception):
    pass


def _translated(piece: regex.Match[str]) -> str:
    if piece["group"]:
        return f"(?P={piece['group']})"
    # Python's `$` would also match before a final line break.
    return r"\Z" if piece[0] == "$" else piece[0]


@lru_cache(maxsize=128)
def matcher(pattern: str) -> Callable[[str], object]:
    """Tells whether the pattern is found in a text. Raises BadPattern.

    The first engine takes linear time, but knows no look-around or back-references.
    """
    with suppress(SchemaError):
        linear = core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")
        return SchemaValidator(linear).isinstance_python
    try:
        return regex.compile(_PIECES.sub(_translated, pattern), cache_pattern=False).search
    except (regex.error, RecursionError, OverflowError) as error:
        raise BadPattern(f"the pattern {pattern[:100]!r} is not valid: {error}") from None
