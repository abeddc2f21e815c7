"""Sessions as conversations, to whose history a caller can add and from which it can delete."""

from collections.abc import Mapping, Sequence
from functools import partial

from ..contracts import limits, messages, pb
from ..contracts.errors import Invalid, NotFound
from ..contracts.history import Entry
from ..contracts.ids import new_id
from ..contracts.text import byte_size
from ..db.queries import history
from ..db.queries.requests import RequestKey, Result, recall
from ..db.queries.sessions import get_session
from ..rules.responses import InputItem, without_approvals
from ..turns import removals, sessions
from ..turns.drafts import SessionDraft, TreeDraft
from ..turns.responses import require_idle
from . import checks
from .access import Caller
from .agents import check_session
from .handlers import Handlers
from .idempotency import once
from .input_items import as_history
from .response_starts import take_system_messages

# The system messages that opened a conversation count as the item at this position.
INSTRUCTIONS = 0


class Conversations(Handlers):
    async def create(
        self,
        new: pb.Session,
        items: Sequence[InputItem],
        request: tuple[str, bytes],
        caller: Caller,
    ) -> pb.Session:
        """`request` is its id, if it has one, and its digest."""
        account_id = caller.account_id
        key = RequestKey(account_id, "CreateConversation", *request)
        if not (made := await recall(self.pool, key)):
            _check(new.labels, new.user)
            new.id = new_id("ses")
            _, items = _opened_with(new, items)
            async with self.node.store(account_id, new.id).provisional() as store:
                entries = await as_history(store, without_approvals(items), new.user)

                def create(draft: TreeDraft) -> Result:
                    store.adopt(draft)
                    return sessions.create(draft, account_id, new, entries)

                made = await once(self.writer, key, create)
        return await get_session(self.pool, account_id, made["session_id"])

    async def add_items(
        self,
        session: pb.Session,
        items: Sequence[InputItem],
        request: tuple[str, bytes],
        caller: Caller,
    ) -> list[pb.HistoryItem]:
        key = RequestKey(caller.account_id, "CreateConversationItems", *request)
        added = await recall(self.pool, key) or await self._add(session, items, key)
        if added["session_id"] != session.id:
            raise Invalid("Idempotency-Key", "was used for another conversation")
        entries = await history.read_context(self.pool, session.id, added["first"], added["last"])
        return [*_instructions(session) * added["has_system"], *_shown(entries)]

    async def _add(
        self, session: pb.Session, items: Sequence[InputItem], key: RequestKey
    ) -> Result:
        system = ""
        if not (await history.read_history(self.pool, session.id, 0, 1))[0]:
            system, items = _opened_with(session, items)
        async with self.node.store(key.account_id, session.id).provisional() as store:
            entries = await as_history(store, without_approvals(items), session.user, session.id)

            def add(draft: TreeDraft) -> Result:
                require_idle(home := draft.session(session.id), 0 if system else None)
                store.adopt(draft)
                if system:
                    home.columns["agent"] = session.agent.SerializeToString()
                first = home.row.last_position + 1
                sessions.append(home, entries)
                last = home.row.last_position
                return {
                    "session_id": session.id,
                    "first": first,
                    "last": last,
                    "has_system": bool(system),
                }

            return await once(self.writer, key, add, session.id)

    async def position_of(self, session: pb.Session, id_inside: str) -> int:
        checks.name("item_id", id_inside)
        if position := await history.find_position(self.pool, session.id, id_inside):
            return position
        raise NotFound("item", id_inside)

    async def items_from(
        self, session: pb.Session, first: int | None, count: int, *, newest_first: bool
    ) -> tuple[list[pb.HistoryItem], int | None]:
        """A page that begins at this position, or at an end, and where the next begins if one does."""
        if newest_first:
            before = 2**62 if first is None else first + 1
            entries, has_next = await history.read_backwards(self.pool, session.id, before, count)
            items = _shown(entries) + _instructions(session) * (not has_next)
            return items, entries[-1].position - 1 if has_next else None
        entries, has_next = await history.read_history(
            self.pool, session.id, max((first or 0) - 1, 0), count
        )
        items = _instructions(session) * (not first) + _shown(entries)
        return items, entries[-1].position + 1 if has_next else None

    async def remove(
        self, session: pb.Session, position: int, id_inside: str, caller: Caller
    ) -> None:
        await self.writer.change_session(
            session.id, partial(_remove, position=position, id_inside=id_inside), caller.account_id
        )


def _remove(session: SessionDraft, position: int, id_inside: str) -> None:
    require_idle(session)
    if position == INSTRUCTIONS:
        sessions.update(session, lambda changed: changed.agent.ClearField("instructions"))
    else:
        removals.remove(session, position, id_inside)


def _check(labels: Mapping[str, str], user: str) -> None:
    check_session(labels, ())
    checks.name("safety_identifier", user)


def _opened_with(
    session: pb.Session, items: Sequence[InputItem]
) -> tuple[str, Sequence[InputItem]]:
    system, rest = take_system_messages(session, items)
    if byte_size(session.agent.instructions) > limits.TEXT_BYTES:
        raise Invalid("items", f"system messages may have {limits.TEXT_BYTES} bytes at most")
    return system, rest


def _instructions(session: pb.Session) -> list[pb.HistoryItem]:
    own = "" if session.agent_name else session.agent.instructions
    return [pb.HistoryItem(position=INSTRUCTIONS, note=own)] if own else []


def _shown(entries: Sequence[Entry]) -> list[pb.HistoryItem]:
    return [messages.history_item(entry) for entry in entries if not entry.is_hidden]
