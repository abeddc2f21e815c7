"""A session's queue: making turns, and passing the session from one to the next."""

from ..contracts import telemetry
from ..contracts.progress import Progress
from ..contracts.turns import TurnSetup
from ..db.rows import TurnRow
from .drafts import SessionDraft, TurnDraft
from .views import turn_changed, turn_message


def add_turn(
    session: SessionDraft,
    setup: TurnSetup,
    progress: Progress,
    user: str,
    *,
    parent: TurnRow | None = None,
    goes_first: bool = False,
) -> TurnDraft:
    """Queue a turn. `start_next` starts it, if the session is free."""
    draft, queue = session.draft, session.row.queue
    turn_id = draft.new_id("turn")
    row = TurnRow(
        id=turn_id,
        account_id=session.row.account_id,
        session_id=session.id,
        root_turn_id=parent.root_turn_id if parent else turn_id,
        parent_turn_id=parent.id if parent else None,
        user_name=user,
        model=setup.terms.models[0].name,
        traceparent=telemetry.traceparent(),
        create_time=draft.now,
        first_sequence=session.row.last_sequence + 1,
        progress=progress,
        progress_time=draft.now,
        agent_version=setup.terms.agent_version,
    )
    session.row = session.row._replace(queue=(turn_id, *queue) if goes_first else (*queue, turn_id))
    turn = draft.add_turn(row, setup)
    turn.emit(turn_changed(turn_message(row)))
    return turn


def start_next(session: SessionDraft) -> None:
    """Give a free session to the first turn in its queue."""
    row = session.row
    if row.active_turn_id:
        return
    if not row.queue:
        session.row = row._replace(idle_since=session.draft.now)
        return
    session.row = row._replace(active_turn_id=row.queue[0], queue=row.queue[1:], idle_since=None)
    turn = session.draft.turn(row.queue[0])
    turn.row = turn.row._replace(progress_time=turn.now)
    turn.wake()


def unfinished_turn(session: SessionDraft) -> TurnDraft | None:
    """The turn that is running, or the one that will as soon as a cancelled attempt has stopped."""
    row, draft = session.row, session.draft
    if row.active_turn_id and not (active := draft.turn(row.active_turn_id)).row.state.is_final:
        return active
    return draft.turn(row.queue[0]) if row.queue else None
