"""One attempt at a turn: claim it, then work until it waits, ends or must be handed over."""

import asyncio
import time
from contextlib import AsyncExitStack, ExitStack, suppress
from datetime import timedelta

import structlog
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from ..artifacts.store import Store
from ..contracts import limits, telemetry, temporal
from ..contracts.errors import NotFound
from ..contracts.history import Entry
from ..contracts.temporal import AttemptArgs, Outcome
from ..contracts.turns import State
from ..db import claims, control, reconcile
from ..db.database import OUTAGES
from ..db.fence import Committed, Fence, Superseded
from ..db.queue import Frozen, read_frozen
from ..db.rows import SessionRow, TurnRow
from ..db.turn_view import turn_message
from ..isolation.shares import SERVICE, Share, Shares, working_for
from ..rules import images, sizes
from ..rules.moves import CallModel, Compact, RunTools
from ..tools.builtins import Builtins
from ..tools.toolbox import open_toolbox
from .compaction import compact
from .guard import Guard
from .prompting import Prompter
from .services import Services
from .steps import call_model
from .tool_scheduling import run_tools
from .turn import ClaimedTurn, load_context, turn_info

log = structlog.get_logger()


async def work_on(turn: ClaimedTurn) -> None:
    """Each write takes input, ends waits and settles the turn as due, and leaves the next work."""
    prompter = Prompter(turn)
    while turn.work and not turn.is_draining():
        match turn.work:
            case RunTools():
                await run_tools(turn)
            case Compact(trigger):
                await compact(turn, prompter, trigger)
            case CallModel() if await prompter.needs_compaction():
                await compact(turn, prompter, "threshold")
            case CallModel():
                await call_model(turn, prompter)


