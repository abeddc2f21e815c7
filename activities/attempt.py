"""One attempt at a turn: claim it, then work until it waits, ends or must be handed over."""

import asyncio
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial

import structlog
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from ..artifacts.store import Store
from ..contracts import limits, telemetry, temporal
from ..contracts.errors import NotFound, Outage
from ..contracts.history import Entry
from ..contracts.temporal import AttemptArgs, Outcome
from ..contracts.turns import State, TurnSetup
from ..db.fence import Fence
from ..db.queries import reconciling, turns
from ..db.rows import SessionRow, TurnRow
from ..db.snapshots import lock_turn
from ..isolation.shares import SERVICE, Share, Shares, working_for
from ..process.drain import CutShort
from ..process.node import Node
from ..process.runtime import Runtime
from ..rules import images, sizes
from ..rules.moves import CallModel, CheckInput, Compact, RunTools, Work
from ..tools.builtins import Builtins
from ..tools.hook_runner import turn_info
from ..tools.keychain import Keychain
from ..tools.sandbox.tools import Sandbox
from ..tools.sandbox.visits import Visitor
from ..tools.toolbox import Toolbox, open_toolbox
from ..turns import claims, endings
from ..turns.claimed import ClaimedTurn, Superseded, load_context
from ..turns.views import turn_message
from ..turns.writer import Written
from .compaction import compact
from .guard import Guard
from .model_calls import ModelCaller
from .prompting import Prompter
from .screening import check_input
from .steps import Stepper
from .tool_calls import ToolRunner
from .tool_scheduling import run_tools

log = structlog.get_logger()


