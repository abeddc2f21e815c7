"""TurnService: starting turns, and what callers do to them."""

from ..contracts import limits, pb
from ..contracts.errors import Invalid, WrongState
from ..contracts.history import UserMessage
from ..contracts.ids import new_id
from ..contracts.turns import Plan, Priority
from ..db import control, sessions, turn_view
from ..db.requests import Result, once, recall
from ..db.transaction import Transaction
from ..rules import plans, pricing
from . import checks, content, paging
from .access import Caller, request_key
from .agents import check_access, check_schemas, model_choices
from .backend import Backend

_PRIORITIES: dict[int, Priority] = {pb.INPUT_PRIORITY_NOW: "now", pb.INPUT_PRIORITY_LATER: "later"}


class Turns:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._database = backend.database

    def _order(
        self, caller: Caller, session_id: str, output_schema_json: str = ""
    ) -> control.Order:
        config, catalog, tenant = self._backend.config, self._backend.catalog, caller.own

        def plan(agent: pb.Agent, wants_title: bool) -> Plan:
            check_access(self._backend, tenant.access, agent)
            title_model = (config.title_model or "") if wants_title else None
            if title_model and not tenant.access.allows_model(config, title_model):
                title_model = ""
            try:
                frozen = plans.freeze(
                    agent, catalog.find, tenant.markup_percent, output_schema_json, title_model
                )
            except LookupError as error:
                choices = model_choices(self._backend, tenant.access)
                raise WrongState(f"the session's agent cannot run: {error}{choices}") from None
            if not tenant.has_funds and not pricing.is_free(frozen.models[0].tariff):
                raise WrongState(f"account {tenant.account_id!r} has no credit to pay with")
            return frozen

        return control.Order(tenant.account_id, session_id, config.limits.queued_turns, plan)

    async def start_turn(
        self, request: pb.StartTurnRequest, caller: Caller
    ) -> pb.StartTurnResponse:
        _check_start(request)
        key = request_key(caller.account_id, request.request_id, request)
        started = None
        if content.needs_storing(request.input) or request.output_schema_json:
            # Nothing is checked or uploaded for a repeat, or for a session that is not the caller's.
            started = await recall(self._backend.pool, key)
            await sessions.log_bounds(self._backend.pool, caller.account_id, request.session_id)
        if started is None:
            await check_schemas({"output_schema_json": request.output_schema_json})
            store = self._backend.store(caller.account_id, request.session_id)
            parts = await content.accept(store, "input", request.input)
            message = UserMessage(parts, new_id("in"), request.user)
            order = self._order(caller, request.session_id, request.output_schema_json)
            priority = _PRIORITIES.get(request.priority, "next")
            ceiling = request.max_cost_micros if request.HasField("max_cost_micros") else None

            async def start(tx: Transaction) -> Result:
                return await control.start_turn(
                    tx, order, message, request.if_busy, priority, ceiling
                )

            started = await once(self._database, key, start)
        return pb.StartTurnResponse(
            turn=await turn_view.get_turn(
                self._backend.pool, caller.account_id, started["turn_id"]
            ),
            input_id=started["input_id"],
            after_sequence=started["after_sequence"],
        )

    async def compact_session(
        self, request: pb.CompactSessionRequest, caller: Caller
    ) -> pb.CompactSessionResponse:
        checks.required(request, "session_id")
        order = self._order(caller, request.session_id)
        key = request_key(caller.account_id, request.request_id, request)
        asked = await once(self._database, key, lambda tx: control.request_compaction(tx, order))
        turn = await turn_view.get_turn(self._backend.pool, caller.account_id, asked["turn_id"])
        return pb.CompactSessionResponse(turn=turn)

    async def get_turn(self, request: pb.GetTurnRequest, caller: Caller) -> pb.GetTurnResponse:
        checks.required(request, "turn_id")
        turn = await turn_view.get_turn(self._backend.pool, caller.account_id, request.turn_id)
        return pb.GetTurnResponse(turn=turn)

    async def list_turns(
        self, request: pb.ListTurnsRequest, caller: Caller
    ) -> pb.ListTurnsResponse:
        checks.required(request, "session_id")
        pool, scope = self._backend.pool, f"turns {request.session_id}"
        size = paging.page_size(request.page_size)
        after = paging.position(scope, request.page_token, 0)
        await sessions.log_bounds(pool, caller.account_id, request.session_id)
        found, has_next = await turn_view.list_turns(
            pool, caller.account_id, request.session_id, after, size
        )
        page, token = paging.page(scope, found, size, has_next)
        return pb.ListTurnsResponse(turns=page, next_page_token=token)

    async def cancel_turn(
        self, request: pb.CancelTurnRequest, caller: Caller
    ) -> pb.CancelTurnResponse:
        checks.required(request, "turn_id")
        turn = await control.cancel_turn(
            self._database, caller.account_id, request.turn_id, request.reason
        )
        return pb.CancelTurnResponse(turn=turn)

    async def pause_turn(
        self, request: pb.PauseTurnRequest, caller: Caller
    ) -> pb.PauseTurnResponse:
        checks.required(request, "turn_id")
        seconds = self._backend.config.turns.pause_seconds
        turn = await control.pause_turn(self._database, caller.account_id, request.turn_id, seconds)
        return pb.PauseTurnResponse(turn=turn)

    async def resume_turn(
        self, request: pb.ResumeTurnRequest, caller: Caller
    ) -> pb.ResumeTurnResponse:
        checks.required(request, "turn_id")
        turn = await control.resume_turn(self._database, caller.account_id, request.turn_id)
        return pb.ResumeTurnResponse(turn=turn)


def _check_start(request: pb.StartTurnRequest) -> None:
    checks.required(request, "session_id")
    content.check_input("input", request.input)
    checks.between("max_cost_micros", request.max_cost_micros, 0, limits.MICROS)
    if request.if_busy != pb.IF_BUSY_STEER:
        if request.priority:
            raise Invalid("priority", "needs IF_BUSY_STEER")
    elif request.output_schema_json or request.HasField("max_cost_micros"):
        field = "output_schema_json" if request.output_schema_json else "max_cost_micros"
        raise Invalid(field, "cannot go with IF_BUSY_STEER, which may join a turn that has its own")
