"""A turn's place in line, while other calls have the holds or slots that it needs.

The turn that has waited longest in an account goes first: every other call must leave free what
that turn needs. So a large call is not starved by small ones that keep overlapping.
"""

from functools import partial

from ..rules.admission import Waiter
from . import limits, waiters
from .rows import PROGRESS, TurnRow
from .transaction import Transaction


def join_line(tx: Transaction, turn: TurnRow, line: str, wanted_hold: tuple[int, int]) -> None:
    """A turn keeps its seniority as it moves between lines, unless only more budget can help it."""
    since = turn.wait_since if turn.wait_line else None
    if line != turn.wait_line:
        leave_line(tx, turn)
    turn.wait_line, turn.progress.wanted_hold = line, wanted_hold
    turn.wait_since = None if line == waiters.BUDGET else since or tx.now


def leave_line(tx: Transaction, turn: TurnRow) -> None:
    """What was being kept free for this turn may now let the next ones go."""
    if turn.wait_line and turn.wait_line != waiters.BUDGET:
        tx.after_commit(partial(waiters.wake_next_for_holds, tx.database, *lines_of(tx, turn)))
        if provider := waiters.provider_of(turn.wait_line):
            tx.after_commit(partial(waiters.wake_next_for_provider, tx.database, provider))
    turn.wait_line = turn.wait_since = None


def lines_of(tx: Transaction, turn: TurnRow) -> tuple[str, list[str]]:
    """The turn's account, and the lines for the budgets that the turn draws on."""
    subjects = limits.subjects_of(turn, tx.session_of(turn))
    return turn.account_id, [waiters.holds_line(*each) for each in subjects.items()]


async def first_in_line(tx: Transaction, turn: TurnRow) -> Waiter | None:
    """The account's turn that has waited longest for other calls' holds, if that is not this one."""
    row = await tx.connection.fetchrow(
        f"""SELECT t.id, progress, workspace, user_name, root_id, root_turn_id
            FROM turns t JOIN sessions s ON s.id = t.session_id
            WHERE t.account_id = $1 AND wait_line LIKE '{waiters.HOLDS}%' AND wait_since IS NOT NULL
            ORDER BY wait_since LIMIT 1""",
        turn.account_id,
    )
    if row is None or row["id"] == turn.id:
        return None
    subjects = {
        "account": "",
        "workspace": row["workspace"],
        "user": row["user_name"],
        "session": row["root_id"],
        "turn": row["root_turn_id"],
    }
    return Waiter(subjects, *PROGRESS.load(row["progress"]).wanted_hold)


async def is_behind_for_provider(tx: Transaction, turn: TurnRow, provider: str) -> bool:
    """Whether another turn of the account has waited longer for one of the provider's slots."""
    first = await tx.connection.fetchval(
        """SELECT id FROM turns WHERE account_id = $1 AND wait_line = $2 AND wait_since IS NOT NULL
           ORDER BY wait_since LIMIT 1""",
        *(turn.account_id, waiters.provider_line(provider)),
    )
    return first not in (None, turn.id)
