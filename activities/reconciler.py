"""The reconciler: it repeats wakes that were lost, and repairs what a crash has left behind."""

import asyncio
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from itertools import compress

from ..billing import credit
from ..contracts.errors import NotFound
from ..db.queries import actions, grants, model_calls, reconciling, workers
from ..db.queries.reconciling import DueTurn
from ..process.node import Node
from ..turns import repairs
from ..turns.actions import end_lapsed_claim

_ACCOUNTS_AT_ONCE = 200


async def check_workflows(node: Node) -> None:
    timeout = timedelta(seconds=node.config.turns.attempt_timeout_seconds)

    async def check(turn: DueTurn, gone: set[str]) -> bool:
        """Returns whether Temporal answered."""

        def why_stranded(worker_id: str, started: datetime) -> str | None:
            if worker_id in gone:
                return "its worker was lost"
            # Temporal's message to the worker has been lost, or the worker's answer.
            is_overdue = turn.now - max(started, turn.progress_time) > timeout
            return "its worker did not report" if is_overdue and worker_id != turn.holder else None

        is_open = await node.workflows.check(turn.wake, turn.needs_wake, why_stranded)
        if is_open is False:
            with suppress(NotFound):
                await node.writer.change_turn(turn.wake.id, repairs.close_orphan)
        return is_open is not None

    while due := await reconciling.take_due_turns(node.pool):
        gone = await workers.all_gone(node.pool)
        answered = await asyncio.gather(*(check(turn, gone) for turn in due))
        if sent := [turn.wake for turn in compress(due, answered) if turn.needs_wake]:
            await reconciling.mark_delivered(node.pool, sent)
        if len(due) < reconciling.BATCH or not all(answered):
            return


async def settle_lapsed_holds(node: Node, lease: timedelta) -> None:
    """Of calls that are past their deadline, or whose worker has been gone for a whole lease."""
    for call_id, turn_id in await model_calls.lapsed(node.pool, lease):
        await node.writer.change_turn(turn_id, partial(repairs.settle_lapsed_call, call_id=call_id))


async def end_lapsed_claims(node: Node) -> None:
    for action_id, turn_id in await actions.with_lapsed_claims(node.pool):
        with suppress(NotFound):
            await node.writer.change_turn(turn_id, partial(end_lapsed_claim, action_id=action_id))


async def reckon_due_credit(node: Node) -> None:
    """Grants take effect, expire and renew on time, even for an account that makes no calls."""
    for account_id in await grants.due_accounts(node.pool, _ACCOUNTS_AT_ONCE):
        await node.writer.apply(partial(credit.current_funds, account_id=account_id))
