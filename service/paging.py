"""Page sizes, page tokens and cursors."""

import base64
import json
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from google.protobuf.message import Message

from ..contracts import limits
from ..contracts.errors import Invalid

M = TypeVar("M", bound=Message)
K = TypeVar("K")
DEFAULT_SIZE, MAX_SIZE = 50, 500


class Page(NamedTuple, Generic[M]):
    entries: list[M]
    next_token: str


def page_size(asked: int) -> int:
    if asked < 0:
        raise Invalid("page_size", "may not be negative")
    return min(asked or DEFAULT_SIZE, MAX_SIZE)


def token(scope: str, position: object) -> str:
    """`scope` names the list, so that a token cannot silently skip part of another."""
    return base64.urlsafe_b64encode(json.dumps([scope, position]).encode()).decode()


def position(scope: str, given: str, start: K, field: str = "page_token") -> K:
    if not given:
        return start
    try:
        found_scope, found = json.loads(base64.urlsafe_b64decode(given))
    except (ValueError, TypeError, RecursionError):
        found_scope = found = None
    if found_scope != scope or type(found) is not type(start) or not _is_storable(found):
        raise Invalid(field, "was not returned by this list")
    return found


def _is_storable(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, str) and _is_storable(item) for item in value)
    if isinstance(value, int):
        return 0 <= value < 2**63
    return not any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value)


class Paging(Generic[K]):
    """One request for a page of a list. `start` is the position before the first entry."""

    def __init__(self, request: Any, scope: str, start: K) -> None:
        self._scope, self.size = scope, page_size(request.page_size)
        self.after = position(scope, request.page_token, start)

    def page(self, found: Sequence[tuple[K, M]], has_next: bool = False) -> Page[M]:
        """From entries with their positions. More follow also if more than `size` were found."""
        entries: list[M] = []
        total = 0
        for _, entry in found[: self.size]:
            total += entry.ByteSize()
            if entries and total > limits.PAGE_BYTES:
                break
            entries.append(entry)
        has_next |= len(found) > len(entries)
        return Page(entries, token(self._scope, found[len(entries) - 1][0]) if has_next else "")
