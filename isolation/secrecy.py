"""Keeping a tenant's secrets out of whatever a tool, a server or a library says."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, quote_plus

from ..rules.redaction import HIDDEN

# A shorter value would be found everywhere.
_SHORTEST = 4
# pydantic quotes both ends of what it could not read, and so may cut a secret in two.
_SHORTENED = re.compile(r"input_value=.{0,200}?(?=, input_type=)")


def _spellings(secret: str) -> set[str]:
    encoded = base64.b64encode(secret.encode()).decode().rstrip("=")
    escaped = {json.dumps(secret, ensure_ascii=only)[1:-1] for only in (True, False)}
    escaped |= {text.replace("/", "\\/") for text in escaped}
    quoted = {quote(secret), quote(secret, safe=""), quote_plus(secret)}
    return {secret, encoded, repr(secret)[1:-1], *escaped, *quoted}


class Secrets:
    """Finds them as they are, and as JSON, Python, a URL or base64 would write them."""

    def __init__(self, *secrets: str) -> None:
        found = {
            each for secret in secrets if len(secret) >= _SHORTEST for each in _spellings(secret)
        }
        self._spellings = sorted(found, key=len, reverse=True)

    def add(self, other: "Secrets") -> None:
        self._spellings = sorted({*self._spellings, *other._spellings}, key=len, reverse=True)

    def hide(self, value: Any) -> Any:
        """A copy of a text, of bytes or of a JSON value, without them."""
        if not self._spellings:
            return value
        if isinstance(value, str):
            value = _SHORTENED.sub(f"input_value={HIDDEN}", value)
            for spelling in self._spellings:
                value = value.replace(spelling, HIDDEN)
        elif isinstance(value, bytes):
            for spelling in self._spellings:
                value = value.replace(spelling.encode(), HIDDEN.encode())
        elif isinstance(value, dict):
            value = {self.hide(key): self.hide(member) for key, member in value.items()}
        elif isinstance(value, list):
            value = [self.hide(member) for member in value]
        return value


_in_use: ContextVar[Secrets | None] = ContextVar("secrets", default=None)


@contextmanager
def kept_out_of_logs(secrets: Secrets) -> Iterator[None]:
    """For the block, and for the tasks and threads that inherit its context."""
    token = _in_use.set(secrets)
    try:
        yield
    finally:
        _in_use.reset(token)


def hide_in_log(_logger: object, _method: str, line: Any) -> Any:
    """A structlog processor, for the rendered line."""
    return secrets.hide(line) if (secrets := _in_use.get()) else line
