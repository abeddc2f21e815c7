"""Schedules: making and pausing them, and the firing that starts a turn."""

from dataclasses import replace
from datetime import datetime

from ..contracts import pb, telemetry
from ..contracts.errors import NotFound, OverLimit, Refusal
from ..contracts.history import Text, UserMessage
from ..contracts.money import timestamp
from ..contracts.turns import TurnSetup
from ..db.effects import Measure
from ..db.queries import agents, schedules
from ..db.queries.schedules import Schedule
from ..rules.agent_names import AgentName
from . import control, sessions
from .control import NewInput, TermsFor
from .drafts import TreeDraft


def create(draft: TreeDraft, new: Schedule, most: int) -> None:
    if new.session_id:
        control.require_root(draft.session(new.session_id))
    if draft.read(schedules.lock_count, new.account_id) >= most:
        raise OverLimit(f"the account already has {most} schedules")
    draft.write(schedules.insert(new))


def _handled(schedule: Schedule, time: datetime) -> Schedule:
    return schedule._replace(handled_time=time, next_time=schedule.times.next_after(time))


def set_paused(draft: TreeDraft, seen: Schedule, is_paused: bool) -> None:
    old = draft.read(schedules.lock, seen.id, seen.account_id)
    # A repeat is sent to Temporal too, in case an SRE has changed it there.
    new = old._replace(
        is_paused=is_paused, version=old.version + 1, send_time=old.send_time or old.create_time
    )
    if old.is_paused and not is_paused:
        new = _handled(new, max(draft.now, old.handled_time))
    draft.write(schedules.update(new, old))


def fire_due(
    draft: TreeDraft, seen: Schedule, tick: datetime | None, terms_for: TermsFor, most_queued: int
) -> pb.Firing | None:
    """Fire for the latest time that has come, once, however late and however often this is asked.

    A `tick` is when Temporal says that it is due, which may be because an SRE has triggered it there.
    """
    old = draft.read(schedules.lock, seen.id, seen.account_id)
    times = [old.times.latest(old.handled_time, draft.now)]
    if tick and tick > old.handled_time and not old.times.is_repeat(tick):
        times.append(tick)
    if old.is_paused or not (time := max(filter(None, times), default=None)):
        return None
    return _fire(draft, old, _handled(old, time), time, terms_for, most_queued)


def trigger(draft: TreeDraft, seen: Schedule, terms_for: TermsFor, most_queued: int) -> pb.Firing:
    old = draft.read(schedules.lock, seen.id, seen.account_id)
    return _fire(draft, old, old, draft.now, terms_for, most_queued)


def _fire(
    draft: TreeDraft,
    old: Schedule,
    new: Schedule,
    time: datetime,
    terms_for: TermsFor,
    most_queued: int,
) -> pb.Firing:
    firing = pb.Firing(time=timestamp(time))
    if old.turn_id and draft.read(schedules.is_unfinished, old.turn_id):
        firing.outcome, firing.reason = "skipped", f"turn {old.turn_id} has not ended"
    else:
        try:
            firing.session_id, firing.turn_id = _start(draft, old, terms_for, most_queued)
            firing.outcome, new = "started", new._replace(turn_id=firing.turn_id)
        except Refusal as refusal:
            firing.outcome, firing.reason = "refused", str(refusal)
    draft.after_commit(Measure(telemetry.firings.add, {"outcome": firing.outcome}))
    new = new._replace(last_firing=firing.SerializeToString())
    if new != old:
        draft.write(schedules.update(new, old))
    return firing


def _start(
    draft: TreeDraft, schedule: Schedule, terms_for: TermsFor, most_queued: int
) -> tuple[str, str]:
    """The session and the turn. A refusal comes before anything has been changed."""
    message = UserMessage(tuple(map(Text, schedule.input)), draft.new_id("in"), schedule.user_name)
    if schedule.session_id:
        session = draft.session(schedule.session_id)
        started = control.start_turn(session, NewInput(message), terms_for, most_queued)
        return session.id, started["turn_id"]
    name = AgentName.parse(schedule.agent_name)
    if not (stored := draft.read(agents.find_agent, schedule.account_id, name)):
        raise NotFound("agent", schedule.agent_name)
    terms = replace(
        terms_for(stored.agent, False), agent_name=stored.name, agent_version=stored.version
    )
    new = pb.Session(
        id=draft.new_id("ses"),
        agent=stored.agent,
        agent_name=schedule.agent_name,
        user=schedule.user_name,
        labels={"schedule_id": schedule.id},
    )
    session = sessions.add(draft, schedule.account_id, new)
    return session.id, control.enqueue(
        session, NewInput(message), TurnSetup(stored.agent, terms)
    ).id
