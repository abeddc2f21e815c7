"""Starting a delegate's turn. Its reply is delivered by `endings`."""

from ..contracts import pb
from ..contracts.history import Text, UserMessage
from ..contracts.progress import Admission, Credentials, Inbox, Needs, PendingInput, Progress
from ..contracts.turns import TurnSetup
from ..db.queries import sessions, turns
from ..db.rows import SessionRow
from .drafts import TurnDraft
from .queue import add_turn, start_next
from .tool_calls import make_wait


def delegate(
    parent: TurnDraft, call_id: str, setup: TurnSetup, name: str | None, task: str, seconds: float
) -> None:
    """Run `task` in the child session of this name, or in a new one, and wait for its end."""
    draft, home, user = parent.draft, parent.session.row, parent.row.user_name
    if name and (known := draft.read(sessions.find_delegate, home.id, name)):
        session = draft.session(known)
    else:
        row = SessionRow(draft.new_id("ses"), home.account_id, home.root_id, home.workspace, name)
        session = draft.add_session(row)
        session.columns["parent_id"] = home.id
    session.columns["agent"] = setup.agent.SerializeToString()
    message = UserMessage((Text(task),), draft.new_id("in"), user)
    draft.write(turns.insert_input(session.id, message))
    own = PendingInput(message.input_id, own=True)
    needs = parent.progress.needs
    progress = Progress(
        Inbox((own,), has_other_user=parent.inbox.has_other_user),
        # The caller's turn has already been counted against limits on turns.
        admission=Admission(is_counted=True),
        credentials=Credentials(declined=parent.credentials.declined),
        needs=Needs(fails_if_over_budget=needs.fails_if_over_budget, is_response=needs.is_response),
    )
    child = add_turn(session, setup, progress, user, parent=parent.row)
    start_next(session)
    make_wait(parent, call_id, "delegate", seconds, child.id)
    started = pb.Delegated(call_id=call_id, session_id=session.id, turn_id=child.id)
    parent.emit(pb.Event(delegated=started))
