"""What a chat page needs of a session, beyond what the RPCs give a session token."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..artifacts.bucket import key_of
from ..contracts import messages, pb
from ..contracts.errors import StorageUnavailable
from ..contracts.history import UserMessage
from ..db.queries import turns
from ..db.queries.events import log_bounds
from ..db.queries.sessions import get_session
from . import checks
from .access import Caller
from .handlers import Handlers
from .session_tokens import require_session


@dataclass(frozen=True, slots=True)
class ChatState:
    user: str
    active_turn_id: str


@dataclass(frozen=True, slots=True)
class Span:
    """Where a turn's events begin, and where its session's end for now."""

    first_sequence: int
    last_sequence: int


class Chats(Handlers):
    async def state(self, session_id: str, caller: Caller) -> ChatState:
        checks.name("session_id", session_id)
        require_session(caller, session_id)
        session = await get_session(self.pool, caller.account_id, session_id)
        return ChatState(
            caller.token.user if caller.token else session.user, session.active_turn_id
        )

    async def span(self, session_id: str, turn_id: str, caller: Caller) -> Span:
        checks.name("turn", turn_id)
        require_session(caller, session_id)
        bounds = await log_bounds(self.pool, caller.account_id, session_id, turn_id)
        return Span(bounds.first_sequence or 1, bounds.last_sequence)

    async def waiting_input(self, session_id: str, caller: Caller) -> list[pb.InputTaken]:
        """What has been accepted, and is not in history yet."""
        require_session(caller, session_id)
        found = await turns.waiting_inputs(self.pool, caller.account_id, session_id)
        return [messages.input_taken(item) for item in found if isinstance(item, UserMessage)]

    async def links(self, shown: Iterable[pb.Artifact], caller: Caller) -> dict[str, str]:
        """Short-lived URLs, by id, for artifacts that the caller has been shown. None while S3 is away."""
        ids = list({artifact.id for artifact in shown if not artifact.unavailable_reason})
        try:
            urls = await self.node.bucket.urls([key_of(caller.account_id, each) for each in ids])
        except StorageUnavailable:
            return {}
        return dict(zip(ids, urls, strict=True))
