"""Checking and storing the items of a request's input. Errors name each by its place in the request."""

import copy
import re
from collections.abc import Sequence

from ..artifacts.store import Store
from ..contracts import pb
from ..contracts.errors import Invalid
from ..contracts.history import Entry, UserMessage
from ..contracts.ids import new_id
from ..db.queries import history
from ..rules.responses import InputItem
from . import content, imports


async def as_history(
    store: Store, items: Sequence[InputItem], user: str, follows_session_id: str = ""
) -> list[Entry]:
    given = [_with_ids(each.item, user) for each in items]
    has_calls = any(item.model_step.tool_calls for item in given)
    is_at_risk = has_calls and follows_session_id
    taken = await history.call_ids(store.database.pool, follows_session_id) if is_at_risk else ()
    try:
        return await imports.read_history(store, given, taken)
    except Invalid as error:
        place = re.match(r"history\[(\d+)\]", error.field)
        raise Invalid(items[int(place[1])].field if place else "input", error.problem) from None


def _with_ids(item: pb.HistoryItem, user: str) -> pb.HistoryItem:
    item = copy.copy(item)
    if item.HasField("user_message"):
        item.user_message.input_id, item.user_message.user = new_id("in"), user
    for message in item.model_step.messages:
        message.message_id = new_id("said")
    return item


async def as_messages(store: Store, items: Sequence[InputItem], user: str) -> list[UserMessage]:
    messages = []
    for each in items:
        field, parts = f"{each.field}.content", each.item.user_message.input
        content.check_input(field, parts)
        messages.append(UserMessage(await content.accept(store, field, parts), new_id("in"), user))
    return messages
