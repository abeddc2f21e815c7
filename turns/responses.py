"""Beginning a response, in a new turn or in one that waits, and deleting those not to be stored."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

from ..artifacts import store
from ..artifacts.bucket import Bucket
from ..contracts import pb
from ..contracts.errors import Busy, NotFound
from ..contracts.history import Entry, UserMessage
from ..contracts.progress import Inbox, Needs, Progress, Retries, Steps
from ..contracts.turns import State, TurnSetup
from ..db.queries import actions, responses, retention, turns
from ..db.queries.requests import Result
from ..db.queries.responses import ResponseRow
from . import sessions
from .actions import Answer, give_answer
from .control import require_root, with_own_input
from .drafts import SessionDraft, TurnDraft
from .endings import cancel
from .queue import add_turn, start_next, unfinished_turn
from .writer import Writer


@dataclass(frozen=True, slots=True)
class NewResponse:
    # As it was asked for.
    model: str
    setup: TurnSetup
    needs: Needs
    user: str
    in_conversation: bool
    # None if it is to be stored.
    kept_for: timedelta | None
    settings_json: str
    input_json: str
    request_digest: bytes
    input_digest: bytes | None


def require_idle(session: SessionDraft, last_position: int | None = None) -> None:
    """With a position, its history must still end there."""
    require_root(session)
    if busy := unfinished_turn(session):
        raise Busy(f"session {session.id} is busy with turn {busy.id}")
    if last_position not in (None, session.row.last_position):
        raise Busy(f"another request has just added to session {session.id}")


def start(
    session: SessionDraft, new: NewResponse, history: Sequence[Entry], said: Sequence[UserMessage]
) -> Result:
    """In a new turn of an idle session."""
    after_sequence = session.row.last_sequence
    sessions.append(session, history)
    session.users.add(new.user)
    progress = Progress(with_own_input(session, Inbox(), said), needs=new.needs)
    turn = add_turn(session, new.setup, progress, new.user)
    start_next(session)
    return _record(turn, new, after_sequence, pb.Usage(), follows_tools=False)


@dataclass(frozen=True, slots=True)
class Continuation:
    # The turn as the last response left it, and the answers to its actions by their ids.
    parked: pb.Turn
    answers: Mapping[str, Answer]
    said: Sequence[UserMessage]
    guidance: Sequence[str]


def go_on(turn: TurnDraft, new: NewResponse, given: Continuation) -> Result:
    """In the turn that waits for these answers. It runs with the new request's settings from here on."""
    draft, after_sequence = turn.draft, turn.session.row.last_sequence
    if turn.row.state.is_final:
        raise Busy(f"turn {turn.id} has just ended")
    if (setup := draft.read(turns.read_setup, turn.id)) != new.setup:
        if turn.row.attempt_open:
            raise Busy(f"turn {turn.id} is at work, and cannot take other settings until it waits")
        draft.write(turns.replace_setup(turn.id, new.setup))
        terms = new.setup.terms
        turn.row = turn.row._replace(model=terms.models[0].name, agent_version=terms.agent_version)

    def answer(action: pb.Action) -> None:
        if draft.read(actions.find_action, turn.row.account_id, action.id).state != "open":
            raise Busy(f"another request has just answered action {action.id}")
        give_answer(draft.turn(action.turn_id), action.id, given.answers[action.id])

    draft.for_each(given.parked.pending_actions, answer)
    # Each response has a first step, for `tool_choice`, and a step limit of its own.
    steps = Steps(guidance=(*turn.steps.guidance, *given.guidance), last_text=turn.steps.last_text)
    inbox = with_own_input(turn.session, turn.inbox, given.said)
    turn.progress = replace(
        turn.progress, steps=steps, retries=Retries(), inbox=inbox, needs=new.needs
    )
    was_approved = any(a.kind == pb.ACTION_KIND_APPROVAL for a in given.parked.pending_actions)
    has_tools = bool(setup.agent.tools or setup.agent.sub_agents or was_approved)
    return _record(turn, new, after_sequence, given.parked.usage, follows_tools=has_tools)


def _record(
    turn: TurnDraft, new: NewResponse, after_sequence: int, used: pb.Usage, *, follows_tools: bool
) -> Result:
    row = ResponseRow(
        id=turn.draft.new_id("resp"),
        account_id=turn.row.account_id,
        session_id=turn.session.id,
        turn_id=turn.id,
        after_sequence=after_sequence,
        after_position=turn.session.row.last_position,
        usage_before=used.SerializeToString(),
        create_time=turn.now,
        in_conversation=new.in_conversation,
        wants_json=bool(new.setup.terms.output_schema_json),
        model=new.model,
        follows_tools=follows_tools,
        settings=new.settings_json,
        request_digest=new.request_digest,
        input_digest=new.input_digest,
        check_time=turn.now + new.kept_for if new.kept_for else None,
    )
    turn.draft.write(responses.insert(row, new.input_json))
    return {"session_id": row.session_id, "response_id": row.id}


def abandon(turn: TurnDraft) -> None:
    """The outputs that the turn waits for have gone to another."""
    if turn.row.open_actions:
        cancel(turn, "its function outputs came back in another request")


def delete(session: SessionDraft, row: ResponseRow) -> bool:
    """Returns whether the session, which was made for its responses and has no more, is now hidden."""
    draft = session.draft
    if not (row.in_conversation or draft.read(responses.has_others, session.id, row.id)):
        return sessions.hide(session)
    last = draft.read(responses.last_of_session, row.account_id, session.id)
    if last and last.id == row.id:
        cancel(draft.turn(row.turn_id), "its response was deleted")
    draft.write(responses.delete(row.id))
    return False


def _hide_if_left_alone(session: SessionDraft, kept_for: timedelta) -> bool:
    if not (turn := unfinished_turn(session)):
        return sessions.hide(session, kept_for)
    waits_for_caller = turn.row.state is State.WAITING and turn.row.open_actions > 0
    return (
        waits_for_caller and turn.row.progress_time < turn.now - kept_for and sessions.hide(session)
    )


async def delete_unstored(writer: Writer, bucket: Bucket, kept_for: timedelta) -> None:
    database, hide = writer.database, partial(_hide_if_left_alone, kept_for=kept_for)
    has_deleted = False
    while due := await responses.take_due_unstored(database.pool, kept_for / 4):
        for session_id in due:
            with suppress(NotFound):
                if await writer.change_session(session_id, hide):
                    await retention.purge(database, session_id)
                    has_deleted = True
    while has_deleted and await store.sweep(database, bucket):
        pass
