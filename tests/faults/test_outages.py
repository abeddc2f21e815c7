"""Outages of Postgres and Temporal."""

import asyncio
import signal

from temporalio import activity

from support.steady_load import SteadyLoad
from support.waiting import until
from turngate.client import pb
from turngate.contracts import temporal
from turngate.devstack.stack import answers
from turngate.testing import Gate, Reply


async def test_outages_of_postgres_and_temporal_delay_turns_and_fail_none(deploy_alone, request):
    # The outage's length is this test's input. By default it outlasts the attempt timeout alone.
    seconds = request.config.getoption("outage_seconds")
    app = await deploy_alone(
        worker=False, turns={"attempt_timeout_seconds": min(seconds * 0.8, 12)}
    )
    load = await SteadyLoad().start(app)
    api, worker = load.processes[0], load.processes[-1]
    for service, number, unready in (
        (app.stack.postgres, signal.SIGQUIT, api),
        (app.stack.temporal, signal.SIGKILL, worker),
    ):
        await asyncio.to_thread(service.stop, number)
        await until(
            lambda unready=unready: asyncio.to_thread(answers, unready.ops_port, "/readyz", (503,))
        )
        accepted = await (await app.session()).start("meanwhile") if unready is worker else None
        await asyncio.sleep(seconds)
        await asyncio.to_thread(service.start)
        await load.progress()
    done = await load.finish()
    assert (len(set(done)), (await accepted.wait()).state) == (len(done), pb.TURN_STATE_COMPLETED)
    assert await app.sql("SELECT FROM turns WHERE (progress->>'lost_attempts')::int > 0") == []


async def test_an_attempt_that_times_out_while_its_worker_lives_is_no_lost_worker(
    deploy, monkeypatch
):
    monkeypatch.setattr(temporal, "BACKSTOP_TIMEOUTS", 1)
    app = await deploy(turns={"attempt_timeout_seconds": 1.5})
    app.sim.script(*[Reply("never", gate=Gate())] * 5, "At last")
    beat = activity.heartbeat
    monkeypatch.setattr(
        activity, "heartbeat", lambda *said: len(app.sim.requests) > 5 and beat(*said)
    )
    assert (await app.run()).output == "At last"
