"""Schedules: Temporal keeps the time, and Postgres decides what each firing does."""

import asyncio
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest
from temporalio.service import RPCError
from temporalio.worker import Replayer

from support.deployment import DOLLAR
from support.waiting import refused, seen, until
from turngate.activities.schedules import mend
from turngate.client import pb
from turngate.contracts.errors import Outage
from turngate.rules.cron import Cron
from turngate.server.worker_role import WORKFLOWS
from turngate.service.firing import fire_due
from turngate.testing import Gate, Reply

# Half a year away, so that the real clock fires nothing.
FAR = f"0 0 1 {(datetime.now(UTC).month + 5) % 12 + 1} *"


def in_temporal(app, schedule):
    return app.node.temporal.get_schedule_handle(f"{app.name}/schedule/{schedule.id}")


async def is_in_temporal(app, schedule):
    try:
        return bool(await in_temporal(app, schedule).describe())
    except RPCError:
        return False


async def of_agent(app, cron=FAR, **options):
    await app.client.put_agent("reporter", pb.Agent(instructions="Report."))
    return await app.client.create_schedule(
        cron, "The secret report", agent_name="reporter", **options
    )


async def go_back(app, interval):
    """As if nothing had run for this long."""
    await app.sql(
        f"UPDATE schedules SET (handled_time, next_time) = (now() - interval '{interval}', 'epoch')"
    )


@pytest.fixture
async def app(deploy):
    """Its schedules would otherwise go on firing in the shared Temporal."""
    yield (app := await deploy())
    for schedule in await app.client.list_schedules():
        await app.client.delete_schedule(schedule.id)


async def test_temporal_fires_a_turn_on_the_minute_and_never_sees_the_input(app):
    schedule = await of_agent(app, "* * * * *", user="ada", time_zone="Asia/Kathmandu")
    [turn] = await until(app.client.list_turns)
    session = app.client.session(turn.session_id)
    assert (await (await session.attach(turn.id)).result()).output == "You said: The secret report"
    fired = (await app.client.get_schedule(schedule.id)).last_firing
    assert (fired.time, fired.outcome, fired.turn_id) == (schedule.next_time, "started", turn.id)
    made = await session.get()
    assert (turn.user, made.agent_name, made.labels["schedule_id"]) == (
        "ada",
        "reporter",
        schedule.id,
    )
    described = await in_temporal(app, schedule).describe()
    [action] = described.info.recent_actions
    firing = app.node.temporal.get_workflow_handle(action.action.workflow_id)
    assert await firing.result() == f"started {turn.id}"
    history = await firing.fetch_history()
    await Replayer(workflows=WORKFLOWS).replay_workflow(history)
    assert "secret" not in f"{described.raw_description}{history.events}"


@pytest.mark.parametrize("cron", ["15 9 13 * FRI", "*/20 8-9 * JAN,JUL 7", "@monthly"])
async def test_temporal_has_the_same_times_as_the_api(app, cron):
    schedule = await of_agent(app, cron, time_zone="America/New_York")
    theirs = (await in_temporal(app, schedule).describe()).info.next_action_times
    ours = Cron(cron, "America/New_York").times_after(datetime.now(UTC))
    assert theirs == [next(ours) for _ in theirs] and theirs[0] == schedule.next_time.ToDatetime(
        UTC
    )


async def test_after_an_outage_only_the_latest_missed_firing_runs_and_only_once(app):
    schedule = await of_agent(app, f"0 0 * * {(datetime.now(UTC).isoweekday() + 4) % 7}")
    await go_back(app, "30 days")
    latest = schedule.next_time.ToDatetime(UTC) - timedelta(weeks=1)
    ticks = [latest - timedelta(weeks=weeks) for weeks in (2, 0, 1, 0)]
    fired = await asyncio.gather(*(fire_due(app.node, schedule.id, tick) for tick in ticks))
    assert [firing.time.ToDatetime(UTC) for firing in fired if firing] == [latest]
    [turn] = await app.client.list_turns()
    await (await app.client.session(turn.session_id).attach(turn.id)).result()
    assert await fire_due(app.node, schedule.id, latest) is None


async def test_a_firing_is_skipped_while_the_last_ones_turn_is_unfinished(app):
    session = await app.session()
    schedule = await app.client.create_schedule(FAR, "Report", session_id=session.id)
    app.sim.script(Reply("One two", gate=(gate := Gate(1))))
    first = await app.client.trigger_schedule(schedule.id, "first")
    await seen(run := await session.attach(first.turn_id), "text_delta")
    assert await app.client.trigger_schedule(schedule.id, "first") == first
    skipped = await app.client.trigger_schedule(schedule.id)
    assert (skipped.outcome, first.turn_id in skipped.reason) == ("skipped", True)
    gate.open()
    await run.result()
    # As an SRE would, in the Temporal UI.
    await go_back(app, "1 second")
    await in_temporal(app, schedule).trigger()
    await until(lambda: app.sql("SELECT FROM turns HAVING count(end_time) = 2"))


