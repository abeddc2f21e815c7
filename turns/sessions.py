"""Creating, changing and deleting sessions, and giving them titles."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta

from ..billing import admission
from ..billing.admission import Admitted, ProposedCall
from ..billing.limits import set_ceiling
from ..billing.settlement import CallOutcome, estimate
from ..contracts import pb
from ..contracts.errors import WrongState
from ..contracts.history import Entry, UserMessage
from ..contracts.money import Report
from ..db.queries import model_calls, schedules, sessions
from ..db.queries.requests import Result
from ..db.rows import SessionRow
from ..rules.imports import context_after
from .drafts import SessionDraft, TreeDraft, TurnDraft
from .endings import cancel_all
from .model_calls import close_call, find_open_call


def add(
    draft: TreeDraft, account_id: str, new: pb.Session, speakers: Iterable[str] = ()
) -> SessionDraft:
    """A root session. `speakers` are the users in the history that it will begin with."""
    row = SessionRow(new.id, account_id, new.id, new.workspace, idle_since=draft.now)
    session = draft.add_session(row)
    session.columns |= sessions.columns_of(new)
    draft.write(sessions.put_details(row, new))
    session.users |= {new.user, *speakers}
    return session


def append(session: SessionDraft, entries: Sequence[Entry]) -> None:
    """Add what a caller has brought to the history of a session in which no turn runs."""
    first = session.row.last_position + 1
    entries = [replace(entry, position=position) for position, entry in enumerate(entries, first)]
    session.entries += entries
    session.users |= {entry.item.user for entry in entries if isinstance(entry.item, UserMessage)}
    session.row = session.row._replace(
        last_position=session.row.last_position + len(entries),
        context=context_after(entries, session.context),
        idle_since=session.draft.now,
    )


def create(
    draft: TreeDraft,
    account_id: str,
    new: pb.Session,
    history: Sequence[Entry] = (),
    *,
    wants_title: bool = False,
    max_cost_micros: int | None = None,
) -> Result:
    session = add(draft, account_id, new)
    append(session, history)
    session.row = session.row._replace(wants_title=wants_title and not new.title)
    if max_cost_micros is not None:
        set_ceiling(draft, account_id, "session", new.id, max_cost_micros)
    return {"session_id": new.id}


def update(session: SessionDraft, change: Callable[[pb.Session], None]) -> None:
    before = session.draft.read(sessions.get_session, session.row.account_id, session.id)
    change(changed := copy.copy(before))
    session.row = session.row._replace(wants_title=session.row.wants_title and not changed.title)
    session.columns |= sessions.columns_of(changed)
    if changed.agent_name != before.agent_name:
        if changed.parent_session_id:
            raise WrongState(f"session {session.id} is a delegate's: its parent gives it its agent")
        session.draft.write(sessions.put_details(session.row, changed))


def hide(session: SessionDraft, idle_for: timedelta | None = None) -> bool:
    """Cancel a session's turns and hide it with its delegates, so that it can be purged.

    Returns False for a delegate's session, or one that has not been idle for as long as asked.
    """
    draft, row = session.draft, session.row
    is_idle = not idle_for or (row.idle_since and row.idle_since < draft.now - idle_for)
    if row.root_id != row.id or not is_idle:
        return False
    session.row = row._replace(delete_time=draft.now)
    open_calls = draft.read(model_calls.open_in_tree, row.account_id, row.id)
    cancel_all(draft, [*filter(None, (row.active_turn_id, *row.queue))], "its session was deleted")
    # A title's call is not its turn's own, so no cancel has settled it.
    for call in (call for call in open_calls if call.terms.purpose == "title"):
        close_call(draft.turn(call.turn_id), call, "cut", estimate(call, 0))
    draft.write(sessions.hide_delegates(row.id), schedules.delete_of_session(row.id))
    return True


def admit_title(turn: TurnDraft, call: ProposedCall) -> Admitted | None:
    """A session gets one try at a title, in the first turn that has room for it."""
    session = turn.session
    if session.row.wants_title:
        verdict = admission.admit(turn.draft, turn.row, session.row, call, is_aside=True)
        if isinstance(verdict, Admitted):
            session.row = session.row._replace(wants_title=False)
            return verdict
    return None


def end_title(
    turn: TurnDraft, call_id: str, outcome: CallOutcome, report: Report, title: str
) -> None:
    """Settle a title's call if it is open, and set the title unless the caller has set one."""
    if call := find_open_call(turn, call_id):
        close_call(turn, call, outcome, report)
        if title and not turn.draft.read(sessions.read_title, call.session_id):
            turn.session.columns["title"] = title
            turn.session.emit(pb.Event(title_generated=pb.TitleGenerated(title=title)))
