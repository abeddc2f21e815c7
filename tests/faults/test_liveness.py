"""Noticing a worker that is lost, and never one that is not."""

import asyncio
import json
import signal
from importlib.metadata import version

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from support.in_flight import in_a_tool, leases_pass
from support.pooler import pooled
from support.proxy import PostgresProxy
from support.tools import effects
from support.waiting import seen, until
from turngate.contracts import temporal
from turngate.db.queries import reconciling, workers
from turngate.dispatch.connection import connect
from turngate.testing import Gate, Reply
from turngate.workflows.turn import TurnWorkflow

# No lease or heartbeat runs out within a test, so only the lock can tell of a death.
PATIENT = {"attempt_timeout_seconds": 3600}
QUICK = {"attempt_timeout_seconds": 3}


async def streaming(app):
    app.sim.script(Reply("Lost words here", gate=Gate(1)), "Found")
    await seen(run := await (await app.session()).start("go"), "text_delta")
    return run


async def assert_result_is_kept(app, run):
    (app.folder / "go").touch()
    turn = await run.result()
    [finished] = await app.events(turn.session_id, "tool_finished")
    assert (finished.result.content[0].text, turn.execution_generation) == ("done", 1)
    assert len(effects(app.folder / "effects")) == 1
    assert await app.sql("SELECT id FROM workers WHERE gone_time IS NOT NULL") == []


async def attempts(app, turn):
    """How each attempt ended, as Temporal has it."""
    history = await app.workflow_history(turn)
    results = [event.activity_task_completed_event_attributes.result for event in history.events]
    return [json.loads(result.payloads[0].data)["reason"] for result in results if result.payloads]


@pytest.mark.parametrize("spare", ["is up", "starts later"])
async def test_a_killed_worker_is_noticed_by_its_lock(deploy, spare):
    app = await deploy(worker=False, turns=PATIENT)
    await app.workers(2 if spare == "is up" else 1)
    run = await streaming(app)
    await app.kill(await app.owner(run.turn))
    if spare == "starts later":
        await app.spawn("worker")
    turn = await run.result()
    assert (turn.output, await attempts(app, turn)) == (
        "Found",
        ["its worker was lost", "answered"],
    )


async def test_a_turn_that_is_locked_when_its_worker_is_found_lost_is_not_passed_over(deploy):
    app = await deploy(worker=False, turns=PATIENT)
    await app.workers(2)
    run = await streaming(app)
    await app.sql("UPDATE turns SET check_time = now() + interval '1 day'")
    async with app.node.pool.acquire() as connection:
        await connection.execute("BEGIN; SELECT FROM turns FOR NO KEY UPDATE")
        await app.kill(await app.owner(run.turn))
        await until(lambda: app.sql("SELECT FROM workers WHERE gone_time IS NOT NULL"))
        await connection.execute("ROLLBACK")
    assert (await run.result()).output == "Found"


async def test_a_worker_that_postgres_keeps_waiting_for_half_a_lease_keeps_its_lock(deploy):
    app = await deploy(worker=False, turns={"attempt_timeout_seconds": 30})
    async with PostgresProxy(app.env["TURNGATE_DATABASE_URL"]) as proxy:
        await app.spawn("worker", TURNGATE_DATABASE_URL=proxy.url)
        run = await in_a_tool(app)
        await app.spawn("worker")
        proxy.is_answering.clear()
        # The stall's length is this test's input.
        await asyncio.sleep(16)
        proxy.is_answering.set()
        await assert_result_is_kept(app, run)
        await app.stop_processes()


async def test_a_frozen_workers_polls_are_ended_so_that_they_swallow_no_task(deploy):
    app = await deploy(worker=False, turns=QUICK)
    frozen = await app.spawn("worker")
    run = await streaming(app)
    frozen.send(signal.SIGSTOP)
    await app.spawn("worker")
    turn = await run.result()
    kinds = [event.event_type for event in (await app.workflow_history(turn)).events]
    assert EventType.EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT not in kinds
    assert await attempts(app, turn) == ["its worker was lost", "answered"]


@pytest.mark.parametrize(
    "lacking",
    ["list_workers", "shutdown_worker", "respond_activity_task_completed_by_id"],
)
async def test_a_temporal_that_lacks_a_call_only_makes_recovery_slower(
    deploy, monkeypatch, lacking
):
    async def unimplemented(*_, **__):
        raise RPCError("unknown method", RPCStatusCode.UNIMPLEMENTED, b"")

    app = await deploy(worker=False, turns={"attempt_timeout_seconds": 1.5})
    frozen = await app.spawn("worker")
    run = await streaming(app)
    frozen.send(signal.SIGSTOP)
    service = type(app.node.temporal.workflow_service)
    for call in (lacking, "reset_sticky_task_queue"):
        monkeypatch.setattr(service, call, unimplemented)
    await app.start_node("worker")
    assert (await run.result()).output == "Found"


