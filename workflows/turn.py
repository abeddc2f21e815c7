"""One workflow per turn. It schedules attempts and keeps time; Postgres holds every fact."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from ..contracts import temporal
from ..contracts.temporal import AttemptArgs, Fault, Outcome, TurnArgs
from ..rules.retries import backoff

_ATTEMPTS_PER_RUN = 50
_ATTEMPTS_SHOWN = 10
# A claim fails its turn after five. This is for a claim that itself crashes: the workflow closes,
# and the reconciler ends the turn.
_MAX_CRASHES = 20
# A dead attempt is found in other ways. This only has to outlast any real one.
LONGEST_ATTEMPT = timedelta(days=30)


def _in_words(outcome: Outcome) -> str:
    if outcome.kind in ("again", "outage"):
        return outcome.reason
    if outcome.kind == "waiting":
        return f"waiting on {outcome.reason} ({outcome.detail})"
    return f"{outcome.kind} ({outcome.reason})" if outcome.reason else outcome.kind


@workflow.defn(name=temporal.TURN_WORKFLOW)
class TurnWorkflow:
    def __init__(self) -> None:
        self._wake = 0
        self._is_cancel_requested = False
        self._is_cancel_recorded = False
        self._attempts: list[str] = []

    @workflow.signal(name=temporal.WAKE_SIGNAL)
    def wake(self, counter: int) -> None:
        self._wake = max(self._wake, counter)

    @workflow.run
    async def run(self, args: TurnArgs) -> str:
        attempts = asyncio.create_task(self._run_attempts(args))
        try:
            ending = await asyncio.shield(attempts)
        except asyncio.CancelledError:
            # A cancel happens in Postgres first, which is also what stops the attempt.
            self._is_cancel_requested = True
            await workflow.execute_activity(
                temporal.CANCEL_ACTIVITY,
                args.turn_id,
                start_to_close_timeout=timedelta(seconds=args.attempt_timeout_seconds),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
            )
            self._is_cancel_recorded = True
            ending = await attempts
        if isinstance(ending, TurnArgs):
            workflow.continue_as_new(ending)
        self._show(f"**{ending.kind.capitalize()}** {ending.reason}")
        if ending.kind == "completed":
            return ending.reason
        if ending.kind == "cancelled" and self._is_cancel_requested:
            raise asyncio.CancelledError
        kind = ending.reason or ending.kind
        raise ApplicationError(kind, type=kind, non_retryable=True)

    async def _run_attempts(self, args: TurnArgs) -> Outcome | TurnArgs:
        """The turn's ending, or the arguments of a new run that will carry on."""
        fault: Fault = ""
        number, setbacks, crashes = args.attempts, 0, 0
        while True:
            number += 1
            saw_cancel = self._is_cancel_recorded
            self._show(f"**Running** attempt {number}. Its heartbeat says what it is doing.")
            outcome, fault = await self._attempt(args, number, fault)
            self._attempts.append(f"- Attempt {number}: {_in_words(outcome)}")
            if outcome.kind in ("completed", "failed", "cancelled"):
                return outcome
            if outcome.kind == "waiting":
                await self._wait(outcome, saw_cancel)
            crashes = crashes + 1 if fault == "error" else 0
            if crashes == _MAX_CRASHES:
                return Outcome("failed", "internal_error")
            setbacks = setbacks + 1 if outcome.kind == "outage" else 0
            # The first lost worker is replaced at once.
            if setbacks > (fault == "timeout"):
                delay = backoff(0.25, setbacks, workflow.random().random(), longest=5)
                self._show(f"**Backing off** for {delay:.1f} s: {outcome.reason}")
                await workflow.sleep(delay, summary="backoff")
            is_long = number - args.attempts >= _ATTEMPTS_PER_RUN
            if not (fault or self._is_cancel_requested) and (
                is_long or workflow.info().is_continue_as_new_suggested()
            ):
                return replace(args, attempts=number)

    async def _attempt(self, args: TurnArgs, number: int, fault: Fault) -> tuple[Outcome, Fault]:
        backstop = args.attempt_timeout_seconds * temporal.BACKSTOP_TIMEOUTS
        try:
            outcome: Outcome = await workflow.execute_activity(
                temporal.ATTEMPT_ACTIVITY,
                AttemptArgs(args.turn_id, number, fault, self._is_cancel_requested),
                result_type=Outcome,
                summary=f"attempt {number}",
                start_to_close_timeout=LONGEST_ATTEMPT,
                heartbeat_timeout=timedelta(seconds=backstop),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        except ActivityError as error:
            if isinstance(error.cause, ActivityTimeout):
                return Outcome("outage", "its worker went silent"), "timeout"
            cause = error.cause.type if isinstance(error.cause, ApplicationError) else "an error"
            return Outcome("outage", f"crashed with {cause}; see the worker's log"), "error"
        return outcome, ""

    async def _wait(self, outcome: Outcome, saw_cancel: bool) -> None:
        until = workflow.now() + timedelta(seconds=outcome.seconds)
        self._show(
            f"**Waiting** on {outcome.reason} ({outcome.detail}). "
            f"It looks again by {until:%Y-%m-%d %H:%M:%S} UTC."
        )
        workflow.upsert_search_attributes([temporal.WAIT_REASON.value_set(outcome.reason)])
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: self._wake > outcome.wake or self._is_cancel_recorded != saw_cancel,
                timeout=outcome.seconds,
                timeout_summary=f"{outcome.reason}: {outcome.detail}"[:200],
            )
        workflow.upsert_search_attributes([temporal.WAIT_REASON.value_unset()])

    def _show(self, status: str) -> None:
        del self._attempts[:-_ATTEMPTS_SHOWN]
        workflow.set_current_details("\n".join([status, "", *self._attempts]))
