"""Firing a schedule, with the checks that its account's own StartTurn would meet."""

from contextlib import suppress
from datetime import datetime
from functools import partial

from ..contracts import pb
from ..contracts.errors import NotFound
from ..contracts.turns import TurnTerms
from ..db.queries import api_keys
from ..db.queries.schedules import Schedule, find
from ..db.snapshots import lock_nothing, lock_session
from ..isolation.shares import working_for
from ..process.node import Node
from ..turns import schedules
from ..turns.control import TermsFor
from ..turns.writer import Lock
from .agents import current_terms


async def terms_of_account(node: Node, account_id: str) -> TermsFor:
    runtime, tenant = node.runtime, await api_keys.tenant_without_key(node.pool, account_id)

    def terms_for(agent: pb.Agent, wants_title: bool) -> TurnTerms:
        return current_terms(runtime, tenant, agent, wants_title=wants_title)

    return terms_for


def _lock_of(schedule: Schedule) -> Lock:
    if not schedule.session_id:
        return lock_nothing
    return partial(lock_session, session_id=schedule.session_id, account_id=schedule.account_id)


async def fire_due(node: Node, schedule_id: str, tick: datetime | None) -> pb.Firing | None:
    """None if nothing is due, or if the schedule or its session has been deleted."""
    with suppress(NotFound):
        seen, most = await find(node.pool, schedule_id, None), node.config.limits.queued_turns
        with working_for(seen.account_id):
            terms_for = await terms_of_account(node, seen.account_id)
            fired = await node.writer.apply(
                lambda draft: schedules.fire_due(draft, seen, tick, terms_for, most), _lock_of(seen)
            )
        return fired.result
    return None
