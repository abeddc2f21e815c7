"""Starting a delegate's turn. Its reply is delivered by `endings`."""

from datetime import timedelta

from ..contracts import pb
from ..contracts.history import Text, UserMessage
from ..contracts.ids import new_id
from ..contracts.turns import PendingInput, Progress
from .history import store_input
from .queue import Frozen, add_turn, start_next
from .receipts import receipt_of
from .rows import TurnRow
from .transaction import Transaction


async def count_delegates(tx: Transaction, turn: TurnRow) -> tuple[int, int]:
    """Under the turn's root, whose session is locked: the delegates that have not ended, and all."""
    [row] = await tx.connection.fetch(
        """SELECT count(*) FILTER (WHERE end_time IS NULL), count(*) FROM turns
           WHERE root_turn_id = $1 AND parent_turn_id IS NOT NULL""",
        turn.root_turn_id,
    )
    return row[0], row[1]


async def delegate(
    tx: Transaction,
    parent: TurnRow,
    call_id: str,
    frozen: Frozen,
    name: str | None,
    task: str,
    seconds: float,
) -> None:
    """Run `task` in the child session of this name, or in a new one, and wait for its end."""
    home = tx.session_of(parent)
    session_id = await tx.connection.fetchval(
        """INSERT INTO sessions (id, account_id, root_id, parent_id, delegate_name, workspace, agent)
           VALUES ($1, $2, $3, $4, $5, $6, $7)
           ON CONFLICT (parent_id, delegate_name) WHERE delegate_name IS NOT NULL
           DO UPDATE SET agent = excluded.agent RETURNING id""",
        *(new_id("ses"), home.account_id, home.root_id, home.id, name, home.workspace),
        frozen.agent.SerializeToString(),
    )
    session = await tx.session(session_id)
    message = UserMessage((Text(task),), new_id("in"), parent.user_name)
    await store_input(tx, session.id, message)
    # The caller's turn has already been counted against limits on turns.
    progress = Progress(inbox=[PendingInput(message.input_id, own=True)], admitted=True)
    progress.has_other_user = parent.progress.has_other_user
    child = await add_turn(tx, session, frozen, progress, parent.user_name, parent=parent)
    await start_next(tx, session)
    receipt = receipt_of(parent, call_id)
    receipt.state, receipt.waits_for = "delegate", child.id
    receipt.deadline = tx.now + timedelta(seconds=seconds)
    started = pb.Delegated(call_id=call_id, session_id=session.id, turn_id=child.id)
    tx.emit(parent, pb.Event(delegated=started))
