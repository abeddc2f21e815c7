"""Accepting a request for a response: finding the session and the turn in which it goes on.

| The request | It goes on in |
|---|---|
| Answers a response whose turn still waits | That turn |
| Follows a session's latest response, or names a conversation | A new turn of that session |
| Follows any other response | A fork |
| Brings its whole input | A new session |

The choice is made without locks. A decision raises Busy if the session has moved on since.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from ..artifacts.store import Store
from ..contracts import pb
from ..contracts.errors import Busy, Invalid, NotFound
from ..contracts.history import Entry, Guidance, Step, Text, ToolOutput, UserMessage
from ..contracts.ids import new_id
from ..db.queries import actions, events, history, responses
from ..db.queries.requests import RequestKey, Result
from ..db.queries.responses import ResponseRow
from ..db.queries.sessions import get_session
from ..process.node import Node
from ..rules import responses as rules
from ..rules.responses import InputItem
from ..rules.tools import NOT_COMPLETED
from ..turns import forks, sessions, views
from ..turns import responses as decisions
from ..turns.actions import Answer
from ..turns.drafts import TreeDraft
from ..turns.responses import Continuation, NewResponse
from .access import Caller
from .actions import prepare_answer
from .idempotency import Decision, once
from .input_items import as_history, as_messages
from .response_setups import Asked, new_response

_EVENTS_AT_ONCE = 50
# Vendors refuse a prompt that has no user's message, or that ends in the model's own words.
_GO_ON = Guidance("Go on.", hidden=True)
_NO_RESULT = (Text(NOT_COMPLETED),)


@dataclass(slots=True)
class Earlier:
    """A response that has ended."""

    row: ResponseRow
    # Its turn as it was then, and what the model had said.
    turn: pb.Turn
    texts: set[str]
    end_time: datetime
    # The turn still waits for all that it did then.
    is_waiting: bool = False


async def read_earlier(node: Node, row: ResponseRow) -> Earlier | None:
    """None if the response has not ended."""
    texts: set[str] = set()
    where, after = (node.pool, row.session_id, row.turn_id), row.after_sequence
    while page := await events.decided_after(*where, after, _EVENTS_AT_ONCE):
        for event in page:
            texts.update(part.text for part in event.message_completed.content)
            if rules.ends_response(event):
                end_time = event.time.ToDatetime(UTC)
                return await _with_state(node, Earlier(row, event.turn_changed, texts, end_time))
        after = page[-1].sequence
    return None


async def _with_state(node: Node, earlier: Earlier) -> Earlier:
    if pending := earlier.turn.pending_actions:
        now = await views.get_turn(node.pool, earlier.row.account_id, earlier.row.turn_id)
        still = {action.id: action for action in now.pending_actions}
        earlier.is_waiting = all(action.id in still for action in pending)
        # A large event has left their arguments out.
        for action in pending if earlier.is_waiting else ():
            action.CopyFrom(still[action.id])
    return earlier


class Start:
    """One try at accepting one request."""

    def __init__(self, node: Node, caller: Caller, asked: Asked, key: RequestKey) -> None:
        self._node, self._caller, self._asked, self._key = node, caller, asked, key
        self._pool, self._account_id = node.pool, caller.account_id

    async def accept(self) -> Result:
        if self._asked.conversation_id:
            return await self._in_conversation()
        if self._asked.previous_response_id:
            return await self._after_response()
        return await self._from_whole_input()

    async def _in_conversation(self) -> Result:
        asked = self._asked
        session = await get_session(self._pool, self._account_id, asked.conversation_id)
        if not session.active_turn_id:
            return await self._in_session(session, None, in_conversation=True)
        row = await responses.last_of_session(self._pool, self._account_id, session.id)
        earlier = row and await read_earlier(self._node, row)
        if not (earlier and earlier.is_waiting):
            raise Busy(f"conversation {session.id} is busy with turn {session.active_turn_id}")
        return await self._in_turn(session, earlier, asked.items)

    async def _after_response(self) -> Result:
        asked, response_id = self._asked, self._asked.previous_response_id
        row = await responses.find(self._pool, self._account_id, response_id)
        if row is None or not row.is_stored:
            raise NotFound("previous response", response_id)
        if not (earlier := await read_earlier(self._node, row)):
            raise Busy(f"the previous response, {response_id}, has not ended")
        session = await get_session(self._pool, self._account_id, row.session_id)
        self._follow(row)
        if earlier.turn.pending_actions:
            if earlier.is_waiting and asked.is_stored:
                return await self._in_turn(session, earlier, asked.items)
            return await self._in_fork(session, earlier)
        end = await history.last_of_turn(self._pool, session.id, row.turn_id, row.after_position)
        if asked.is_stored and not session.active_turn_id and end == await self._end_of(session):
            return await self._in_session(session, end, in_conversation=row.in_conversation)
        return await self._in_fork(session, earlier, end)

    async def _from_whole_input(self) -> Result:
        items = self._asked.items
        split = rules.after_last_step(items)
        earlier = await self._waiting_for(items[split:])
        if (
            earlier
            and split
            and earlier.row.is_stored == self._asked.is_stored
            and earlier.row.input_digest == rules.digest(items[: split - 1])
            and rules.repeats_output(
                items[split - 1].item.model_step, earlier.texts, earlier.turn.pending_actions
            )
        ):
            session = await get_session(self._pool, self._account_id, earlier.row.session_id)
            return await self._in_turn(session, earlier, items[split:])
        made = await self._in_new_session()
        await self._abandon(earlier)
        return made

    async def _waiting_for(self, items: Sequence[InputItem]) -> Earlier | None:
        """The response whose turn waits for the first answer among these items."""
        if not (answer := next((each for each in items if each.answers), None)):
            return None
        stored = None
        if answer.kind == "approval":
            with suppress(NotFound):
                stored = await actions.find_action(self._pool, self._account_id, answer.answers)
        else:
            stored = await actions.find_by_call(self._pool, self._account_id, answer.answers)
        if stored is None or stored.state != "open":
            return None
        row = await responses.last_of_session(self._pool, self._account_id, stored.root_session_id)
        earlier = row and await read_earlier(self._node, row)
        return earlier if earlier and earlier.is_waiting else None

    async def _abandon(self, earlier: Earlier | None) -> None:
        """If this process dies first, that turn ends when its calls time out."""
        if earlier and earlier.is_waiting and not earlier.row.in_conversation:
            with suppress(NotFound):
                await self._node.writer.change_turn(earlier.row.turn_id, decisions.abandon)

    async def _in_turn(
        self, session: pb.Session, earlier: Earlier, items: Sequence[InputItem]
    ) -> Result:
        parked = earlier.turn
        self._follow(earlier.row)
        if self._asked.user not in ("", parked.user):
            raise Invalid("user", "must be that of the response whose calls this request answers")
        given, rest = rules.split_answers(items, parked.pending_actions)
        for each in rest:
            if each.kind not in ("user_message", "note"):
                raise Invalid(each.field, "is neither a message nor an answer to the last response")
        new = await self._new(session, in_conversation=earlier.row.in_conversation)
        async with self._node.store(self._account_id, session.id).provisional() as store:
            said = [each for each in rest if each.kind == "user_message"]
            continuation = Continuation(
                parked,
                await self._answers(store, new, parked.pending_actions, given),
                await as_messages(store, said, parked.user),
                [each.item.note for each in rest if each.kind == "note"],
            )
            return await self._commit(
                store,
                lambda draft: decisions.go_on(draft.turn(parked.id), new, continuation),
                session.id,
            )

    async def _in_session(
        self, session: pb.Session, end: int | None, *, in_conversation: bool
    ) -> Result:
        items, system = self._asked.items, ""
        if items and items[0].kind == "note" and not await self._end_of(session):
            system, items = take_system_messages(session, items)
        new = await self._new(session, in_conversation=in_conversation)
        async with self._node.store(self._account_id, session.id).provisional() as store:
            entries, said = await self._beginning(store, new, items, [], session.id, end)

            def start(draft: TreeDraft) -> Result:
                decisions.require_idle(home := draft.session(session.id), 0 if system else end)
                if system:
                    home.columns["agent"] = session.agent.SerializeToString()
                return decisions.start(home, new, entries, said)

            return await self._commit(store, start, session.id)

    async def _in_fork(self, source: pb.Session, earlier: Earlier, end: int = 0) -> Result:
        new, items = await self._new(source, in_conversation=False), self._asked.items
        async with self._node.store(self._account_id, new_id("ses")).provisional() as store:
            results: list[Entry] = []
            if pending := earlier.turn.pending_actions:
                given, items = rules.split_answers(items, pending)
                end, results = await self._results(store, new, earlier, given)
            entries, said = await self._beginning(store, new, items, results, source.id, end)

            def name(fork: pb.Session) -> None:
                fork.id = store.root_session_id

            def start(draft: TreeDraft) -> Result:
                return decisions.start(
                    forks.fork_at(draft.session(source.id), end, name), new, entries, said
                )

            made = await self._commit(store, start, source.id)
        await self._abandon(earlier)
        return made

    async def _in_new_session(self) -> Result:
        asked = self._asked
        session = pb.Session(id=new_id("ses"), user=asked.user)
        _, items = take_system_messages(session, asked.items)
        new = await self._new(session, in_conversation=False)
        # The requests of one conversation each make a session, and should share the provider's cache.
        opening = asked.cache_key.encode() or rules.digest(
            asked.items[: len(asked.items) - len(items) + 1]
        )
        cache_id = hashlib.sha256(self._account_id.encode() + opening).hexdigest()[:32]
        async with self._node.store(self._account_id, session.id).provisional() as store:
            entries, said = await self._beginning(store, new, items, [], "", 0)

            def start(draft: TreeDraft) -> Result:
                home = sessions.add(draft, self._account_id, session)
                home.context = replace(home.context, cache_id=cache_id)
                return decisions.start(home, new, entries, said)

            return await self._commit(store, start, None)

    def _follow(self, row: ResponseRow) -> None:
        self._asked = replace(self._asked, model=self._asked.model or row.model)

    async def _new(self, session: pb.Session, *, in_conversation: bool) -> NewResponse:
        return await new_response(
            self._node, self._caller, self._asked, session, in_conversation=in_conversation
        )

    async def _commit(self, store: Store, decision: Decision, session_id: str | None) -> Result:
        def with_uploads(draft: TreeDraft) -> Result | None:
            store.adopt(draft)
            return decision(draft)

        return await once(self._node.writer, self._key, with_uploads, session_id)

    async def _end_of(self, session: pb.Session) -> int:
        entries, _ = await history.read_backwards(self._pool, session.id, 2**62, 1)
        return entries[0].position if entries else 0

    async def _beginning(
        self,
        store: Store,
        new: NewResponse,
        items: Sequence[InputItem],
        results: list[Entry],
        follows_session_id: str,
        end: int | None,
    ) -> tuple[list[Entry], list[UserMessage]]:
        """What a new turn adds to a history that ends at `end`, and its input."""
        split = rules.split_messages(items)
        entries = results + await as_history(store, split.history, new.user, follows_session_id)
        if said := await as_messages(store, split.messages, new.user):
            return entries, said
        before = entries
        if not entries and end != 0:
            before, _ = await history.read_backwards(
                self._pool, follows_session_id, (end or 2**61) + 1, 1
            )
        if not before or isinstance(before[-1].item, Step):
            entries.append(Entry(0, new_id("turn"), _GO_ON))
        return entries, []

    async def _answers(
        self,
        store: Store,
        new: NewResponse,
        pending: Sequence[pb.Action],
        given: Sequence[InputItem],
    ) -> dict[str, Answer]:
        answers = {}
        for action, each in zip(pending, given, strict=True):
            if isinstance(each.value, pb.ResolveActionRequest):
                request = each.value
            elif action.kind == pb.ACTION_KIND_QUESTION:
                parts = each.value.tool_result.result.content
                request = pb.ResolveActionRequest(answer="".join(part.text for part in parts))
            else:
                request = pb.ResolveActionRequest(tool_result=each.value.tool_result.result)
            resolved = pb.ActionResolved(resolved_by=new.user, key_id=self._caller.own.key_id)
            try:
                answers[action.id] = await prepare_answer(
                    store, new.setup.terms, action, request, resolved
                )
            except Invalid as error:
                raise Invalid(each.field, error.problem) from None
        return answers

    async def _results(
        self, store: Store, new: NewResponse, earlier: Earlier, given: Sequence[InputItem]
    ) -> tuple[int, list[Entry]]:
        """For a fork: the position of the step that made these calls, and a result for each of its calls."""
        row, pending = earlier.row, earlier.turn.pending_actions
        position = await history.find_position(self._pool, row.session_id, pending[0].call.id)
        if not position or any(
            a.kind == pb.ACTION_KIND_APPROVAL or a.turn_id != row.turn_id for a in pending
        ):
            why = (
                "is stored, so this request must be too"
                if earlier.is_waiting
                else "no longer waits"
            )
            raise Invalid(
                "previous_response_id",
                f"only its own turn can take an approval or a delegate's answer, and that {why}",
            )
        [step] = await history.read_context(self._pool, row.session_id, position, position)
        assert isinstance(step.item, Step)
        calls = step.item.calls
        after = await history.read_context(
            self._pool, row.session_id, position + 1, position + len(calls)
        )
        outputs = {e.item.call_id: e.item for e in after if isinstance(e.item, ToolOutput)}
        answers = await self._answers(store, new, pending, given)
        for action in pending:
            outputs[action.call.id] = ToolOutput(action.call.id, answers[action.id].result or ())
        results = [outputs.get(call.id) or ToolOutput(call.id, _NO_RESULT, True) for call in calls]
        return position, [Entry(0, step.turn_id, result) for result in results]


def take_system_messages(
    session: pb.Session, items: Sequence[InputItem]
) -> tuple[str, Sequence[InputItem]]:
    """Add those that open an empty session to its instructions. Returns them, and the other items."""
    if session.agent_name:
        return "", items
    system, rest = rules.split_system(items)
    session.agent.instructions = "\n\n".join(filter(None, (session.agent.instructions, system)))
    return system, rest
