"""Why a request is refused, and why a turn fails."""

from enum import StrEnum
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    # The commands load this module at once, and protobuf only when they need it.
    from .money import Shortfall


class SetupError(Exception):
    """Configuration or a dependency is wrong. The message is one line for the operator."""


class StorageUnavailable(Exception):
    """S3 could not be reached, or has refused a request."""


class Outage(Exception):
    """Postgres is away or too busy, so the same work may succeed later. Only `db` raises this."""


class TooCostly(Exception):
    """Work on a tenant's input was stopped at its limit of time or memory."""


class Refusal(Exception):
    """A request that will not be served. `status` names its gRPC status code."""

    status: ClassVar[str]


class Invalid(Refusal):
    status = "INVALID_ARGUMENT"

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class NotFound(Refusal):
    status = "NOT_FOUND"

    def __init__(self, kind: str, name: str, hint: str = "") -> None:
        super().__init__(f"{kind} {name[:200]!r} not found{hint}")
        self.kind = kind


class AlreadyExists(Refusal):
    status = "ALREADY_EXISTS"


class WrongState(Refusal):
    status = "FAILED_PRECONDITION"


class NoCredit(WrongState):
    def __init__(self, account_id: str, shortfall: "Shortfall | None") -> None:
        super().__init__(f"account {account_id!r} has no credit to pay with")
        self.shortfall = shortfall


class Busy(WrongState):
    """A turn is in the way. The same request may succeed once that has got further."""


class Claimed(Refusal):
    status = "ABORTED"


class OverLimit(Refusal):
    status = "RESOURCE_EXHAUSTED"


class Throttled(OverLimit):
    """The account asks for too much at once. The same request may succeed a moment later."""


class Unauthenticated(Refusal):
    status = "UNAUTHENTICATED"


class Denied(Refusal):
    status = "PERMISSION_DENIED"


class Unavailable(Refusal):
    status = "UNAVAILABLE"


class FailureCode(StrEnum):
    PROVIDER_REJECTED = "provider_rejected"
    PROVIDER_UNAVAILABLE = "provider_unavailable"
    PROVIDER_OVERLOADED = "provider_overloaded"
    PROVIDER_RATE_LIMITED = "provider_rate_limited"
    PROVIDER_CREDENTIALS = "provider_credentials"
    CONTEXT_COMPACTION_FAILED = "context_compaction_failed"
    OUTPUT_INVALID = "output_invalid"
    INPUT_REFUSED = "input_refused"
    TOOL_UNAVAILABLE = "tool_unavailable"
    BUDGET_EXHAUSTED = "budget_exhausted"
    CAPACITY_EXHAUSTED = "capacity_exhausted"
    PAUSE_EXPIRED = "pause_expired"
    STREAM_INTERRUPTED = "stream_interrupted"
    WORKERS_LOST = "workers_lost"
    INTERNAL_ERROR = "internal_error"

    @property
    def retryable(self) -> bool:
        """Whether the same input may succeed later."""
        return self not in (
            self.PROVIDER_REJECTED,
            self.CONTEXT_COMPACTION_FAILED,
            self.INPUT_REFUSED,
        )