@pytest.mark.parametrize("has_direct_url", [True, False])
async def test_behind_a_pooler_a_live_worker_is_left_alone_and_a_killed_one_is_not(
    deploy, has_direct_url
):
    app = await deploy(worker=False, turns=QUICK)
    direct = app.env["TURNGATE_DATABASE_URL"]
    with pooled(direct) as url:
        env = {"TURNGATE_DATABASE_URL": url, "TURNGATE_DATABASE_STATEMENT_CACHE": "0"}
        env |= {"TURNGATE_DATABASE_DIRECT_URL": direct} if has_direct_url else {}
        await asyncio.gather(*(app.spawn("worker", **env) for _ in range(2)))
        run = await in_a_tool(app)
        await leases_pass(app, 1)
        await assert_result_is_kept(app, run)
        run = await streaming(app)
        await app.kill(await app.owner(run.turn))
        assert (await run.result()).output == "Found"
        [spare] = [process for process in app.processes if process.is_running]
        sign = "its lock is free" if has_direct_url else "its lease has run out"
        assert sign in spare.log.read_text()
        await app.kill(spare)


@pytest.mark.parametrize("trouble", ["restarts", "drops every connection", "freezes"])
async def test_no_worker_is_lost_when_postgres(deploy_alone, trouble):
    app = await deploy_alone(worker=False, turns=QUICK)
    await app.workers(2)
    run = await in_a_tool(app)
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    if trouble == "drops every connection":
        await app.sql(f"SELECT pg_terminate_backend(pid) {others}")
    elif trouble == "freezes":
        # The outage's length is this test's input.
        await app.sql(
            "DO $$ BEGIN LOCK workers IN EXCLUSIVE MODE; PERFORM pg_sleep(5); END $$",
        )
    else:
        await asyncio.to_thread(app.stack.postgres.stop, signal.SIGQUIT)
        await asyncio.sleep(4)
        await asyncio.to_thread(app.stack.postgres.start)
    await leases_pass(app, 1.5)
    await assert_result_is_kept(app, run)


async def test_a_worker_that_has_just_reconnected_gives_its_peers_time_to_do_so(deploy):
    app = await deploy(worker=False, turns=PATIENT)
    await app.workers(2)
    run = await in_a_tool(app)
    (slow := await app.owner(run.turn)).send(signal.SIGSTOP)
    [[dropped]] = await app.sql("SELECT now()")
    await app.sql(
        """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_database d ON d.oid = database
           WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND datname = current_database()"""
    )
    long_back = "SELECT FROM workers WHERE lock_time BETWEEN $1 AND now() - interval '2 seconds'"
    await until(lambda: app.sql(long_back, dropped))
    slow.send(signal.SIGCONT)
    await assert_result_is_kept(app, run)


async def test_a_tools_result_is_kept_while_temporal_is_away_for_five_attempt_timeouts(
    deploy_alone,
):
    app = await deploy_alone(worker=False, turns=QUICK)
    await app.workers(2)
    run = await in_a_tool(app)
    await asyncio.to_thread(app.stack.temporal.stop, signal.SIGKILL)
    await leases_pass(app, 5)
    await asyncio.to_thread(app.stack.temporal.start)
    await leases_pass(app, 1)
    await assert_result_is_kept(app, run)


async def test_an_attempt_that_never_reached_its_worker_is_made_again(deploy, monkeypatch):
    monkeypatch.setattr(temporal, "BACKSTOP_TIMEOUTS", 3600)
    app = await deploy(worker=False, turns={"attempt_timeout_seconds": 1.5})
    client, runner = await connect(app.settings), UnsandboxedWorkflowRunner()
    run = await (await app.session()).start("go")
    poll = PollActivityTaskQueueRequest(
        namespace=client.namespace, task_queue={"name": app.name}, identity="deaf"
    )
    async with Worker(
        client, task_queue=app.name, workflows=[TurnWorkflow], workflow_runner=runner
    ):
        assert (await client.workflow_service.poll_activity_task_queue(poll)).task_token
    await app.start_node("worker")

    async def has_ended():
        await reconciling.check_now(app.node.pool, run.turn.id)
        return (await app.turn(run.turn.id)).output

    assert await until(has_ended) == "You said: go"
    assert await attempts(app, run.turn) == ["its worker did not report", "answered"]


async def test_a_worker_that_is_seen_again_is_not_declared_gone(app):
    [[worker_id, seen_time]] = await app.sql("SELECT id, seen_time FROM workers")
    await app.sql("UPDATE workers SET seen_time = seen_time + interval '1 second'")
    assert not await workers.declare_gone(app.node.pool, worker_id, seen_time)


async def test_turngate_workers_lists_the_live_ones_with_their_version_and_load(deploy):
    async def listed():
        status, out, _ = await app.cli("workers", "--format", "json")
        assert status == 0
        return {int(row.pop("id").partition("@")[0]): row for row in json.loads(out)}

    app = await deploy(worker=False, turns=PATIENT | {"drain_seconds": None})
    await app.workers(3)
    busy = await app.owner((await in_a_tool(app)).turn)
    stopped, killed = (process for process in app.processes if process is not busy)
    found = await listed()
    assert {pid: row["attempts"] for pid, row in found.items()} == {
        busy.pid: 1,
        stopped.pid: 0,
        killed.pid: 0,
    }
    assert {(row["version"], row["state"]) for row in found.values()} == {
        (version("turngate"), "ready")
    }
    await asyncio.gather(asyncio.to_thread(stopped.stop), app.kill(killed))
    busy.send(signal.SIGTERM)

    async def states():
        return {pid: row["state"] for pid, row in (await listed()).items()} == {
            busy.pid: "draining"
        }

    await until(states)
