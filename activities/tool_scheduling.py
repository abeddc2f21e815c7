"""Running a step's tool calls side by side, within the limits on that."""

import asyncio
from collections import defaultdict
from contextlib import nullcontext

import anyio
from temporalio.activity import is_worker_shutdown

from ..contracts.history import Call
from ..contracts.progress import PendingCall
from ..contracts.turns import State
from ..db.notifications import Notifications
from ..rules.moves import RunTools
from ..turns.actions import approvals_key
from ..turns.claimed import ClaimedTurn
from .guard import Guard
from .tool_calls import ToolRunner


async def run_tools(
    turn: ClaimedTurn, tools: ToolRunner, guard: Guard, notifications: Notifications
) -> None:
    calls = tools.step_calls
    slots = asyncio.Semaphore(tools.runtime.config.turns.parallel_tools)
    serial: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(pending: PendingCall) -> None:
        call = calls[pending.call_id]
        order = tools.order_of(call)
        async with nullcontext() if order is None else serial[order], slots:
            if not is_worker_shutdown():
                await tools.handle(call, pending)

    running: dict[str, asyncio.Task[None]] = {}
    news, is_approved = asyncio.Event(), False

    def on_approval() -> None:
        nonlocal is_approved
        is_approved = True
        news.set()

    try:
        with notifications.subscribe(approvals_key(turn.id), on_approval):
            # A call that is approved meanwhile does not wait for its slower siblings.
            while isinstance(turn.work, RunTools) and (running or not is_worker_shutdown()):
                for pending in turn.work.calls if not is_worker_shutdown() else ():
                    if pending.call_id not in running:
                        running[pending.call_id] = asyncio.create_task(run(pending))
                        running[pending.call_id].add_done_callback(lambda _: news.set())
                guard.doing = _in_words(turn, tools, [calls[call_id] for call_id in running])
                await news.wait()
                news.clear()
                for call_id in [call_id for call_id, task in running.items() if task.done()]:
                    running.pop(call_id).result()
                if is_approved and turn.row.state is State.RUNNING:
                    is_approved = False
                    # Any write brings the attempt up to date.
                    await turn.write("approval", lambda _: None)
    finally:
        for task in running.values():
            task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*running.values(), return_exceptions=True)


def _in_words(turn: ClaimedTurn, tools: ToolRunner, calls: list[Call]) -> str:
    """A name that is no tool's is the model's own text, which must not reach Temporal."""
    names = sorted({call.name for call in calls if call.name in tools.toolbox.tools})
    shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return f"step {turn.progress.steps.count}: running {shown or 'tool calls'}"
