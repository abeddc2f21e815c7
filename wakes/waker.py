"""Starting and signalling turns' workflows, and repeating what was missed."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import compress

import structlog
from opentelemetry import context
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import (
    Priority,
    SearchAttributePair,
    TypedSearchAttributes,
    WorkflowIDConflictPolicy,
    WorkflowIDReusePolicy,
)
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from ..contracts import telemetry, temporal
from ..db import reconcile
from ..db.database import Database
from ..db.reconcile import Due
from ..db.rows import Wake
from ..isolation.shares import Shares, working_for

log = structlog.get_logger()
_RPC_TIMEOUT = timedelta(seconds=5)
# A lazy client reports a failed connection as a RuntimeError.
_UNDELIVERED = (RPCError, RuntimeError)
# Both are for each account. Temporal queues starts in order, so a burst has to wait here.
_STARTS_AT_ONCE = 4
_MAX_PENDING = 5_000


class Waker:
    def __init__(
        self,
        database: Database,
        client: Client,
        task_queue: str,
        attempt_timeout_seconds: Callable[[], float],
    ) -> None:
        self._database = database
        self._client = client
        self._task_queue = task_queue
        self._attempt_timeout_seconds = attempt_timeout_seconds
        self._at_once = Shares(32, each=_STARTS_AT_ONCE)
        self._pending: Counter[str] = Counter()

    def deliver_soon(self, wakes: Sequence[Wake]) -> None:
        """Nobody waits for this. What it cannot deliver, the reconciler will."""
        for wake in wakes:
            if self._pending[wake.account_id] < _MAX_PENDING:
                self._pending[wake.account_id] += 1
                self._database.background.spawn("wake", self._deliver_pending(wake))

    async def _deliver_pending(self, wake: Wake) -> None:
        try:
            await self._tend(Due(wake, needs_wake=True))
        finally:
            self._pending -= Counter([wake.account_id])

    async def reconcile(self) -> None:
        while True:
            due = await reconcile.take_due_turns(self._database)
            reached = await asyncio.gather(*map(self._tend, due))
            if sent := [d.turn for d in compress(due, reached) if d.needs_wake]:
                await reconcile.note_delivered(self._database, sent)
            if len(due) < reconcile.BATCH or not all(reached):
                return

    async def _tend(self, due: Due) -> bool:
        try:
            with working_for(due.turn.account_id), await self._at_once.take():
                is_open = await (self._deliver if due.needs_wake else self._check)(due.turn)
        except _UNDELIVERED as error:
            log.warning("Temporal did not take a wake", turn=due.turn.id, error=str(error))
            return False
        if not is_open:
            await reconcile.close_orphan(self._database, due.turn.id)
        return True

    async def _check(self, turn: Wake) -> bool:
        handle = self._client.get_workflow_handle(temporal.workflow_id(turn.id))
        try:
            status = (await handle.describe(rpc_timeout=_RPC_TIMEOUT)).status
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return await self._deliver(turn)
        return status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)

    async def _deliver(self, turn: Wake) -> bool:
        """Returns False if the workflow has closed. A closed id is never used again."""
        labels = {
            temporal.ACCOUNT: turn.account_id,
            temporal.SESSION: turn.session_id,
            temporal.ROOT_TURN: turn.root_turn_id,
            temporal.MODEL: turn.model,
        }
        # The first wake only starts the workflow, which keeps a signal out of a plain turn's history.
        is_first = turn.wake == 1
        origin = f", delegated by `turn/{turn.parent_turn_id}`" if turn.parent_turn_id else ""
        timeout = self._attempt_timeout_seconds()
        token = context.attach(telemetry.trace_of(turn.traceparent))
        try:
            await self._client.start_workflow(
                temporal.TURN_WORKFLOW,
                temporal.TurnArgs(turn.id, timeout),
                id=temporal.workflow_id(turn.id),
                task_queue=self._task_queue,
                task_timeout=timedelta(seconds=min(timeout, 10)),
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=None if is_first else temporal.WAKE_SIGNAL,
                start_signal_args=[] if is_first else [turn.wake],
                search_attributes=TypedSearchAttributes(
                    [SearchAttributePair(key, value) for key, value in labels.items()]
                ),
                static_summary=f"A turn of account `{turn.account_id}` on `{turn.model}`{origin}",
                static_details=f"Timeline and cost: `turngate inspect {turn.id}`",
                priority=Priority(fairness_key=turn.account_id[-64:]),
                rpc_timeout=_RPC_TIMEOUT,
            )
        except WorkflowAlreadyStartedError:
            return False
        finally:
            context.detach(token)
        return True
