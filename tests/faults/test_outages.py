"""Restarts, outages and drains that do not finish."""

import asyncio
import signal

from temporalio import activity

from support.tools import effects
from support.waiting import until
from turngate.client import pb
from turngate.devstack.stack import answers
from turngate.testing import Call, Gate, Reply


class SteadyLoad:
    """Two API processes and three workers, which run turns with a side effect until told to stop."""

    async def start(self, app):
        self.app, self.turns, self.is_over = app, [], False
        self.processes = await asyncio.gather(
            *(app.spawn(role) for role in ["api"] * 2 + ["worker"] * 3)
        )
        both = f"ipv4:{self.processes[0].address},{self.processes[1].address}"
        client = app.connect(app.client.key, both, retry_seconds=300)
        effect = Call("effect", {"log": str(app.folder / "effects")})
        app.sim.respond = lambda r: Reply("a b c d", [effect] * (r.last.role == "user"), delay=0.1)
        self.lanes = asyncio.gather(*(self._lane(client) for _ in range(6)))
        await self.progress()
        return self

    async def _lane(self, client):
        while not self.is_over:
            self.turns.append(
                await (await (await client.create_session(tools=["effect"])).start("go")).wait()
            )

    async def progress(self):
        goal = len(self.turns) + 6
        await until(lambda: len(self.turns) >= goal or self.lanes.done())

    async def finish(self):
        await self.progress()
        self.is_over = True
        await self.lanes
        assert {turn.stop_reason for turn in self.turns} == {pb.STOP_REASON_ANSWERED}
        return effects(self.app.folder / "effects")


async def test_a_rolling_restart_of_every_process_fails_no_turn_and_repeats_no_call(deploy):
    app = await deploy(worker=False, turns={"drain_seconds": 25})
    load = await SteadyLoad().start(app)
    for process in load.processes:
        assert await asyncio.to_thread(process.stop) == 0
        await asyncio.to_thread(process.start)
    done = await load.finish()
    assert len(set(done)) == len(done) == len(load.turns)
    assert {record.outcome for record in await app.usage()} == {"completed"}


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
    app = await deploy(turns={"attempt_timeout_seconds": 1.5})
    app.sim.script(*[Reply("never", gate=Gate())] * 5, "At last")
    beat = activity.heartbeat
    monkeypatch.setattr(
        activity, "heartbeat", lambda *said: len(app.sim.requests) > 5 and beat(*said)
    )
    assert (await app.run()).output == "At last"


async def test_a_drain_that_cannot_finish_is_given_up_and_its_turn_goes_on(deploy):
    tools = {"stubborn": {"function": "support.tools:stubborn"}}
    app = await deploy(worker=False, tools=tools, turns={"attempt_timeout_seconds": 4})
    worker, began = await app.spawn("worker"), app.folder / "began"
    app.sim.script(Reply(calls=[Call("stubborn", {"log": str(began)})]), "Done")
    run = await (await app.session("stubborn")).start("go")
    await until(began.exists)
    assert await asyncio.to_thread(worker.stop, signal.SIGTERM, 120) == 1
    assert "the drain did not end in time" in worker.log.read_text()
    await app.start_node("worker")
    assert (await run.result()).output == "Done"
