"""One request, as a route's handler sees it, and what the handler may answer with."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from google.protobuf.message import Message

from ...contracts import pb
from ...contracts.errors import Invalid
from ...service import checks
from ...service.access import Caller
from ...service.operations import Service
from ..intake import Intake
from . import bodies
from .bodies import Json
from .errors import HttpError
from .retries import SdkTry


class Exchange:
    def __init__(self, sdk_try: SdkTry, caller: Caller, service: Service, intake: Intake) -> None:
        self.sdk_try, self.request = sdk_try, sdk_try.request
        self.caller, self.service, self._intake = caller, service, intake
        # What is held until the handler has returned, and until the answer has been sent.
        self.while_handled, self.while_open = AsyncExitStack(), ExitStack()
        # Of the body, once that has been read.
        self.digest = b""

    async def body(self) -> Json:
        request = self.request
        reading = self._intake.request(
            partial(bodies.read, request), bodies.parse, bodies.expected_bytes(request)
        )
        body = await self.while_handled.enter_async_context(reading)
        self.digest = await bodies.digest(request)
        return body

    def count_as_stream(self) -> None:
        """Before a turn is started, so that a request that is refused for this has started none."""
        streaming = self.service.authenticator.streaming(self.caller)
        self.caller = self.while_open.enter_context(streaming)

    async def call(self, request: Message) -> Any:
        """The RPC that takes this request."""
        name = request.DESCRIPTOR.name.removesuffix("Request")
        return await self.service.operations[name].call(request, self.caller)

    def path(self, name: str) -> str:
        return _checked(name, self.request.match_info[name])

    def query(self, name: str) -> str:
        return _checked(name, self.request.query.get(name, ""))

    def number(self, name: str, default: int, least: int, most: int) -> int:
        try:
            value = int(self.query(name) or default)
        except ValueError:
            raise Invalid(name, "must be a whole number") from None
        checks.between(name, value, least, most)
        return value

    @property
    def request_id(self) -> str:
        return _checked("Idempotency-Key", self.request.headers.get("idempotency-key", ""))


def _checked(field: str, value: str) -> str:
    if not value.isprintable():
        raise Invalid(field, "has a character that is not printable")
    checks.name(field, value)
    return value


class Follow(ABC):
    """An answer that is made of a session's events, as they come. `following.py` feeds it."""

    # Whether it goes out as server-sent events. If not, `result` is sent once it is over.
    is_streamed = True
    headers: dict[str, str] = {}  # noqa: RUF012

    def __init__(self, watch: pb.WatchEventsRequest) -> None:
        # Its `after_sequence` moves on with each event.
        self.watch = watch
        self.is_over = False

    @abstractmethod
    def opening(self) -> bytes:
        """What is sent before any event has come."""

    @abstractmethod
    async def feed(self, events: Sequence[pb.Event]) -> bytes:
        """What is sent for these events."""

    @abstractmethod
    def failure(self, error: HttpError) -> bytes:
        """What ends a stream that cannot go on."""

    @property
    def kept_bytes(self) -> int:
        """Roughly, the memory that it has to keep until it is over."""
        return 0

    @property
    def may_be_refused(self) -> bool:
        """Whether it has shown nothing yet, so that a failure could still be the HTTP status."""
        return False

    def result(self) -> Json:
        """Raises HttpError if it has failed."""
        raise NotImplementedError

    async def abandoned(self) -> None:  # noqa: B027
        """Its client has hung up before the end."""


# None is an answer with no content.
Handler = Callable[[Exchange], Awaitable[Json | Follow | None]]