class TurnActivities:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._database = services.database
        most = services.runtime.config.limits
        self._attempts = Shares(most.attempts, greed=9)
        self._memory = Shares(most.context_bytes)

    @activity.defn(name=temporal.CANCEL_ACTIVITY)
    async def cancel_turn(self, turn_id: str) -> None:
        with suppress(NotFound):
            await control.cancel_turn(self._database, None, turn_id, "cancelled in Temporal")

    @activity.defn(name=temporal.ATTEMPT_ACTIVITY)
    async def run_attempt(self, args: AttemptArgs) -> Outcome:
        structlog.contextvars.bind_contextvars(turn=args.turn_id)
        info = activity.info()
        assert info.heartbeat_timeout
        guard = Guard(self._services, args.turn_id, info.heartbeat_timeout.total_seconds())
        _record("schedule", (info.started_time - info.scheduled_time).total_seconds())
        try:
            with telemetry.span("attempt", {telemetry.TURN: args.turn_id}):
                async with guard.watching():
                    outcome = await self._attempt(args, guard)
        except Superseded:
            outcome = Outcome("again" if guard.fence else "outage", "it was superseded")
        except NotFound:
            outcome = Outcome("cancelled")
        except OUTAGES as error:
            log.warning("Postgres is unavailable", error=repr(error))
            outcome = Outcome("outage", "Postgres is unavailable")
        except asyncio.CancelledError:
            if not activity.is_worker_shutdown():
                # Its workflow has timed it out, or has been terminated.
                with suppress(*OUTAGES):
                    await reconcile.check_now(self._database, args.turn_id)
                raise
            outcome = await self._hand_over(guard)
        except Exception as error:
            log.exception("an attempt crashed")
            # The message may quote content, which never goes to Temporal.
            raise ApplicationError("see the worker's log", type=type(error).__name__) from None
        if outcome.kind == "cancelled" and not args.cancel_requested:
            return await _cancel_own_workflow(outcome)
        return outcome

    async def _attempt(self, args: AttemptArgs, guard: Guard) -> Outcome:
        with ExitStack() as stack:

            def has_room(account_id: str) -> bool:
                """From here on, what the attempt uses counts against the account's shares."""
                stack.enter_context(working_for(account_id))
                share = self._attempts.try_take()
                return bool(share and stack.enter_context(share))

            info = activity.info()
            assert info.heartbeat_timeout
            silence = info.heartbeat_timeout / 2
            worker_id = self._services.worker_id
            claimant = claims.Claimant(worker_id, args, info.scheduled_time, silence, has_room)
            # Until the claim says whose turn it is, its workflow's key for fairness stands in.
            stack.enter_context(working_for(info.priority.fairness_key or SERVICE))
            return await self._claim_and_work(claimant, guard)

    async def _claim_and_work(self, claimant: claims.Claimant, guard: Guard) -> Outcome:
        started = time.monotonic()
        claimed = await claims.claim(self._database, claimant)
        _record("claim", time.monotonic() - started)
        row, session = claimed.turn, claimed.tx.session_of(claimed.turn)
        structlog.contextvars.bind_contextvars(generation=row.generation)
        telemetry.describe(
            {telemetry.ACCOUNT: row.account_id, telemetry.GENERATION: row.generation}
        )
        if claimed.work:
            row = await self._work(claimed, session, guard)
        if row.state is State.RUNNING:
            return await self._hand_over(guard)
        if row.state.is_final and (hooks := self._services.runtime.hooks):
            ended = await turn_message(self._database.pool, row)
            await hooks.run("on_turn_end", turn_info(row, session, row.model), ended)
        return _outcome(row)

    async def _work(self, claimed: Committed[None], session: SessionRow, guard: Guard) -> TurnRow:
        services, runtime, row = self._services, self._services.runtime, claimed.turn
        snapshot = claimed.tx.snapshots[row.id]
        fence = Fence(
            self._database, session.id, row.id, row.generation, services.worker_id, snapshot
        )
        guard.protect(fence)
        started = time.monotonic()
        guard.doing = "loading the context"
        frozen, context, memory = await self._load(row, session)
        _record("load", (loaded := time.monotonic()) - started)
        guard.doing = "connecting to tool servers"
        config = runtime.config
        store = Store(self._database, services.bucket, config, row.account_id, session.root_id)
        builtins = Builtins(config, frozen, store, runtime.catalog.find, runtime.catalog.default)
        async with AsyncExitStack() as stack:
            stack.enter_context(memory)
            tools = await stack.enter_async_context(
                open_toolbox(config, session, builtins, runtime.functions, services.mcp)
            )
            _record("tools", time.monotonic() - loaded)
            turn = ClaimedTurn(
                services=services,
                runtime=runtime,
                guard=guard,
                fence=fence,
                frozen=frozen,
                store=store,
                toolbox=tools,
                is_draining=activity.is_worker_shutdown,
                row=row,
                session=session,
                work=claimed.work,
                context=context,
            )
            await work_on(turn)
        return turn.row

    async def _load(self, row: TurnRow, session: SessionRow) -> tuple[Frozen, list[Entry], Share]:
        """The turn's agent and context, once its account has room for them in memory."""

        async def read() -> tuple[Frozen, list[Entry]]:
            frozen = await read_frozen(self._database.pool, row.id)
            return frozen, await load_context(self._services, session)

        frozen, context = await read()
        shown = images.newest(context, self._services.runtime.config.context, limits.PARTS)
        size = sizes.memory_bytes(frozen.agent, context, shown)
        if share := self._memory.try_take(size):
            return frozen, context, share
        del frozen, context
        share = await self._memory.take(size)
        try:
            return *await read(), share
        except BaseException:
            share.release()
            raise

    async def _hand_over(self, guard: Guard) -> Outcome:
        if fence := guard.fence:
            with suppress(NotFound, *OUTAGES):
                async with asyncio.timeout(3):
                    await claims.hand_over(self._database, fence.turn_id, fence.generation)
        return Outcome("again", "its worker shut down")


def _record(phase: str, seconds: float) -> None:
    telemetry.startup_time.record(max(seconds, 0), {"phase": phase})


def _outcome(row: TurnRow) -> Outcome:
    match row.state:
        case State.COMPLETED:
            return Outcome("completed", row.stop_reason or "")
        case State.FAILED:
            return Outcome("failed", row.failure_code or "")
        case State.CANCELLED:
            return Outcome("cancelled")
    assert row.wait_reason and row.wait_until
    seconds = max((row.wait_until - row.progress_time).total_seconds(), 0.001)
    return Outcome("waiting", row.wait_reason, row.wait_detail, seconds, row.wake_seen)


async def _cancel_own_workflow(outcome: Outcome) -> Outcome:
    """A workflow can close as cancelled only if that was requested, which it cannot do itself."""
    info = activity.info()
    assert info.workflow_id
    handle = activity.client().get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
    try:
        await handle.cancel(rpc_timeout=timedelta(seconds=5))
    except RPCError:
        return Outcome("outage", "Temporal is unavailable")
    return outcome