class TurnActivities:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._attempts = Shares(node.config.limits.attempts, greed=9)
        self._memory = Shares(node.config.limits.context_bytes)

    @activity.defn(name=temporal.CANCEL_ACTIVITY)
    async def cancel_turn(self, turn_id: str) -> None:
        with suppress(NotFound):
            cancel = partial(endings.cancel, reason="cancelled in Temporal")
            await self._node.writer.change_turn(turn_id, cancel)

    @activity.defn(name=temporal.ATTEMPT_ACTIVITY)
    async def run_attempt(self, args: AttemptArgs) -> Outcome:
        structlog.contextvars.bind_contextvars(turn=args.turn_id)
        info = activity.info()
        timeout = self._node.config.turns.attempt_timeout_seconds
        guard = Guard(self._node.database, args.turn_id, timeout)
        _record("schedule", (info.started_time - info.scheduled_time).total_seconds())
        try:
            with (
                telemetry.span("attempt", {telemetry.TURN: args.turn_id}),
                self._node.drain.in_flight(),
                guard.watching(),
            ):
                outcome = await self._attempt(args, guard)
        except CutShort:
            outcome = await self._hand_over(guard)
        except Superseded:
            outcome = Outcome("again" if guard.fence else "outage", "it was superseded")
        except NotFound:
            outcome = Outcome("cancelled")
        except Outage as error:
            log.warning("Postgres is unavailable", error=str(error))
            outcome = Outcome("outage", "Postgres is unavailable")
        except asyncio.CancelledError:
            # Its workflow has timed it out, or has been terminated.
            with suppress(Outage):
                await reconciling.check_now(self._node.pool, args.turn_id)
            raise
        except Exception as error:
            log.exception("an attempt crashed")
            # The message may quote content, which never goes to Temporal.
            raise ApplicationError("see the worker's log", type=type(error).__name__) from None
        if outcome.kind == "cancelled" and not args.cancel_requested:
            return await _cancel_own_workflow(outcome)
        return outcome

    async def _attempt(self, args: AttemptArgs, guard: Guard) -> Outcome:
        with ExitStack() as stack:

            async def has_room(_connection: object, account_id: str) -> bool:
                """From here on, what the attempt uses counts against the account's shares."""
                stack.enter_context(working_for(account_id))
                share = self._attempts.try_take()
                return bool(share and stack.enter_context(share))

            info = activity.info()
            screens = self._node.runtime.hooks.have("before_turn")
            claimant = claims.Claimant(self._node.id, args, info.scheduled_time, has_room, screens)
            # Until the claim says whose turn it is, its workflow's key for fairness stands in.
            stack.enter_context(working_for(info.priority.fairness_key or SERVICE))
            return await self._claim_and_work(claimant, guard)

    async def _claim_and_work(self, claimant: claims.Claimant, guard: Guard) -> Outcome:
        started, turn_id = time.monotonic(), claimant.args.turn_id
        claim = await self._node.writer.apply(
            lambda draft: claims.claim(draft.turn(turn_id), claimant),
            partial(lock_turn, turn_id=turn_id),
        )
        _record("claim", time.monotonic() - started)
        row, session = claim.after.rows
        structlog.contextvars.bind_contextvars(generation=row.generation)
        telemetry.describe(
            {telemetry.ACCOUNT: row.account_id, telemetry.GENERATION: row.generation}
        )
        if claim.result:
            guard.protect(Fence(row.id, row.generation))
            if not activity.is_worker_shutdown():
                row = await self._work(claim, guard)
        if row.state is State.RUNNING:
            return await self._hand_over(guard)
        if row.state.is_final and (hooks := self._node.runtime.hooks):
            await hooks.run("on_turn_end", turn_info(row, session, row.model), turn_message(row))
        return _outcome(row)

    async def _work(self, claim: Written[Work | None], guard: Guard) -> TurnRow:
        node, runtime, started = self._node, self._node.runtime, time.monotonic()
        guard.doing = "loading the context"
        setup, context, memory = await self._load(*claim.after.rows)
        _record("load", time.monotonic() - started)
        turn = ClaimedTurn(node.writer, claim, setup, context)
        config, catalog = runtime.config, runtime.catalog
        store = node.store(turn.row.account_id, turn.session.root_id)
        builtins = Builtins(config, setup, store, catalog.find, catalog.default)
        keychain = Keychain(node.vault, config, turn)
        sandboxes = {
            ref.name: Sandbox(ref.name, Visitor(turn, backend, node.folders, store))
            for ref in setup.agent.tools
            if (backend := runtime.sandboxes.get(ref.name))
        }
        with memory:
            # The toolbox is opened again when the credentials that the turn may use have changed.
            while turn.work and not activity.is_worker_shutdown():
                guard.doing, started = "connecting to tool servers", time.monotonic()
                async with open_toolbox(
                    config, turn, builtins, runtime.functions, node.mcp, keychain, sandboxes
                ) as toolbox:
                    _record("tools", time.monotonic() - started)
                    await self._work_with(toolbox, turn, runtime, store, guard)
        return turn.row

    async def _work_with(
        self, toolbox: Toolbox, turn: ClaimedTurn, runtime: Runtime, store: Store, guard: Guard
    ) -> None:
        """The attempt's loop. Each write also advances the turn, and so gives it its next work."""
        node, trace_content = self._node, self._node.settings.trace_content
        prompter = Prompter(turn, runtime, toolbox, store)
        caller = ModelCaller(turn, runtime, node.vault, node.writer, node.drain, trace_content)
        stepper = Stepper(turn, runtime, guard, prompter, caller, toolbox, store, node.deltas)
        tools = ToolRunner(turn, runtime, toolbox, store, node.writer, trace_content)
        while turn.work and not (activity.is_worker_shutdown() or toolbox.is_outdated):
            match turn.work:
                case CheckInput(input_id):
                    guard.doing = "checking input"
                    await check_input(turn, runtime.hooks, node.pool, input_id)
                case RunTools() | CallModel() if toolbox.lacking:
                    await tools.ask_for(toolbox.lacking)
                    return
                case RunTools():
                    await run_tools(turn, tools, guard, node.database.notifications)
                case Compact(trigger):
                    await compact(turn, runtime, guard, prompter, caller, trigger)
                case CallModel() if await prompter.needs_compaction():
                    await compact(turn, runtime, guard, prompter, caller, "threshold")
                case CallModel():
                    await stepper.take_step()

    async def _load(
        self, row: TurnRow, session: SessionRow
    ) -> tuple[TurnSetup, list[Entry], Share]:
        """The turn's agent and context, once its account has room for them in memory."""
        pool = self._node.pool

        async def read() -> tuple[TurnSetup, list[Entry]]:
            return await turns.read_setup(pool, row.id), await load_context(pool, session)

        setup, context = await read()
        shown = images.newest(context, self._node.config.context, limits.PARTS)
        size = sizes.memory_bytes(setup.agent, context, shown)
        if share := self._memory.try_take(size):
            return setup, context, share
        del setup, context
        share = await self._memory.take(size)
        try:
            return *await read(), share
        except BaseException:
            share.release()
            raise

    async def _hand_over(self, guard: Guard) -> Outcome:
        if fence := guard.fence:
            with suppress(NotFound, Outage, TimeoutError):
                async with asyncio.timeout(3):
                    hand_over = partial(claims.hand_over, fence=fence)
                    await self._node.writer.change_turn(fence.turn_id, hand_over, fence=fence)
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