async def test_a_refused_firing_shows_its_reason(app):
    schedule = await of_agent(app)

    async def reason():
        await app.client.trigger_schedule(schedule.id)
        firing = (await app.client.get_schedule(schedule.id)).last_firing
        assert (firing.outcome, await app.sql("SELECT FROM sessions")) == ("refused", [])
        return firing.reason

    await app.as_admin("AdjustBalance", account_id="acme", amount_micros=-100 * DOLLAR, reason="r")
    assert "no credit" in await reason()
    await app.as_admin("UpdateAccount", account_id="acme", terms={"access": {"models": ["other"]}})
    assert "no access to model 'sim'" in await reason()
    await app.client.delete_agent("reporter")
    assert "'reporter' not found" in await reason()


async def test_what_was_due_in_a_pause_does_not_run(app):
    schedule = await of_agent(app)
    paused = await app.client.pause_schedule(schedule.id)
    assert paused.paused and not paused.HasField("next_time")

    async def is_paused_in_temporal(expected):
        return (await in_temporal(app, schedule).describe()).schedule.state.paused == expected

    await until(lambda: is_paused_in_temporal(True))
    await go_back(app, "2 years")
    assert await fire_due(app.node, schedule.id, datetime.now(UTC)) is None
    assert (await app.client.resume_schedule(schedule.id)).next_time == schedule.next_time
    await until(lambda: is_paused_in_temporal(False))
    assert await fire_due(app.node, schedule.id, None) is None


async def test_the_reconciler_mends_either_side_and_makes_up_for_a_tick_that_never_came(app):
    lost, stray = await of_agent(app), await of_agent(app)
    await until(lambda: is_in_temporal(app, lost))
    await in_temporal(app, lost).delete()
    await app.sql("DELETE FROM schedules WHERE id = $1", stray.id)
    await go_back(app, "1 year")

    async def is_mended():
        await mend(app.node)
        return await is_in_temporal(app, lost) and not await is_in_temporal(app, stray)

    await until(is_mended)
    assert len(await app.client.list_turns()) == 1


async def test_a_schedule_goes_with_its_session_or_its_user(app):
    session = await app.session()
    await app.client.create_schedule(FAR, "Report", session_id=session.id)
    await of_agent(app, user="ada")
    kept = await of_agent(app, user="bob")
    await session.delete()
    await app.client.erase_user("ada")
    assert await app.client.list_schedules() == [kept]


async def test_requests_about_schedules_are_checked_and_bounded(app):
    await app.reload(limits={"schedules": 2, "schedule_seconds": 300})
    for naming, options in (
        ("cron: '61 * * * *' has a bad minute", {"cron": "61 * * * *"}),
        ("five fields", {"cron": "* * * * * *"}),
        ("bad day-of-month", {"cron": "0 0 30 2 *"}),
        ("`L` or `#`", {"cron": "0 0 L * *"}),
        ("more often than every 300 s", {"cron": "0,58 1,2 * * *"}),
        ("time_zone: 'Europe/Lisboa'", {"time_zone": "Europe/Lisboa"}),
        ("time_zone", {"time_zone": "../../etc/passwd"}),
        ("not both", {"session_id": "ses_1"}),
    ):
        with refused("INVALID_ARGUMENT", naming):
            await of_agent(app, **options)
    with refused("INVALID_ARGUMENT", "only text"):
        await app.call("CreateSchedule", cron=FAR, agent_name="reporter", input=[{"blob": {}}])
    first = await of_agent(app, request_id="first")
    made = await asyncio.gather(*(of_agent(app) for _ in range(4)), return_exceptions=True)
    assert sum(isinstance(each, pb.Schedule) for each in made) == 1
    assert await of_agent(app, request_id="first") == first

    stranger = await app.new_account("stranger", DOLLAR)
    assert await stranger.list_schedules() == []
    for verb in ("get", "pause", "resume", "trigger", "delete"):
        with refused("NOT_FOUND"):
            await getattr(stranger, f"{verb}_schedule")(first.id)
    with refused("NOT_FOUND"):
        await stranger.create_schedule(FAR, "Report", session_id=(await app.session()).id)


async def test_commands_create_trigger_and_list_schedules(app):
    await app.client.put_agent("reporter", pb.Agent())
    await app.cli("schedules", "create", FAR, "Report", "--agent", "reporter")
    [schedule] = await app.client.list_schedules()
    assert (await app.cli("schedules", "trigger", schedule.id))[1].startswith("started: turn_")
    assert "started: turn_" in (await app.cli("schedules", "list"))[1]


async def test_a_sessions_schedule_goes_with_it_even_if_the_purge_is_cut_off(app, monkeypatch):
    session = await app.session()
    await app.client.create_schedule("@yearly", "go", session_id=session.id)
    monkeypatch.setattr("turngate.db.queries.retention.purge", AsyncMock(side_effect=Outage))
    await session.delete()
    assert await app.sql("SELECT FROM sessions") and await app.client.list_schedules() == []
