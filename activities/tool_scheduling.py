"""Running a step's tool calls side by side, within the limits on that."""

import asyncio
from collections import defaultdict
from contextlib import nullcontext

from ..contracts.history import Step
from ..contracts.turns import Receipt
from ..db.actions import approvals_key
from ..db.rows import TurnRow
from ..db.transaction import Transaction
from ..rules.moves import RunTools
from ..tools.tool import ExternalTool
from .tool_calls import ToolCall
from .turn import ClaimedTurn


async def run_tools(turn: ClaimedTurn) -> None:
    step = next(entry.item for entry in reversed(turn.context) if isinstance(entry.item, Step))
    calls = {call.id: call for call in step.calls}
    turn.guard.doing = f"step {turn.progress.steps}: running {len(calls)} tool calls"
    slots = asyncio.Semaphore(turn.runtime.config.turns.parallel_tools)
    serial: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(receipt: Receipt) -> None:
        call = calls[receipt.call_id]
        tool = turn.toolbox.tools.get(call.name)
        is_serial = isinstance(tool, ExternalTool) and tool.is_serial
        async with serial[getattr(tool, "server", "")] if is_serial else nullcontext(), slots:
            if not turn.is_draining():
                await ToolCall(turn, call, receipt).handle(tool)

    async def look_again(_tx: Transaction, _row: TurnRow) -> None:
        """Any write brings the attempt up to date."""

    running: dict[str, asyncio.Task[None]] = {}
    news, is_approved = asyncio.Event(), False

    def on_approval() -> None:
        nonlocal is_approved
        is_approved = True
        news.set()

    try:
        with turn.services.database.notifications.subscribe(
            approvals_key(turn.row.id), on_approval
        ):
            # A call that is approved meanwhile does not wait for its slower siblings.
            while isinstance(turn.work, RunTools) and (running or not turn.is_draining()):
                for receipt in turn.work.receipts if not turn.is_draining() else ():
                    if receipt.call_id not in running:
                        running[receipt.call_id] = asyncio.create_task(run(receipt))
                        running[receipt.call_id].add_done_callback(lambda _: news.set())
                await news.wait()
                news.clear()
                for call_id in [call_id for call_id, task in running.items() if task.done()]:
                    running.pop(call_id).result()
                if is_approved and turn.is_running:
                    is_approved = False
                    await turn.write("approval", look_again)
    finally:
        for task in running.values():
            task.cancel()
        await asyncio.gather(*running.values(), return_exceptions=True)
