"""Serving a request once, however often it is sent."""

import hashlib
from collections.abc import Awaitable, Callable
from functools import partial

from google.protobuf.message import Message

from ..contracts.errors import Refusal
from ..db.queries.requests import RequestKey, Result, recall, remember
from ..db.snapshots import Snapshot, lock_session, peek_session
from ..turns.drafts import TreeDraft
from ..turns.writer import Writer

Decision = Callable[[TreeDraft], Result | None]


def digest_of(message: Message) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()


def request_key(account_id: str, request_id: str, request: Message) -> RequestKey:
    rpc = type(request).__name__.removesuffix("Request")
    return RequestKey(account_id, rpc, request_id, digest_of(request))


async def once(
    writer: Writer,
    key: RequestKey,
    decision: Decision,
    session_id: str | None = None,
) -> Result:
    """Commit the decision, unless this request has been served: then give that result.

    A repeat is found out by its failure, at the key's index if not before. So a first request pays
    for no look-up.
    """

    def remembered(draft: TreeDraft) -> Result:
        result = decision(draft) or {}
        if key.request_id:
            draft.write(remember(key, result))
        return result

    pool = writer.database.pool
    try:
        if session_id is None:
            return (await writer.apply(remembered, cached=Snapshot())).result
        lock = partial(lock_session, session_id=session_id, account_id=key.account_id)
        seen = await peek_session(pool, session_id, key.account_id)
        return (await writer.apply(remembered, lock, seen)).result
    except Exception:
        if (earlier := await recall(pool, key)) is None:
            raise
        return earlier


async def once_checked(
    writer: Writer, key: RequestKey, checking: Awaitable[Decision], session_id: str | None = None
) -> Result:
    """A repeat gets its first result, even if the same request would now be refused."""
    try:
        decision = await checking
    except Refusal:
        if (earlier := await recall(writer.database.pool, key)) is None:
            raise
        return earlier
    return await once(writer, key, decision, session_id)
