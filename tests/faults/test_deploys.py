"""Processes that are told to stop, as a deploy tells them."""

import asyncio
import signal

from support.deployment import clean_environ
from support.in_flight import in_a_tool, leases_pass
from support.steady_load import SteadyLoad
from support.tools import effects
from support.waiting import until
from turngate.activities.sweep import Sweep
from turngate.client import AsyncClient
from turngate.contracts import temporal
from turngate.testing import Call, DevServer, Gate, Reply, Simulator

# The other tests stop their workers at once.
DEFAULT_DRAIN = {"drain_seconds": None}


async def draining(worker):
    worker.send(signal.SIGTERM)
    await until(lambda: "draining" in worker.log.read_text())


async def exit_status(worker):
    await until(lambda: not worker.is_running)
    return worker.stop()


async def tool_results(app, run):
    finished = await app.events(run.turn.session_id, "tool_finished")
    return [event.result.content[0].text for event in finished]


async def test_three_rolling_deploys_retract_nothing_and_fail_no_call(deploy):
    app = await deploy(worker=False, turns=DEFAULT_DRAIN)
    load = await SteadyLoad().start(app)
    for process in load.processes * 3:
        assert await asyncio.to_thread(process.stop) == 0
        await asyncio.to_thread(process.start)
    done = await load.finish()
    assert len(set(done)) == len(done) == len(load.turns)
    assert {record.outcome for record in await app.usage()} == {"completed"}
    for turn in load.turns:
        events = await app.events(turn.session_id)
        assert not any(event.HasField("output_discarded") for event in events)
        assert not any(event.tool_finished.result.is_error for event in events)
    assert len(app.sim.requests) == 2 * len(load.turns)


async def test_a_stopping_worker_waits_for_its_tool_and_leaves_the_next_to_another(deploy):
    turns = DEFAULT_DRAIN | {"attempt_timeout_seconds": 3, "parallel_tools": 1}
    app = await deploy(worker=False, turns=turns)
    worker, log = await app.spawn("worker"), app.folder / "effects"
    run = await in_a_tool(app, Call("effect", {"log": str(log), "label": "later"}))
    await draining(worker)
    await leases_pass(app, 2)
    (app.folder / "go").touch()
    assert (await exit_status(worker), len(effects(log))) == (0, 1)
    await app.start_node("worker")
    assert (await run.result()).output == "Done"
    assert await tool_results(app, run) == ["done", "done later"]


async def test_a_second_signal_cuts_the_wait_short(deploy):
    app = await deploy(worker=False, turns=DEFAULT_DRAIN)
    worker = await app.spawn("worker")
    run = await in_a_tool(app)
    await draining(worker)
    worker.send(signal.SIGINT)
    assert await exit_status(worker) == 0
    await app.start_node("worker")
    assert (await run.result()).output == "Done"
    [result] = await tool_results(app, run)
    assert ("unknown" in result, len(effects(app.folder / "effects"))) == (True, 1)


async def test_a_stopping_worker_waits_for_a_title_that_outlasts_its_turn(deploy):
    app = await deploy(worker=False, turns=DEFAULT_DRAIN)
    worker, gate = await app.spawn("worker"), Gate()
    title, answer = Reply("A long trip", gate=gate, delay=0.7), Reply("An answer", delay=0.02)
    app.sim.respond = lambda request: title if "title" in request.instructions else answer
    session = await app.client.create_session(generate_title=True)
    await session.run("Plan my trip")
    await gate.reached()
    await draining(worker)
    gate.open()
    assert await exit_status(worker) == 0
    assert (await session.get()).title == "A long trip"


async def test_a_stopping_worker_leaves_a_sweep_to_another(deploy, monkeypatch):
    app, sweeps = await deploy(worker=False, turns=DEFAULT_DRAIN), []

    async def endless_at_first(sweep):
        sweeps.append(sweep)
        if len(sweeps) == 1:
            await asyncio.Event().wait()

    monkeypatch.setattr(Sweep, "enforce_retention", endless_at_first)
    async with app.node_for("worker"):
        workflow = await app.node.temporal.start_workflow(
            temporal.SWEEP_WORKFLOW, id=app.name, task_queue=app.name
        )
        await until(lambda: sweeps)
    await app.start_node("worker")
    await workflow.result()
    assert len(sweeps) == 2


async def test_sigterm_handovers_do_not_count_as_lost_workers(deploy):
    app = await deploy(worker=False)
    gates = [Gate() for _ in range(6)]
    app.sim.script(*(Reply("never", gate=gate) for gate in gates), "At last")
    run = await (await app.session()).start("go")
    for gate in gates:
        async with app.node_for("worker"):
            await gate.reached()
    await app.start_node("worker")
    assert (await run.result()).output == "At last"
    assert {d.reason for d in await app.events(run.turn.session_id, "output_discarded")} == {
        "handover"
    }


async def test_draining_lets_the_call_in_flight_finish_and_then_hands_over(deploy):
    app = await deploy(worker=False, turns={"drain_seconds": 60})
    worker = await app.spawn("worker")
    app.sim.script(
        Reply("Kept words", [Call("lookup", {"key": "a"})], gate=(gate := Gate(1))), "Done"
    )
    run = await (await app.session("lookup")).start("go")
    await gate.reached()
    worker.send(signal.SIGTERM)
    await until(lambda: "draining" in worker.log.read_text())
    gate.open()
    await until(lambda: not worker.is_running)
    assert worker.stop() == 0
    await app.start_node("worker")
    assert (await run.result()).output == "Done"
    assert [record.outcome for record in await app.usage()] == ["completed"] * 2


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


async def test_turngate_dev_does_not_wait_for_a_call_that_never_ends(tmp_path):
    with Simulator() as sim:
        (config := tmp_path / "turngate.toml").write_text(sim.config("openai-chat"))
        sim.script(Reply("Endless talk", gate=(gate := Gate(1))))
        server = DevServer(tmp_path / "data", config, environ=clean_environ())
        await asyncio.to_thread(server.__enter__)
        try:
            async with AsyncClient(server.address, server.api_key) as client:
                await (await client.create_session()).start("go")
            await gate.reached()
        finally:
            await asyncio.to_thread(server.__exit__)
    # One that had to be killed would have left this behind.
    assert not (tmp_path / "data" / "env").exists()
