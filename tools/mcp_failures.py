"""What a failed MCP request says about the call: it was answered, never ran, or may have run.

The SDK reports several failures of its own as if the server had sent them as JSON-RPC errors. They
are told apart here, since only an error that the server did send is an answer.
"""

import json
import re

import httpx2
import mcp
import mcp_types
from pydantic import ValidationError

from ..contracts.text import one_line
from .context import ToolError
from .tool import OutcomeUnknown

# These arise before any of a request is written.
_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
# A gateway that gave up waiting sends these, whatever it puts in the body.
_GAVE_UP = (408, 499, 502, 504)
# For other methods, such as the probe of the protocol's version, the SDK acts on a bad status.
_CHECKED_METHODS = ("initialize", "tools/list", "tools/call")

# Only their wording marks these errors as the SDK's own.
_NO_ANSWER = re.compile(
    r"server answered a request with 202|Unexpected content type:|SSE stream failed:"
    r"|Failed to parse (JSON response|SSE message):.*Invalid JSON: (EOF|expected|trailing)",
    re.DOTALL,
)
UNREADABLE = "Server response is not a JSON-RPC message"
_UNREADABLE_ANSWER = re.compile(
    rf"Failed to parse (JSON response|SSE message):|Server response contains undecodable|{UNREADABLE}"
)
_REDIRECTED = re.compile(r"Redirect to \S+ not followed")


class BadStatus(httpx2.RequestError):
    """An HTTP error that carries no JSON-RPC answer. The SDK passes it on as a failure's cause."""

    def __init__(self, response: httpx2.Response) -> None:
        self.status = response.status_code
        self.wants_credential = _wants_credential(response)
        wait = one_line(response.headers.get("retry-after", ""), 40)
        said = f"HTTP {self.status} {httpx2.codes.get_reason_phrase(self.status)}".strip()
        super().__init__(f"{said}, Retry-After: {wait}" if wait else said, request=response.request)


def _wants_credential(response: httpx2.Response) -> bool:
    lacks_scope = "insufficient_scope" in response.headers.get("www-authenticate", "")
    return response.status_code == 401 or (response.status_code == 403 and lacks_scope)


def _ungrouped(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def refuses_credential(error: BaseException) -> bool:
    error = _ungrouped(error)
    return any(isinstance(e, BadStatus) and e.wants_credential for e in (error, error.__cause__))


async def check_status(response: httpx2.Response, *, has_credential: bool) -> None:
    """A response hook. The SDK would drop the status, which tells a refusal from a lost call."""
    request = response.request
    if not response.is_error or request.method != "POST":
        return
    if json.loads(await request.aread()).get("method") not in _CHECKED_METHODS:
        return
    if has_credential and _wants_credential(response):
        raise BadStatus(response)
    is_session_lost = response.status_code == 404 and "mcp-session-id" in request.headers
    if response.status_code in _GAVE_UP or not (is_session_lost or await _is_answer(response)):
        raise BadStatus(response)


async def _is_answer(response: httpx2.Response) -> bool:
    if not response.headers.get("content-type", "").lower().startswith("application/json"):
        return False
    try:
        mcp_types.JSONRPCError.model_validate_json(await response.aread())
    except ValidationError:
        return False
    return True


def cause_of(error: BaseException) -> str:
    """One line for the model and the log. Messages that may quote the server's URL are left out."""
    error = _ungrouped(error)
    if isinstance(error.__cause__, httpx2.RequestError) and isinstance(error, mcp.MCPError):
        error = error.__cause__
    name = type(error).__name__
    match error:
        case BadStatus():
            return str(error)
        case mcp.MCPError(message=message) if _REDIRECTED.match(message):
            return "a redirect that was not followed"
        case mcp.MCPError(message=str(said)) | OSError(strerror=str(said)) if said:
            return one_line(f"{name}: {said}", 200)
    return name


def is_connection_lost(error: Exception) -> bool:
    """Whether the server may have lost what it kept for the session."""
    if isinstance(error, mcp.ConnectionClosedError):
        return not isinstance(error.__cause__, BadStatus)
    return isinstance(error, mcp.SessionNotFoundError)


def was_not_run(error: Exception) -> bool:
    match error, error.__cause__:
        case mcp.SessionNotFoundError(), _:
            return True
        case mcp.ConnectionClosedError(), BadStatus(status=status):
            return status < 500 and status not in _GAVE_UP
        case mcp.ConnectionClosedError(), httpx2.RequestError() as cause:
            # A GET that cannot connect was to resume the answer to a call that had been sent.
            return isinstance(cause, _NOT_SENT) and cause.request.method == "POST"
    return isinstance(error, mcp.MCPError) and bool(_REDIRECTED.match(error.message))


def outcome_of(server: str, error: Exception) -> ToolError | OutcomeUnknown:
    """Whatever is not known to be an answer or a refusal leaves the outcome unknown."""
    if isinstance(error, OutcomeUnknown):
        return error
    if isinstance(error, mcp.SessionNotFoundError):
        return ToolError(f"Server {server} has lost its session, and did not run this.")
    if was_not_run(error):
        return ToolError(f"Server {server} did not run this ({cause_of(error)}).")
    if isinstance(error, mcp.InputRequiredRoundsExceededError):
        return ToolError(f"The call did not finish: server {server} kept putting off its result.")
    # The subclasses are for timeouts and closed connections.
    if type(error) is not mcp.MCPError or _NO_ANSWER.match(error.message):
        return OutcomeUnknown(f"Server {server} gave no result ({cause_of(error)}).")
    if _UNREADABLE_ANSWER.match(error.message):
        return ToolError(
            f"Server {server} answered, but its answer cannot be read. "
            "The call may have taken effect, so check before you repeat it."
        )
    details = "" if error.data is None else f" {json.dumps(error.data, ensure_ascii=False)}"
    said = one_line(error.message + details, 4000)
    return ToolError(f"Server {server} answered with error {error.code}: {said}")
