"""Schedules, which start turns by the clock."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import structlog
from google.protobuf.json_format import MessageToDict, ParseDict
from temporalio.service import RPCError

from ..contracts import limits, pb
from ..contracts.errors import Invalid
from ..contracts.ids import new_id
from ..contracts.money import timestamp
from ..contracts.text import byte_size
from ..db.queries import schedules as stored
from ..db.queries.agents import get_agent
from ..db.queries.requests import Result
from ..db.queries.schedules import Schedule
from ..db.queries.sessions import get_session
from ..dispatch.schedules import RPC_TIMEOUT
from ..process.node import Node
from ..rules.agent_names import AgentName
from ..rules.cron import Cron
from ..turns import schedules
from ..turns.drafts import TreeDraft
from . import checks, content
from .access import Caller
from .agents import check_access
from .firing import terms_of_account
from .handlers import Handlers
from .idempotency import Decision, once, once_checked, request_key
from .paging import Page, Paging

log = structlog.get_logger()
# A change is committed before Temporal hears of it, so a request need not wait for that any longer.
_TEMPORAL_SECONDS = 2
# A lazy client reports a failed connection as a RuntimeError.
_TEMPORAL_ERRORS = (RPCError, RuntimeError)


async def send_changes(node: Node) -> None:
    """Tell Temporal of the schedules that it lacks, or that have been paused or resumed."""

    async def send(schedule: Schedule) -> None:
        try:
            await node.clocks.put(schedule)
        except _TEMPORAL_ERRORS as error:
            log.warning("Temporal did not take a schedule", schedule=schedule.id, error=str(error))
        else:
            await stored.mark_sent(node.pool, schedule)

    while unsent := await stored.take_unsent(node.pool, 3 * RPC_TIMEOUT):
        await asyncio.gather(*map(send, unsent))


def _message(schedule: Schedule) -> pb.Schedule:
    next_time = schedule.times.next_after(max(schedule.handled_time, datetime.now(UTC)))
    return pb.Schedule(
        id=schedule.id,
        cron=schedule.cron,
        time_zone=schedule.time_zone,
        session_id=schedule.session_id,
        agent_name=schedule.agent_name,
        input=[pb.Part(text=text) for text in schedule.input],
        user=schedule.user_name,
        paused=schedule.is_paused,
        next_time=None if schedule.is_paused else timestamp(next_time),
        create_time=timestamp(schedule.create_time),
        last_firing=pb.Firing.FromString(schedule.last_firing) if schedule.last_firing else None,
    )


def _check_input(request: pb.CreateScheduleRequest) -> None:
    checks.at_most("input", request.input, limits.PARTS)
    if content.needs_storing(request.input):
        raise Invalid(
            "input", "may have only text, because a file would expire; attach it to the session"
        )
    content.check_input("input", request.input)
    if sum(byte_size(part.text) for part in request.input) > limits.SCHEDULED_TEXT_BYTES:
        raise Invalid("input", f"may have {limits.SCHEDULED_TEXT_BYTES} bytes of text at most")


class Schedules(Handlers):
    async def _find(self, schedule_id: str, caller: Caller) -> Schedule:
        if not schedule_id:
            raise Invalid("schedule_id", "is required")
        return await stored.find(self.pool, schedule_id, caller.account_id)

    async def _tell_temporal(self, telling: Coroutine[Any, Any, None]) -> None:
        """Whatever this leaves undone, a worker does."""
        task = self.node.database.background.spawn("tell Temporal of a schedule", telling)
        await asyncio.wait([task], timeout=_TEMPORAL_SECONDS)

    async def create_schedule(
        self, request: pb.CreateScheduleRequest, caller: Caller
    ) -> pb.Schedule:
        key = request_key(caller.account_id, request.request_id, request)
        creation = self._creation(request, caller)
        made = await once_checked(self.writer, key, creation, request.session_id or None)
        await self._tell_temporal(send_changes(self.node))
        return _message(await self._find(made["schedule_id"], caller))

    async def _creation(self, request: pb.CreateScheduleRequest, caller: Caller) -> Decision:
        checks.required(request, "cron")
        account_id, now, most = caller.account_id, datetime.now(UTC), self.node.config.limits
        times = Cron(" ".join(request.cron.split()), request.time_zone or "UTC")
        await asyncio.to_thread(times.check, now, most.schedule_seconds)
        _check_input(request)
        if bool(request.session_id) == bool(request.agent_name):
            raise Invalid("session_id", "or else `agent_name` is required, but not both")
        if request.session_id:
            agent = (await get_session(self.pool, account_id, request.session_id)).agent
        else:
            agent = (
                await get_agent(self.pool, account_id, AgentName.parse(request.agent_name))
            ).agent
        check_access(self.node.runtime, caller.own.access, agent)
        new = Schedule(
            id=new_id("sch"),
            account_id=account_id,
            cron=times.line,
            time_zone=times.time_zone,
            session_id=request.session_id,
            agent_name=request.agent_name,
            user_name=request.user,
            input=tuple(part.text for part in request.input),
            create_time=now,
            handled_time=now,
            next_time=times.next_after(now),
            send_time=now,
        )

        def create(draft: TreeDraft) -> Result:
            schedules.create(draft, new, most.schedules)
            return {"schedule_id": new.id}

        return create

    async def get_schedule(self, request: pb.GetScheduleRequest, caller: Caller) -> pb.Schedule:
        return _message(await self._find(request.schedule_id, caller))

    async def list_schedules(
        self, request: pb.ListSchedulesRequest, caller: Caller
    ) -> Page[pb.Schedule]:
        paging = Paging(request, "schedules", "")
        found = await stored.list_schedules(
            self.pool, caller.account_id, paging.after, paging.size + 1
        )
        return paging.page([(schedule.id, _message(schedule)) for schedule in found])

    async def _set_paused(self, schedule_id: str, caller: Caller, is_paused: bool) -> pb.Schedule:
        seen = await self._find(schedule_id, caller)
        await self.writer.apply(lambda draft: schedules.set_paused(draft, seen, is_paused))
        await self._tell_temporal(send_changes(self.node))
        return _message(await self._find(schedule_id, caller))

    async def pause_schedule(self, request: pb.PauseScheduleRequest, caller: Caller) -> pb.Schedule:
        return await self._set_paused(request.schedule_id, caller, True)

    async def resume_schedule(
        self, request: pb.ResumeScheduleRequest, caller: Caller
    ) -> pb.Schedule:
        return await self._set_paused(request.schedule_id, caller, False)

    async def trigger_schedule(
        self, request: pb.TriggerScheduleRequest, caller: Caller
    ) -> pb.TriggerScheduleResponse:
        seen, most = (
            await self._find(request.schedule_id, caller),
            self.node.config.limits.queued_turns,
        )
        terms_for = await terms_of_account(self.node, caller.account_id)
        key = request_key(caller.account_id, request.request_id, request)

        def trigger(draft: TreeDraft) -> Result:
            return {"firing": MessageToDict(schedules.trigger(draft, seen, terms_for, most))}

        fired = await once(self.writer, key, trigger, seen.session_id or None)
        return pb.TriggerScheduleResponse(
            schedule=_message(await self._find(seen.id, caller)),
            firing=ParseDict(fired["firing"], pb.Firing()),
        )

    async def delete_schedule(self, request: pb.DeleteScheduleRequest, caller: Caller) -> None:
        schedule_id = (await self._find(request.schedule_id, caller)).id
        await self.writer.apply(lambda draft: draft.write(stored.delete(schedule_id)))

        async def delete() -> None:
            with suppress(*_TEMPORAL_ERRORS):
                await self.node.clocks.delete(schedule_id)

        await self._tell_temporal(delete())
