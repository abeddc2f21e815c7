"""Starting and signalling turns' workflows, and ending attempts that no worker will report."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import structlog
from opentelemetry import context
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus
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
from ..db.effects import Wake
from ..isolation.shares import Shares, working_for
from .connection import NOT_OFFERED

log = structlog.get_logger()
_RPC_TIMEOUT = timedelta(seconds=5)
# For each account. Temporal queues starts in order, so a burst has to wait here.
_STARTS_AT_ONCE = 4
_OPEN = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
# Given the worker that Temporal gave an attempt to, and when: why it will not report, if that is so.
WhyStranded = Callable[[str, datetime], str | None]


class Workflows:
    def __init__(self, client: Client, task_queue: str, attempt_timeout_seconds: float) -> None:
        # For the workflows that are started from now on.
        self.attempt_timeout_seconds = attempt_timeout_seconds
        self._client = client
        self._task_queue = task_queue
        self._at_once = Shares(32, each=_STARTS_AT_ONCE)

    async def wake(self, turn: Wake) -> bool | None:
        """Whether the turn's workflow is open, or None if Temporal did not say.

        A workflow that has never been started is started. One that has closed is not.
        """
        return await self._reach(turn, partial(self._deliver, turn))

    async def check(self, turn: Wake, needs_wake: bool, why_stranded: WhyStranded) -> bool | None:
        """Like `wake`, but it sends one only if that is needed, and ends a stranded attempt."""
        return await self._reach(turn, partial(self._check, turn, needs_wake, why_stranded))

    async def _reach(self, turn: Wake, call: Callable[[], Awaitable[bool]]) -> bool | None:
        try:
            with working_for(turn.account_id), await self._at_once.take():
                return await call()
        # A lazy client reports a failed connection as a RuntimeError.
        except (RPCError, RuntimeError) as error:
            log.warning("Temporal did not take a wake", turn=turn.id, error=str(error))
            return None

    async def _check(self, turn: Wake, needs_wake: bool, why_stranded: WhyStranded) -> bool:
        handle = self._client.get_workflow_handle(temporal.workflow_id(turn.id))
        try:
            described = await handle.describe(rpc_timeout=_RPC_TIMEOUT)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return await self._deliver(turn)
        if described.status not in _OPEN:
            return False
        for pending in described.raw_description.pending_activities:
            is_attempt = pending.activity_type.name == temporal.ATTEMPT_ACTIVITY
            if is_attempt and pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
                started = pending.last_started_time.ToDatetime(UTC)
                if reason := why_stranded(pending.last_worker_identity, started):
                    await self._end_attempt(described, pending.activity_id, reason)
        # The first wake is the workflow's start.
        return await self._deliver(turn) if needs_wake and turn.wake > 1 else True

    async def _end_attempt(self, run: WorkflowExecution, activity_id: str, reason: str) -> None:
        """Answer in its worker's place, so that the workflow schedules the next attempt."""
        client = self._client
        # Otherwise the workflow's next task would first wait for the worker that had the last one.
        with suppress(RPCError):
            execution = run.raw_info.execution
            reset = ResetStickyTaskQueueRequest(namespace=client.namespace, execution=execution)
            await client.workflow_service.reset_sticky_task_queue(reset, timeout=_RPC_TIMEOUT)
        attempt = client.get_async_activity_handle(
            workflow_id=run.id, run_id=run.run_id, activity_id=activity_id
        )
        try:
            await attempt.complete(temporal.Outcome("again", reason), rpc_timeout=_RPC_TIMEOUT)
        except RPCError as error:
            if error.status in NOT_OFFERED:
                log.warning("a stranded attempt is left to time out", error=str(error))
            elif error.status is not RPCStatusCode.NOT_FOUND:
                raise

    async def _deliver(self, turn: Wake) -> bool:
        labels = {
            temporal.ACCOUNT: turn.account_id,
            temporal.SESSION: turn.session_id,
            temporal.ROOT_TURN: turn.root_turn_id,
            temporal.MODEL: turn.model,
        }
        # The first wake only starts the workflow, which keeps a signal out of a plain turn's history.
        is_first = turn.wake == 1
        origin = f", delegated by `turn/{turn.parent_turn_id}`" if turn.parent_turn_id else ""
        timeout = self.attempt_timeout_seconds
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
