"""What an SRE sees and does in Temporal. Every history here is replayed, and so are recorded ones."""

import json
import socket
import uuid
from pathlib import Path

import pytest
from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError, WorkflowHistory
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer

from support.waiting import seen, until
from turngate.client import pb
from turngate.contracts import temporal
from turngate.contracts.errors import Outage, SetupError
from turngate.dispatch import connection
from turngate.server.worker_role import WORKFLOWS
from turngate.testing import Call, Fault, Gate, Reply
from turngate.turns import claims

HISTORIES = Path(__file__).parents[1] / "histories"
ASK = Reply("A private remark.", [Call("ask_user", {"question": "A private question?"})])


@pytest.fixture
def replay(request):
    async def check(name, handle):
        history = await handle.fetch_history()
        await Replayer(workflows=WORKFLOWS).replay_workflow(history)
        payloads = b"".join(event.SerializeToString() for event in history.events)
        assert b"private" not in payloads and b".py" not in payloads
        path = HISTORIES / f"{name}.json"
        if request.config.getoption("record_histories") and not path.exists():
            anonymous = history.to_json().replace(f"@{socket.gethostname()}", "@host")
            path.write_text(json.dumps(json.loads(anonymous), separators=(",", ":")) + "\n")
        assert path.exists(), "record it with --record-histories"

    return check


@pytest.mark.parametrize("path", sorted(HISTORIES.glob("*.json")), ids=lambda path: path.stem)
async def test_a_recorded_history_still_replays(path):
    await Replayer(workflows=WORKFLOWS).replay_workflow(
        WorkflowHistory.from_json("id", path.read_text())
    )


async def details(app, turn):
    return (
        await app.workflow(turn).query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    ).current_details


async def asking(app):
    app.sim.script(ASK)
    run = await (await app.session("ask_user", instructions="private orders")).start(
        "private input"
    )
    return run, (await app.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions[0]


async def test_a_plain_turns_history_is_the_same_size_for_any_number_of_steps(app, replay):
    step = Reply(calls=[Call("lookup", {"key": "private"})])
    turns = [await app.run(*[step] * steps, "private", tools=["lookup"]) for steps in (2, 60)]
    assert len({len((await app.workflow_history(turn)).events) for turn in turns}) == 1
    await replay("completed", app.workflow(turns[0]))


async def test_a_waiting_turn_is_found_by_its_attributes_and_says_why_it_waits(app, replay):
    run, action = await asking(app)
    query = (
        f"TurngateAccount = 'acme' AND TurngateSession = '{run.turn.session_id}' AND TurngateModel = 'sim'"
        f" AND TurngateRootTurn = '{run.turn.id}' AND TurngateWaitReason = 'action'"
    )

    async def found():
        return (await app.node.temporal.count_workflows(query)).count

    await until(found)
    assert (await details(app, run.turn)).startswith("**Waiting** on action (1 action pending).")
    await app.call("ResolveAction", action_id=action.id, answer="private answer")
    assert await app.closed(run.turn) == "COMPLETED"
    assert "TurngateWaitReason" not in [
        a.key.name for a in (await app.workflow(run.turn).describe()).typed_search_attributes
    ]
    await replay("woken", app.workflow(run.turn))


async def test_a_failed_turn_is_a_failed_workflow_that_lists_its_attempts(app, replay):
    turn = await app.run(Fault("overloaded"), Fault("invalid"))
    with pytest.raises(WorkflowFailureError) as caught:
        await app.workflow(turn).result()
    assert caught.value.cause.type == "provider_rejected"
    assert (await details(app, turn)).splitlines()[2:] == [
        "- Attempt 1: waiting on retry (provider failure 1: overloaded)",
        "- Attempt 2: failed (provider_rejected)",
    ]
    await replay("retried_and_failed", app.workflow(turn))


async def test_outages_crashes_and_timeouts_lead_to_another_attempt(
    deploy, monkeypatch, logs, replay
):
    monkeypatch.setattr(temporal, "BACKSTOP_TIMEOUTS", 1)
    app = await deploy(turns={"attempt_timeout_seconds": 2})
    claim, beat = claims.claim, activity.heartbeat
    troubles = [Outage(), ValueError("private"), None]

    def troubled(*arguments):
        if troubles and (error := troubles.pop(0)):
            raise error
        return claim(*arguments)

    monkeypatch.setattr(claims, "claim", troubled)
    monkeypatch.setattr(
        activity, "heartbeat", lambda *said: len(app.sim.requests) > 1 and beat(*said)
    )
    turn = await app.run(Reply("never", gate=Gate()), "Done")
    assert await app.closed(turn) == "COMPLETED"
    shown = await details(app, turn)
    assert [
        text in shown
        for text in ("Postgres is unavailable", "crashed with ValueError", "went silent")
    ] == [True] * 3
    await replay("recovered", app.workflow(turn))
    logs.clear()


@pytest.mark.parametrize("by", ["api", "ui"])
@pytest.mark.parametrize("state", ["running", "waiting"])
async def test_a_cancel_from_either_side_cancels_turn_and_workflow(app, replay, by, state):
    if state == "waiting":
        run, _ = await asking(app)
    else:
        app.sim.script(Reply("private words", gate=Gate(1)))
        await seen(run := await (await app.session()).start("go"), "text_delta")
    await (run.cancel("private reason") if by == "api" else app.workflow(run.turn).cancel())
    assert ((await run.wait()).state, await app.closed(run.turn)) == (
        pb.TURN_STATE_CANCELLED,
        "CANCELED",
    )
    await app.client.session(run.turn.session_id).run("next")
    await replay(f"cancelled_by_{by}_while_{state}", app.workflow(run.turn))


@pytest.mark.parametrize("state", ["running", "waiting"])
async def test_terminate_cancels_the_turn_and_frees_its_session(deploy, state):
    app = await deploy(turns={"attempt_timeout_seconds": 4})
    if state == "waiting":
        run, _ = await asking(app)
    else:
        app.sim.script(Reply("some words", gate=Gate(1)))
        await seen(run := await (await app.session()).start("go"), "text_delta")
    await app.workflow(run.turn).terminate()
    assert (await app.client.session(run.turn.session_id).run("next")).output == "You said: next"
    assert ((await run.wait()).cancel_reason, (await app.account()).held_micros) == (
        "its workflow was terminated",
        0,
    )


async def test_reset_goes_on_with_the_same_turn_and_repeats_nothing(app):
    async def reset():
        history = await app.workflow(run.turn).fetch_history()
        first = next(
            e
            for e in history.events
            if e.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
        )
        request = ResetWorkflowExecutionRequest(
            namespace=app.node.temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=run.turn.workflow_id),
            workflow_task_finish_event_id=first.event_id,
            request_id=str(uuid.uuid4()),
        )
        await app.node.temporal.workflow_service.reset_workflow_execution(request)

    run, action = await asking(app)
    await reset()
    await app.call("ResolveAction", action_id=action.id, answer="yes")
    turn = await run.result()
    await app.closed(turn)
    await reset()
    assert (await app.closed(turn), await app.turn(turn.id), len(app.sim.requests)) == (
        "COMPLETED",
        turn,
        2,
    )


