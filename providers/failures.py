"""Sorting providers' errors into failure classes."""

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from ..contracts.models import FailureClass, ProviderFailure

# A message may quote anything, so only whole phrases are looked for in it, and names in the code.
_PHRASES = {
    FailureClass.OVERFLOW: r"maximum context length|prompt is too long|input token count.*exceeds"
    r"|exceeds? (the )?(available )?context|context size has been exceeded",
    FailureClass.CREDENTIALS: r"credit balance is too low|api key not valid",
    FailureClass.REJECTED: r"requires moderation|was flagged",
}
_CODES = {
    FailureClass.OVERFLOW: r"context_length_exceeded|exceed_context_size|request_too_large",
    FailureClass.CREDENTIALS: r"insufficient_quota|billing_(error|hard_limit)|invalid_api_key"
    r"|authentication_error|permission_error",
    FailureClass.RATE_LIMITED: r"rate_limit|resource_exhausted",
    FailureClass.OVERLOADED: r"overloaded|slow_down",
}
_STATUSES = {
    401: FailureClass.CREDENTIALS,
    402: FailureClass.CREDENTIALS,
    403: FailureClass.CREDENTIALS,
    408: FailureClass.TRANSIENT,
    409: FailureClass.TRANSIENT,
    413: FailureClass.OVERFLOW,
    429: FailureClass.RATE_LIMITED,
    503: FailureClass.OVERLOADED,
    529: FailureClass.OVERLOADED,
}
_REJECTIONS = re.compile(r"invalid_|_policy|policy_|not_found|bad_?request|unsupported|image_")


def from_error(
    error: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ProviderFailure:
    """An error object, from a response's body or from inside a stream."""
    details = error if isinstance(error, dict) else {"message": error}
    message = str(details.get("message") or "no message")[:2000]
    code = str(details.get("code") or details.get("type") or "")[:100]
    labels = f"{code} {details.get('type') or ''}".lower()
    if status is None and code.isdigit():
        status = int(code)
    signs = ((_PHRASES, message.lower()), (_CODES, labels))
    found = (kind for table, text in signs for kind, sign in table.items() if re.search(sign, text))
    kind = next(found, None)
    if kind is None and status:
        usual = FailureClass.TRANSIENT if status >= 500 else FailureClass.REJECTED
        kind = _STATUSES.get(status, usual)
    elif kind is None:
        kind = FailureClass.REJECTED if _REJECTIONS.search(labels) else FailureClass.TRANSIENT
    heading = " ".join(dict.fromkeys(filter(None, (str(status or ""), code))))
    text = f"{heading}: {message}" if heading else message
    return ProviderFailure(kind, text, code=code, retry_after=retry_after(headers or {}))


def from_response(status: int, body: bytes, headers: Mapping[str, str]) -> ProviderFailure:
    error: Any = body.decode(errors="replace")
    try:
        parsed = json.loads(error)
        # Gemini wraps its error in a list.
        parsed = parsed[0] if isinstance(parsed, list) else parsed
        error = parsed.get("error", parsed)
    except (ValueError, LookupError, AttributeError):
        pass
    failure = from_error(error, None if status == 200 else status, headers)
    failure.refused = True
    return failure


def retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if milliseconds := headers.get("retry-after-ms"):
            seconds = float(milliseconds) / 1000
        elif (value := headers.get("retry-after", "")).endswith("GMT"):
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        else:
            seconds = float(value)
    except ValueError:
        return None
    return max(seconds, 0) if math.isfinite(seconds) else None
