"""Sorting providers' errors into failure classes."""

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from ..contracts.models import FailureClass, ProviderFailure

_OVERFLOW_PHRASES = (
    r"maximum (context|prompt|input) length",
    r"(prompt|input) (is )?too long",
    r"input token count.*exceeds",
    r"exceed(s|ed)? (the )?(model's )?(available )?(context|model token limit)",
    r"context (size|window|length) (has been )?exceed",
    r"(longer|greater) than the (model's )?context length",
    r"reduce the length of the messages",
    r"tokens exceed the configured limit",
    r"exceed max message tokens",
    r"trying to keep the first \d+ tokens",
    r"prompt token count of \d+ exceeds",
    r"current length is \d+ while limit is",
    r"tokens \+ `max_new_tokens` must be",
    # A single request that is over a limit on tokens a minute. No wait would help it.
    r"request too large for",
)
# A message may quote anything, so only whole phrases are looked for in it, and names in the code.
_PHRASES = {
    FailureClass.OVERFLOW: "|".join(_OVERFLOW_PHRASES),
    FailureClass.CREDENTIALS: r"credit balance is too low|api key not valid|incorrect api key",
    FailureClass.REJECTED: r"requires moderation|was flagged",
    FailureClass.MALFORMED: r"tool call validation failed|failed to call a function"
    r"|error parsing tool call",
}
_CODES = {
    FailureClass.OVERFLOW: r"context_length_exceeded|exceed_context_size|request_too_large",
    FailureClass.CREDENTIALS: r"insufficient_quota|billing_(error|hard_limit)|invalid_api_key"
    r"|authentication_error|permission_error",
    FailureClass.RATE_LIMITED: r"rate_limit|resource_exhausted",
    FailureClass.OVERLOADED: r"overloaded|slow_down|capacity_exceeded",
    FailureClass.MALFORMED: r"(tool_use|json_validate|output_parse|schema_enforcement)_failed",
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
_REJECTIONS = re.compile(
    r"invalid[_-]|_policy|policy_|not_found|bad_?request|unsupported|image_|content_filter"
)
# A rejection that names one of these has a cause that no shorter prompt would remove.
_OTHER_CAUSES = re.compile(
    r"policy|moderation|flagged|content.filter|not.found|schema|signature|encrypted|\bimage"
)
# These hint at an overflow, also in an error that would otherwise be taken for a passing fault.
_OF_SIZE = re.compile(
    r"\b(tokens?|context|prompt)\b.{0,80}(exceed|overflow|too (long|large|many)|limit|not enough)"
    r"|(exceed|overflow|too (long|large|many)).{0,80}\b(tokens|context)\b"
)


def _message(details: dict[str, Any]) -> str:
    said = details.get("message") or details.get("detail") or details.get("error") or "no message"
    # OpenRouter has its own words first, and those of the provider behind it here.
    metadata = details.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    return (f"{said}: {upstream}" if upstream else str(said))[:2000]


def _class_of(message: str, labels: str, status: int | None) -> FailureClass:
    for table, text in ((_PHRASES, message), (_CODES, labels)):
        for kind, sign in table.items():
            if re.search(sign, text):
                return kind
    if status:
        usual = FailureClass.TRANSIENT if status >= 500 else FailureClass.REJECTED
        return _STATUSES.get(status, usual)
    return FailureClass.REJECTED if _REJECTIONS.search(labels) else FailureClass.TRANSIENT


def from_error(
    error: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ProviderFailure:
    """An error object, from a response's body or from inside a stream."""
    details = error if isinstance(error, dict) else {"message": error}
    message = _message(details)
    code = str(details.get("code") or details.get("type") or "")[:100]
    labels = f"{code} {details.get('type') or ''}".lower()
    for stated in (details.get("status_code"), code):
        if not isinstance(status, int):
            status = int(str(stated)) if re.fullmatch(r"[45]\d\d", str(stated)) else None
    kind = _class_of(message.lower(), labels, status)
    if "failed_generation" in details and kind is FailureClass.REJECTED:
        kind = FailureClass.MALFORMED
    heading = " ".join(dict.fromkeys(filter(None, (str(status or ""), code))))
    text = f"{heading}: {message}" if heading else message
    failure = ProviderFailure(kind, text, code=code, retry_after=retry_after(headers or {}))
    failure.status = status
    failure.parameter = str(details.get("param") or "")[:200]
    said = f"{labels} {message.lower()}"
    if kind in (FailureClass.REJECTED, FailureClass.TRANSIENT) and status != 404:
        # Go's servers and gateways say "context deadline exceeded" for a timeout.
        hints_at_size = "deadline" not in said and bool(_OF_SIZE.search(said))
        has_no_cause = kind is FailureClass.REJECTED and not _OTHER_CAUSES.search(said)
        failure.may_be_overflow = hints_at_size or has_no_cause
    return failure


def from_response(status: int, body: bytes, headers: Mapping[str, str]) -> ProviderFailure:
    error: Any = body.decode(errors="replace")
    try:
        parsed = json.loads(error)
        # Gemini wraps its error in a list.
        parsed = parsed[0] if isinstance(parsed, list) else parsed
        error = parsed["error"] if isinstance(parsed.get("error"), dict) else parsed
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
