"""The routes under /v1/conversations. A conversation is a session, and its metadata the session's labels."""

import re
from typing import Any

from ....contracts import limits, pb
from ....contracts.errors import Invalid, NotFound
from ..bodies import Json, validated
from ..exchange import Exchange, Handler
from . import items
from .inputs import Inputs
from .parameters import Closed, Metadata

# History items that are read at once.
_ENTRIES = 101


class _New(Closed):
    items: list[Any] = []  # noqa: RUF012
    metadata: Metadata = {}  # noqa: RUF012
    safety_identifier: str = ""


class _Changes(Closed):
    metadata: Metadata = {}  # noqa: RUF012


class _More(Closed):
    items: list[Any]


def _conversation(session: pb.Session) -> Json:
    created, metadata = session.create_time.seconds, dict(session.labels)
    return {"id": session.id, "object": "conversation", "created_at": created, "metadata": metadata}


async def _named(exchange: Exchange) -> pb.Session:
    response = await exchange.call(
        pb.GetSessionRequest(session_id=exchange.path("conversation_id"))
    )
    session: pb.Session = response.session
    return session


async def create(exchange: Exchange) -> Json:
    body, inputs = validated(_New, await exchange.body()), Inputs(exchange)
    await inputs.read("items", body.items)
    new = pb.Session(labels=body.metadata, user=body.safety_identifier)
    request = (exchange.request_id, exchange.digest)
    return _conversation(
        await exchange.service.conversations.create(new, inputs.items, request, exchange.caller)
    )


async def retrieve(exchange: Exchange) -> Json:
    return _conversation(await _named(exchange))


async def update(exchange: Exchange) -> Json:
    labels = validated(_Changes, await exchange.body()).metadata
    request = pb.UpdateSessionRequest(session_id=exchange.path("conversation_id"), labels=labels)
    request.update_mask.paths.append("labels")
    return _conversation((await exchange.call(request)).session)


async def delete(exchange: Exchange) -> Json:
    session_id = exchange.path("conversation_id")
    await exchange.call(pb.DeleteSessionRequest(session_id=session_id))
    return {"id": session_id, "object": "conversation.deleted", "deleted": True}


async def add_items(exchange: Exchange) -> Json:
    session = await _named(exchange)
    body, inputs = validated(_More, await exchange.body()), Inputs(exchange)
    await inputs.read("items", body.items)
    request = (exchange.request_id, exchange.digest)
    added = await exchange.service.conversations.add_items(
        session, inputs.items, request, exchange.caller
    )
    found = [item for entry in added for item in items.of_history(entry)]
    return items.page_of(found, len(found))


async def _find(
    exchange: Exchange, session: pb.Session, item_id: str
) -> tuple[pb.HistoryItem, Json]:
    """An item, and the entry of history that it is a part of."""
    conversations, inner_id = exchange.service.conversations, item_id.partition("_")[2]
    if by_position := re.fullmatch(r"at(\d{1,15})\.\d+", inner_id):
        position = int(by_position[1])
    else:
        position = await conversations.position_of(session, inner_id)
    # A call's result comes somewhere after the call.
    count = limits.CALLS_PER_STEP + 1 if item_id.startswith("fco_") else 1
    end, start = position + count, position
    while start < end:
        entries, following = await conversations.items_from(
            session, start, end - start, newest_first=False
        )
        for entry in entries:
            for item in items.of_history(entry):
                if item["id"] == item_id:
                    return entry, item
        start = following or end
    raise NotFound("item", item_id)


async def list_items(exchange: Exchange) -> Json:
    session = await _named(exchange)
    count, newest_first, after = items.list_query(exchange)
    try:
        start = (await _find(exchange, session, after))[0].position if after else None
    except NotFound:
        raise Invalid("after", "is not the id of an item of this conversation") from None
    found: list[Json] = []
    size = 0
    while True:
        entries, start = await exchange.service.conversations.items_from(
            session, start, _ENTRIES, newest_first=newest_first
        )
        page = [
            item
            for entry in entries
            for item in items.of_history(entry)[:: -1 if newest_first else 1]
        ]
        found += items.following(page, after)
        after, size = "", size + sum(entry.ByteSize() for entry in entries)
        if start is None or len(found) > count or (found and size >= limits.PAGE_BYTES):
            return items.page_of(found, count, start is not None)


async def retrieve_item(exchange: Exchange) -> Json:
    return (await _find(exchange, await _named(exchange), exchange.path("item_id")))[1]


async def delete_item(exchange: Exchange) -> Json:
    session = await _named(exchange)
    entry, item = await _find(exchange, session, exchange.path("item_id"))
    if item["type"] == "function_call_output":
        entry, item = await _find(exchange, session, f"fc_{item['call_id']}")
    inner_id = item["id"].partition("_")[2]
    # A message that came without an id is known only by its place.
    inner_id = "" if re.fullmatch(r"at\d+\.\d+", inner_id) else inner_id
    await exchange.service.conversations.remove(session, entry.position, inner_id, exchange.caller)
    return _conversation(session)


_ONE = "/v1/conversations/{conversation_id}"
ROUTES: dict[tuple[str, str], Handler] = {
    ("POST", "/v1/conversations"): create,
    ("GET", _ONE): retrieve,
    ("POST", _ONE): update,
    ("DELETE", _ONE): delete,
    ("POST", f"{_ONE}/items"): add_items,
    ("GET", f"{_ONE}/items"): list_items,
    ("GET", f"{_ONE}/items/{{item_id}}"): retrieve_item,
    ("DELETE", f"{_ONE}/items/{{item_id}}"): delete_item,
}
