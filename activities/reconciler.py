"""The reconciler: it repeats wakes that were lost, and repairs what a crash has left behind."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import compress

from ..contracts.errors import NotFound
from ..db.effects import Wake
from ..db.queries import actions, model_calls, reconciling
from ..process.node import Node
from ..turns import repairs
from ..turns.actions import end_lapsed_claim


async def check_workflows(node: Node) -> None:
    async def check(turn: Wake, needs_wake: bool) -> bool:
        """Returns whether Temporal answered."""
        if (is_open := await node.workflows.reach(turn, with_wake=needs_wake)) is False:
            with suppress(NotFound):
                await node.writer.change_turn(turn.id, repairs.close_orphan)
        return is_open is not None

    while True:
        due = await reconciling.take_due_turns(node.pool)
        answered = await asyncio.gather(*(check(*each) for each in due))
        if sent := [turn for turn, needs_wake in compress(due, answered) if needs_wake]:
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
