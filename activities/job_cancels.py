"""Cancelling the jobs of calls that have ended. It is done at least once, whatever crashes."""

import asyncio
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import timedelta

import structlog

from ..contracts import telemetry
from ..contracts.errors import NotFound
from ..contracts.tool_context import ToolContext
from ..contracts.turns import State
from ..db.queries import job_cancels, turns
from ..db.queries.credentials import Slot
from ..db.queries.job_cancels import JobCancel
from ..isolation.secrecy import kept_out_of_logs
from ..process.node import Node
from ..tools import jobs
from ..tools.tool import Result
from ..turns.writer import Writer

log = structlog.get_logger()
_SECONDS = 60
_LEASE = timedelta(seconds=_SECONDS + 30)
_TRIES = 12


async def start_due(node: Node) -> None:
    for due in await job_cancels.take_due(node.pool, _LEASE):
        account_id = due.context.account_id
        node.database.background.spawn("cancel a job", _try(node, due), account_id=account_id)


async def _try(node: Node, due: JobCancel) -> None:
    context, job, tries = due
    credential = None
    try:
        async with asyncio.timeout(_SECONDS):
            if source := node.config.credential_source(job.tool):
                user = context.user if source.credential == "user" else ""
                slot = Slot(context.account_id, user, job.tool)
                credential = await node.vault.for_tool(slot, source, (), may_renew=True)
                context = replace(context, credential=credential.value)
            with kept_out_of_logs(credential.secrets) if credential else nullcontext():
                await jobs.cancel(job, context)
        telemetry.job_cancels.add(1, {"result": "completed"})
    except (Exception, SystemExit):
        telemetry.job_cancels.add(1, {"result": "failed"})
        with kept_out_of_logs(credential.secrets) if credential else nullcontext():
            about = {"tool": job.tool, "turn": context.turn_id, "tries_left": _TRIES - tries}
            log.warning("a job could not be cancelled", **about, exc_info=True)
        if tries < _TRIES:
            delay = timedelta(seconds=node.config.turns.retry_base_seconds * 2**tries)
            return await job_cancels.put_back(node.pool, context.idempotency_key, delay)
    return await job_cancels.delete(node.pool, context.idempotency_key)


async def cancel_if_unwanted(
    writer: Writer, context: ToolContext, call: asyncio.Task[Result]
) -> None:
    """For a call whose attempt has lost the turn before it could record the job that the call starts."""
    await asyncio.wait([call])
    if call.cancelled() or call.exception() or not (job := call.result().job) or not job.cancel:
        return
    with suppress(NotFound):
        turn = await turns.find_turn(writer.database.pool, None, context.turn_id)
        # Otherwise the turn goes on, and an idempotent tool may give it this same job again.
        if turn.state not in (State.CANCELLED, State.FAILED):
            return
    await writer.apply(lambda draft: draft.write(job_cancels.add(context, job)))
