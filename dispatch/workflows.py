"""Starting and signalling turns' workflows."""

from datetime import timedelta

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
from ..db.effects import Wake
from ..isolation.shares import Shares, working_for

log = structlog.get_logger()
_RPC_TIMEOUT = timedelta(seconds=5)
# For each account. Temporal queues starts in order, so a burst has to wait here.
_STARTS_AT_ONCE = 4


class Workflows:
    def __init__(self, client: Client, task_queue: str, attempt_timeout_seconds: float) -> None:
        # For the workflows that are started from now on.
        self.attempt_timeout_seconds = attempt_timeout_seconds
        self._client = client
        self._task_queue = task_queue
        self._at_once = Shares(32, each=_STARTS_AT_ONCE)

    async def reach(self, turn: Wake, *, with_wake: bool) -> bool | None:
        """Whether the turn's workflow is open, or None if Temporal did not say.

        A workflow that has never been started is started. One that has closed is not.
        """
        try:
            with working_for(turn.account_id), await self._at_once.take():
                return await (self._deliver if with_wake else self._check)(turn)
        # A lazy client reports a failed connection as a RuntimeError.
        except (RPCError, RuntimeError) as error:
            log.warning("Temporal did not take a wake", turn=turn.id, error=str(error))
            return None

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