async def test_a_turn_that_waits_very_often_continues_as_new(app, replay):
    turn = await app.run(
        *[Reply(calls=[Call("sleep", {"seconds": 0.03})])] * 52, "Rested", tools=["sleep"]
    )
    started = (
        (await app.workflow_history(turn)).events[0].workflow_execution_started_event_attributes
    )
    assert (turn.output, bool(started.continued_execution_run_id)) == ("Rested", True)
    await replay(
        "continued_as_new",
        app.node.temporal.get_workflow_handle(
            turn.workflow_id, run_id=started.continued_execution_run_id
        ),
    )


async def test_the_sweep_replays(app, replay):
    handle = await app.node.temporal.start_workflow("Sweep", id=app.name, task_queue=app.name)
    await handle.result()
    await replay("sweep", handle)


async def test_search_attributes_can_be_used_as_soon_as_migrate_has_added_them(app, monkeypatch):
    extra = SearchAttributeKey.for_keyword("TurngateAdded")
    monkeypatch.setattr(connection, "SEARCH_ATTRIBUTES", [*connection.SEARCH_ATTRIBUTES, extra])
    await connection.register(app.node.temporal, app.name)
    assert await connection.missing_attributes(app.node.temporal) == []


async def test_migrate_says_exactly_what_to_register_where_it_lacks_the_right(app, monkeypatch):
    async def denied(*_, **__):
        raise RPCError("no", RPCStatusCode.PERMISSION_DENIED, b"")

    extra = SearchAttributeKey.for_keyword("TurngateMissing")
    monkeypatch.setattr(connection, "SEARCH_ATTRIBUTES", [*connection.SEARCH_ATTRIBUTES, extra])
    monkeypatch.setattr(app.node.temporal.operator_service, "add_search_attributes", denied)
    monkeypatch.setattr(app.node.temporal, "create_schedule", denied)
    with pytest.raises(SetupError) as caught:
        await connection.register(app.node.temporal, "queue")
    assert "search-attribute create --name TurngateMissing --type Keyword --namespace" in str(
        caught.value
    )
    assert "schedule create --schedule-id queue-sweep" in str(caught.value)
