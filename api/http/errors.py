"""Errors in OpenAI's shape, with the status and the headers by which its SDKs decide to retry."""

from dataclasses import dataclass
from typing import Any

import structlog
from aiohttp import web
from pydantic_core import to_json

from ...contracts import errors, pb
from ...contracts.errors import FailureCode

log = structlog.get_logger()
_INVALID = "invalid_request_error"


@dataclass
class HttpError(Exception):
    status: int
    type: str
    code: str | None
    message: str
    param: str | None = None
    # Whether a client should send the same request again by itself.
    is_retryable: bool = False

    def body(self) -> dict[str, Any]:
        return {"message": self.message, "type": self.type, "param": self.param, "code": self.code}

    def response(self) -> web.Response:
        headers = {"x-should-retry": str(self.is_retryable).lower()}
        if self.is_retryable:
            headers["retry-after"] = "1"
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        body = to_json({"error": self.body()})
        return web.Response(
            status=self.status, body=body, headers=headers, content_type="application/json"
        )


def unavailable(message: str) -> HttpError:
    return HttpError(503, "server_error", "service_unavailable", message, is_retryable=True)


def too_large(message: str) -> HttpError:
    return HttpError(413, _INVALID, "request_too_large", message)


def of_exception(error: Exception) -> HttpError:
    message = str(error)[:1000]
    match error:
        case HttpError():
            return error
        case errors.Invalid():
            return HttpError(400, _INVALID, "invalid_value", message, error.field[:300])
        case errors.NotFound(kind="previous response"):
            return HttpError(
                400, _INVALID, "previous_response_not_found", message, "previous_response_id"
            )
        case errors.NotFound(kind="model"):
            return HttpError(404, _INVALID, "model_not_found", message, "model")
        case errors.NotFound():
            return HttpError(404, _INVALID, "not_found", message)
        case errors.Unauthenticated():
            return HttpError(401, _INVALID, "invalid_api_key", message)
        case errors.Denied():
            return HttpError(403, _INVALID, "permission_denied", message)
        case errors.NoCredit():
            return HttpError(429, "insufficient_quota", "insufficient_quota", message)
        case errors.Busy():
            return HttpError(409, _INVALID, "conversation_locked", message, is_retryable=True)
        case errors.AlreadyExists() | errors.WrongState() | errors.Claimed():
            return HttpError(409, _INVALID, "conflict", message)
        case errors.OverLimit():
            is_passing = isinstance(error, errors.Throttled)
            return HttpError(
                429, "rate_limit_error", "rate_limit_exceeded", message, is_retryable=is_passing
            )
        case errors.Unavailable():
            return unavailable(message)
        case errors.Outage():
            log.warning("Postgres is unavailable", error=message)
            return unavailable("the database is unavailable; try again")
    log.error("a request crashed", exc_info=error)
    return HttpError(500, "server_error", None, "internal error")


_FAILURES: dict[str, tuple[int, str, str | None]] = {
    FailureCode.BUDGET_EXHAUSTED: (429, "insufficient_quota", "insufficient_quota"),
    FailureCode.CAPACITY_EXHAUSTED: (429, "rate_limit_error", "rate_limit_exceeded"),
    FailureCode.PROVIDER_RATE_LIMITED: (429, "rate_limit_error", "rate_limit_exceeded"),
    FailureCode.CONTEXT_COMPACTION_FAILED: (400, _INVALID, "context_length_exceeded"),
    FailureCode.PROVIDER_REJECTED: (400, _INVALID, None),
    FailureCode.INPUT_REFUSED: (400, _INVALID, None),
    FailureCode.PROVIDER_UNAVAILABLE: (503, "server_error", None),
    FailureCode.PROVIDER_OVERLOADED: (503, "server_error", None),
}
# These may succeed later, but only once someone has paid or mended something.
_NOT_SOON = (FailureCode.BUDGET_EXHAUSTED, FailureCode.PROVIDER_CREDENTIALS)


def of_failure(failure: pb.Failure) -> HttpError:
    status, kind, code = _FAILURES.get(failure.code, (500, "server_error", None))
    is_retryable = failure.retryable and failure.code not in _NOT_SOON
    message = f"{failure.code}: {failure.message}"
    return HttpError(status, kind, code or failure.code, message, is_retryable=is_retryable)
