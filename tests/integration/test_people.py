"""Approvals, questions, caller tools and pauses."""

import asyncio

from support.tools import effects
from support.waiting import refused, seen, until
from turngate.client import pb
from turngate.testing import Call, Gate, Reply

ASK = Call("ask_user", {"question": "Which?", "choices": ["red", "blue"]})
YES = {"approved": True}


def results(app):
    return [message.text for message in app.sim.requests[-1].messages if message.role == "tool"]


async def test_several_actions_park_the_turn_and_are_answered_in_any_order(deploy, tmp_path):
    app = await deploy(tools={"effect": {"policy": "ask"}})
    log = tmp_path / "log"
    big = '{"z": 123456789012345678901234567890, "a": 1}'
    app.sim.script(
        Reply(
            calls=[
                Call("effect", {"log": str(log)}),
                ASK,
                Call("mine", big),
                Call("lookup", {"key": "a"}),
            ]
        ),
        "Done",
    )
    session = await app.session(
        pb.ToolRef(name="effect", policy=pb.TOOL_POLICY_ALLOW),
        "ask_user",
        pb.ToolRef(name="lookup", policy=pb.TOOL_POLICY_ASK),
        caller_tools=[{"name": "mine"}],
    )
    run = await session.start("go")
    actions = {
        a.call.name: a for a in (await app.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
    }
    assert (actions["mine"].call.arguments_json, list(actions["ask_user"].choices)) == (
        big,
        ["red", "blue"],
    )
    assert ((await app.account()).held_micros, effects(log)) == (0, [])
    await app.call(
        "ResolveAction", action_id=actions["lookup"].id, approval={"reason": "Not that."}
    )
    await app.call(
        "ResolveAction", action_id=actions["mine"].id, tool_result={"content": [{"text": "mine"}]}
    )
    await app.call("ResolveAction", action_id=actions["effect"].id, approval=YES)
    resolved = await app.call("ResolveAction", action_id=actions["ask_user"].id, answer="blue")
    assert list(resolved.turn.pending_actions) == []
    assert ((await run.result()).id, len(effects(log))) == (resolved.turn.id, 1)
    assert results(app) == ["done", "blue", "mine", "Error: A person denied this call: Not that."]


async def test_the_first_answer_wins_and_must_be_of_the_right_kind(tenant):
    tenant.sim.script(Reply(calls=[ASK]))
    run = await (await tenant.session("ask_user")).start("go")
    [action] = (await tenant.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
    with refused("INVALID_ARGUMENT", "answer: is required"):
        await tenant.call("ResolveAction", action_id=action.id, approval=YES)
    with refused("INVALID_ARGUMENT", "red, blue"):
        await tenant.call("ResolveAction", action_id=action.id, answer="green")
    answers = ["red", "blue"] * 5
    outcomes = await asyncio.gather(
        *(tenant.call("ResolveAction", action_id=action.id, answer=a) for a in answers),
        return_exceptions=True,
    )
    [winner] = {
        a
        for a, outcome in zip(answers, outcomes, strict=True)
        if not isinstance(outcome, Exception)
    }
    assert [o.code.name for o in outcomes if isinstance(o, Exception)] == ["ALREADY_EXISTS"] * 5
    assert (await run.result()).output == f"You said: {winner}"
    await tenant.call("ResolveAction", action_id=action.id, answer=winner)


async def test_an_answer_that_comes_while_another_tool_runs_is_not_missed(tenant, tmp_path):
    tenant.sim.script(
        Reply(calls=[ASK, Call("effect", {"log": "/dev/null", "wait_for": str(tmp_path / "go")})])
    )
    session = await tenant.client.create_session(tools=["ask_user", "effect"])
    run = await session.start("go")
    while not run.turn.pending_actions:
        await seen(run, "turn_changed")
    await tenant.call("ResolveAction", action_id=run.turn.pending_actions[0].id, answer="red")
    (tmp_path / "go").touch()
    assert ((await run.result()).execution_generation, results(tenant)) == (1, ["red", "done"])


async def test_an_approved_call_does_not_wait_for_a_slower_sibling(deploy):
    app = await deploy(tools={"lookup": {"policy": "ask"}})
    slow = Call("effect", {"log": "/dev/null", "wait_for": "never"})
    app.sim.script(Reply(calls=[slow, Call("lookup", {"key": "a"})]))
    session = await app.client.create_session(
        tools=["effect", "lookup"], on_approval=lambda _: True
    )
    finished = await seen(await session.start("go"), "tool_finished")
    assert finished.result.content[0].text == "value of a"


async def test_an_action_expires_into_a_result_and_a_cancel_closes_it(deploy):
    app = await deploy(turns={"action_seconds": 0.05})
    turn = await app.run(Reply(calls=[ASK]), tools=["ask_user"])
    assert "expired before anyone answered" in turn.output
    [row] = await app.sql("SELECT id FROM actions")
    with refused("FAILED_PRECONDITION", "expired"):
        await app.call("ResolveAction", action_id=row[0], answer="red")
    await app.reload(turns={"action_seconds": None})
    app.sim.script(Reply(calls=[ASK]))
    run = await (await app.session("ask_user")).start("go")
    [action] = (await app.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
    assert action.expire_time.seconds - run.turn.create_time.seconds in range(
        7 * 86400, 7 * 86400 + 180
    )
    assert list((await run.cancel()).pending_actions) == []
    with refused("FAILED_PRECONDITION", "closed"):
        await app.call("ResolveAction", action_id=action.id, answer="red")
    assert await app.closed(run.turn) == "CANCELED"


async def test_a_pause_stops_the_call_and_a_resume_goes_on_with_the_same_turn(tenant):
    tenant.sim.script(Reply("Cut short here", gate=Gate(1)), "Whole")
    run = await (await tenant.session()).start("go")
    await seen(run, "text_delta")
    for _ in range(2):
        paused = (await tenant.call("PauseTurn", turn_id=run.turn.id)).turn
        assert (paused.wait_reason, (await tenant.account()).held_micros) == (
            pb.WAIT_REASON_PAUSED,
            0,
        )
    assert (await seen(run, "output_discarded")).reason == "paused"
    await tenant.call("ResumeTurn", turn_id=run.turn.id)
    assert (await run.result()).output == "Whole"
    with refused("FAILED_PRECONDITION", "completed"):
        await tenant.call("PauseTurn", turn_id=run.turn.id)


async def test_a_paused_turn_takes_answers_but_stays_paused_until_its_deadline(deploy):
    app = await deploy()
    app.sim.script(Reply(calls=[ASK]))
    session = await app.session("ask_user")
    run = await session.start("go")
    [action] = (await app.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
    await app.call("PauseTurn", turn_id=run.turn.id)
    await app.call("ResolveAction", action_id=action.id, answer="red")
    await until(
        lambda: app.sql("SELECT FROM turns WHERE wake = wake_seen AND wait_reason = 'paused'")
    )
    assert len(app.sim.requests) == 1
    app.sim.script(Reply("never", gate=(gate := Gate())))
    await app.call("ResumeTurn", turn_id=run.turn.id)
    await gate.reached()
    await app.reload(turns={"pause_seconds": 0.05})
    await app.call("PauseTurn", turn_id=run.turn.id)
    assert (await run.wait()).failure.code == "pause_expired"
    assert (await session.run("again")).output == "You said: again"
