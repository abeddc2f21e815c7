"""Starting turns, and what callers do to them."""

from datetime import timedelta
from functools import partial

from ..artifacts.store import Store
from ..contracts import limits, pb
from ..contracts.errors import Invalid
from ..contracts.history import UserMessage
from ..contracts.ids import new_id
from ..contracts.turns import Priority, TurnTerms
from ..db.queries import workers
from ..db.queries.api_keys import Tenant
from ..db.queries.events import log_bounds
from ..db.queries.requests import Result, recall
from ..process.runtime import Runtime
from ..turns import control, views
from ..turns.drafts import TreeDraft
from . import checks, content
from .access import Caller
from .agents import check_schemas, current_terms
from .handlers import Handlers
from .idempotency import Decision, once, request_key

_FOR_A_NEW_TURN = ("output_schema_json", "max_cost_micros", "tool_choice", "fail_if_over_budget")
_PRIORITIES: dict[int, Priority] = {pb.INPUT_PRIORITY_NOW: "now", pb.INPUT_PRIORITY_LATER: "later"}


def _terms(
    runtime: Runtime,
    tenant: Tenant,
    request: pb.StartTurnRequest,
    agent: pb.Agent,
    wants_title: bool,
) -> TurnTerms:
    return current_terms(
        runtime, tenant, agent, request.tool_choice, request.output_schema_json, wants_title
    )


class Turns(Handlers):
    async def start_turn(
        self, request: pb.StartTurnRequest, caller: Caller
    ) -> pb.StartTurnResponse:
        _check_start(request)
        account_id, session_id = caller.account_id, request.session_id
        key, started = request_key(account_id, request.request_id, request), None
        if content.needs_storing(request.input) or request.output_schema_json:
            # Nothing is checked or uploaded for a repeat, or for a session that is not the caller's.
            started = await recall(self.pool, key)
            await log_bounds(self.pool, account_id, session_id)
        if started is None:
            await check_schemas({"output_schema_json": request.output_schema_json})
            async with self.node.store(account_id, session_id).provisional() as store:
                started = await once(
                    self.writer, key, await self._start(request, caller, store), session_id
                )
        return pb.StartTurnResponse(
            turn=await views.get_turn(self.pool, account_id, started["turn_id"]),
            input_id=started["input_id"],
            after_sequence=started["after_sequence"],
        )

    async def _start(self, request: pb.StartTurnRequest, caller: Caller, store: Store) -> Decision:
        new = control.NewInput(
            UserMessage(
                await content.accept(store, "input", request.input), new_id("in"), request.user
            ),
            request.if_busy,
            _PRIORITIES.get(request.priority, "next"),
            request.max_cost_micros if request.HasField("max_cost_micros") else None,
            request.fail_if_over_budget,
        )
        terms = partial(_terms, self.node.runtime, caller.own, request)
        most = self.node.config.limits.queued_turns

        def start(draft: TreeDraft) -> Result:
            store.adopt(draft)
            return control.start_turn(draft.session(request.session_id), new, terms, most)

        return start

    async def compact_session(self, request: pb.CompactSessionRequest, caller: Caller) -> pb.Turn:
        checks.required(request, "session_id")
        session_id, terms = (
            request.session_id,
            partial(_terms, self.node.runtime, caller.own, pb.StartTurnRequest()),
        )
        asked = await once(
            self.writer,
            request_key(caller.account_id, request.request_id, request),
            lambda draft: control.request_compaction(draft.session(session_id), terms),
            session_id,
        )
        return await views.get_turn(self.pool, caller.account_id, asked["turn_id"])

    async def get_turn(self, request: pb.GetTurnRequest, caller: Caller) -> pb.GetTurnResponse:
        checks.required(request, "turn_id")
        turn = await views.get_turn(self.pool, caller.account_id, request.turn_id)
        lease = timedelta(seconds=self.node.config.turns.attempt_timeout_seconds)
        needs_worker = turn.state in (pb.TURN_STATE_QUEUED, pb.TURN_STATE_RUNNING)
        has_no_worker = needs_worker and not await workers.is_any_live(self.pool, lease)
        return pb.GetTurnResponse(turn=turn, has_no_worker=has_no_worker)

    async def cancel_turn(self, request: pb.CancelTurnRequest, caller: Caller) -> pb.Turn:
        checks.required(request, "turn_id")
        cancel = partial(control.cancel_turn, reason=request.reason)
        return await self.writer.change_turn(request.turn_id, cancel, caller.account_id)

    async def pause_turn(self, request: pb.PauseTurnRequest, caller: Caller) -> pb.Turn:
        checks.required(request, "turn_id")
        pause = partial(control.pause_turn, seconds=self.node.config.turns.pause_seconds)
        return await self.writer.change_turn(request.turn_id, pause, caller.account_id)

    async def resume_turn(self, request: pb.ResumeTurnRequest, caller: Caller) -> pb.Turn:
        checks.required(request, "turn_id")
        return await self.writer.change_turn(
            request.turn_id, control.resume_turn, caller.account_id
        )


def _check_start(request: pb.StartTurnRequest) -> None:
    checks.required(request, "session_id")
    content.check_input("input", request.input)
    checks.between("max_cost_micros", request.max_cost_micros, 0, limits.MICROS)
    if request.if_busy != pb.IF_BUSY_STEER:
        if request.priority:
            raise Invalid("priority", "needs IF_BUSY_STEER")
        return
    for field, value in request.ListFields():
        if field.name in _FOR_A_NEW_TURN and value != "auto":
            raise Invalid(
                field.name, "cannot go with IF_BUSY_STEER, which may join a turn that has its own"
            )
