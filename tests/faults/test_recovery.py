"""Real processes that are killed, frozen and stopped."""

import asyncio
import signal
from datetime import timedelta

import psutil
import pytest

from support.tools import effects
from support.waiting import seen, until
from turngate.activities import reconciler
from turngate.db.queries import reconciling
from turngate.devstack.stack import free_port
from turngate.testing import Call, Gate, Reply, Tokens

QUICK = {"attempt_timeout_seconds": 3}


def is_stopped(process):
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


async def test_a_killed_workers_turn_resumes_and_repeats_only_the_call_in_flight(deploy, tmp_path):
    app = await deploy(worker=False, turns=QUICK)
    await app.workers(2)
    log = tmp_path / "effects"
    app.sim.script(
        Reply(calls=[Call("effect", {"log": str(log)})]),
        Reply("Lost words here", gate=Gate(2)),
        "Found",
    )
    run = await (await app.session("effect")).start("go")
    lost = await seen(run, "text_delta")
    await app.kill(await app.owner(run.turn))
    assert (await seen(run, "output_discarded")).model_call_id == lost.model_call_id
    assert (await run.result()).output == "Found"
    assert (len(app.sim.requests), len(effects(log))) == (3, 1)
    assert app.sim.requests[2].messages == app.sim.requests[1].messages
    record = (await app.usage())[1]
    assert (record.outcome, record.estimated, record.charged_micros) == ("lost", True, 0)
    assert record.cost_micros > 0


async def test_a_worker_frozen_in_mid_stream_changes_only_its_usage_record(deploy):
    app = await deploy(worker=False, turns=QUICK)
    await app.workers(2)
    app.sim.script(Reply("Stale words here", gate=(gate := Gate(1)), usage=Tokens(77, 33)), "Fresh")
    session = await app.session()
    run = await session.start("go")
    await seen(run, "text_delta")
    (frozen := await app.owner(run.turn)).send(signal.SIGSTOP)
    await until(lambda: is_stopped(frozen))
    gate.open()
    turn = await run.result()
    before = (await app.events(session.id), await session.history(), await app.account())
    frozen.send(signal.SIGCONT)
    [correction] = await until(lambda: app.billing("usage_corrected"))
    assert (correction.usage.input_tokens, correction.cost_micros) == (77, 77 + 33 * 5)
    assert correction.model_call_id == (await app.usage())[0].model_call_id
    assert (await app.events(session.id), await session.history(), await app.account()) == before
    assert (await app.turn(turn.id)).output == "Fresh"


async def test_a_superseded_attempt_that_hears_nothing_is_stopped_by_the_fence(app, monkeypatch):
    monkeypatch.setattr("turngate.activities.guard.Guard.doubt", lambda guard: None)
    log = app.folder / "effects"
    app.sim.script(Reply(calls=[Call("effect", {"log": str(log)})], gate=(gate := Gate("calls"))))
    session = await app.session("effect")
    run = await session.start("go")
    await gate.reached()
    await run.cancel()
    before = (await app.events(session.id), await session.history())
    gate.open()
    await app.closed(run.turn)
    assert (await app.events(session.id), await session.history()) == before
    assert [tuple(row) for row in await app.sql("SELECT name FROM refused_writes")] == [("step",)]
    assert not log.exists()


@pytest.mark.parametrize("point", ["claim", "locks", "commit"])
async def test_a_worker_frozen_before_its_claim_with_locks_or_before_a_commit_displaces_nobody(
    deploy, point
):
    app = await deploy(worker=False, turns=QUICK)
    frozen = await app.spawn("worker", module="support.freezing_worker", FREEZE_AT=point)
    app.sim.script(*["Stale"] * (point == "commit"), Reply("Fresh answer", gate=(gate := Gate(1))))
    session = await app.session()
    # A ceiling that lowers the output cap makes admission take its locks before it decides.
    run = await session.start("go", **{"max_cost_micros": 4_000} if point == "locks" else {})
    await until(lambda: is_stopped(frozen))
    await app.start_node("worker")
    await gate.reached()
    generation = (await app.turn(run.turn.id)).execution_generation
    frozen.send(signal.SIGCONT)
    assert await asyncio.to_thread(frozen.stop) == 0
    gate.open()
    turn = await run.result()
    assert (turn.output, turn.execution_generation) == ("Fresh answer", generation)
    assert [item.WhichOneof("kind") for item in await session.history()] == [
        "user_message",
        "model_step",
    ]
    assert [r.outcome for r in await app.usage()] == ["lost"] * (point == "commit") + ["completed"]


async def test_a_turn_that_loses_five_workers_in_a_row_fails_and_its_session_goes_on(deploy):
    app = await deploy(worker=False, turns=QUICK)
    await app.workers(2)
    gates = [Gate() for _ in range(5)]
    app.sim.script(*(Reply("never", gate=gate) for gate in gates))
    session = await app.session()
    run = await session.start("go")
    for gate in gates:
        await gate.reached()
        await app.kill(await app.owner(run.turn))
        if gate is not gates[-1]:
            await app.spawn("worker")
    turn = await run.wait()
    assert (turn.failure.code, turn.failure.retryable) == ("workers_lost", True)
    assert await app.closed(turn) == "FAILED"
    assert (await session.run("again")).output == "You said: again"


async def test_an_accepted_turn_runs_although_its_api_died_without_reaching_temporal(deploy):
    app = await deploy()
    api = await app.spawn("api", TURNGATE_TEMPORAL_ADDRESS=f"127.0.0.1:{free_port()}")
    session = await app.connect(app.client.key, api.address).create_session()
    run = await session.start("go")
    await app.kill(api)
    assert (
        await (await app.client.session(session.id).attach(run.turn.id)).result()
    ).output == "You said: go"


async def test_a_wake_that_temporal_has_taken_is_not_repeated_soon(deploy):
    app = await deploy(worker=False)
    run = await (await app.session()).start("go")
    await reconciling.check_now(app.node.pool, run.turn.id)
    await reconciler.check_workflows(app.node)
    [row] = await app.sql("SELECT check_time - progress_time FROM turns")
    assert row[0] >= timedelta(seconds=20)


async def test_the_reconciler_settles_the_hold_of_a_worker_that_nobody_replaces(deploy):
    app = await deploy(worker=False)
    worker = await app.spawn("worker")
    app.sim.script(Reply("never", gate=(gate := Gate())))
    await (await app.session()).start("go")
    await gate.reached()
    await reconciler.settle_lapsed_holds(app.node, timedelta(seconds=60))
    assert (await app.account()).held_micros > 0
    await app.kill(worker)
    await reconciler.settle_lapsed_holds(app.node, timedelta(0))
    assert (await app.account()).held_micros == 0
    assert [record.outcome for record in await app.usage()] == ["lost"]


async def test_an_attempt_that_keeps_crashing_fails_its_turn_without_telling_temporal_why(
    app, monkeypatch, logs
):
    def broken(*_):
        raise KeyError("a customer's words")

    monkeypatch.setattr("turngate.rules.prompts.build", broken)
    turn = await app.run()
    assert turn.failure.code == "internal_error"
    assert "customer" not in (await app.workflow_history(turn)).to_json()
    logs.clear()
