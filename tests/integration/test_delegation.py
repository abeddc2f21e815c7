"""Sub-agents."""

import pytest

from support.tools import effects
from support.waiting import refused, seen, until
from turngate.client import pb
from turngate.testing import Call, Fault, Gate, Reply, Tokens


def sub(name, **agent):
    return {
        "name": name,
        "description": f"Does {name} things.",
        "agent": {"instructions": name, **agent},
    }


def delegate(agent, task="the task", **more):
    return Call("delegate", {"agent": agent, "task": task, **more})


def play(app, **scripts):
    """A script for each agent, known by its instructions. A last entry goes on for ever."""

    def respond(request):
        script = scripts[request.instructions or "root"]
        return script.pop(0) if len(script) > 1 else script[0]

    app.sim.respond = respond


async def replies(app, session_id):
    return [
        (f.result.content[0].text, f.result.is_error)
        for f in await app.events(session_id, "tool_finished")
    ]


async def children(app, session_id):
    return [await app.turn(each.turn_id) for each in await app.events(session_id, "delegated")]


async def test_delegates_run_in_parallel_as_workflows_while_the_parent_holds_no_worker(app):
    gates = [Gate(), Gate()]
    play(
        app,
        root=[Reply(calls=[delegate("a"), delegate("b")]), "Done"],
        a=[Reply("From a", reasoning="Private.", gate=gates[0])],
        b=[Reply("From b", gate=gates[1])],
    )
    session = await app.client.create_session(
        agent=pb.Agent(sub_agents=[sub("a"), sub("b")]), workspace="team"
    )
    run = await session.start("go", user="ada")
    for gate in gates:
        await gate.reached()
    await app.waiting(run, pb.WAIT_REASON_DELEGATE)
    await until(lambda: app.has_no_activity(run.turn))
    for gate in reversed(gates):
        gate.open()
    turn = await run.result()
    assert [m.text for m in app.sim.requests[-1].messages[-2:]] == ["From a", "From b"]
    records = await app.usage()
    assert {(r.user, r.workspace, r.root_turn_id) for r in records} == {("ada", "team", turn.id)}
    assert (
        sum(r.charged_micros for r in records)
        == turn.charged_micros
        == (await session.get()).charged_micros
    )

    async def found_in_temporal():
        query = f"TurngateRootTurn = '{turn.id}'"
        return len([workflow async for workflow in app.node.temporal.list_workflows(query)]) == 3

    await until(found_in_temporal)
    assert [listed.id for listed in (await app.call("ListSessions")).sessions] == [session.id]
    with refused("FAILED_PRECONDITION", "delegate"):
        await app.client.session((await children(app, session.id))[0].session_id).start("mine now")


@pytest.mark.parametrize(
    ("script", "reply", "is_error"),
    [
        (
            [Reply("Early.", [Call("lookup", {"key": "a"})]), Reply(reasoning="Hm."), "Late."],
            "Late.",
            False,
        ),
        (
            [Reply("Early.", [Call("lookup", {"key": "a"})]), Reply(reasoning="Hm.")],
            "(empty_answer). Its last text follows.]\nEarly.",
            False,
        ),
        ([Reply("Cut o", finish="length")], "(truncated). Its last text follows.]\nCut o", False),
        ([Fault("invalid")], "The request was refused.", True),
    ],
)
async def test_the_reply_is_the_final_answer_a_flagged_fallback_or_an_error(
    app, script, reply, is_error
):
    play(app, root=[Reply(calls=[delegate("a")]), "Done"], a=list(script))
    turn = await app.run(sub_agents=[sub("a", tools=[{"name": "lookup"}])])
    [(text, was_error)] = await replies(app, turn.session_id)
    assert (text.endswith(reply), was_error, turn.output) == (True, is_error, "Done")


async def test_a_reply_that_comes_while_the_parent_is_still_working_is_not_missed(app, tmp_path):
    slow = Call("effect", {"log": "/dev/null", "wait_for": str(tmp_path / "go")})
    play(app, root=[Reply(calls=[delegate("a"), slow]), "Done"], a=["Quick"])
    session = await app.session("effect", sub_agents=[sub("a")])
    run = await session.start("go")
    await until(lambda: replies(app, session.id))
    (tmp_path / "go").touch()
    assert (await run.result()).execution_generation == 1
    assert [m.text for m in app.sim.requests[-1].messages[-2:]] == ["Quick", "done"]


async def test_cancel_and_pause_reach_the_whole_tree_and_a_childs_cancel_is_an_error_result(app):
    gates = [Gate(), Gate()]
    play(
        app,
        root=[Reply(calls=[delegate("a", name="x"), delegate("a", name="x")])],
        a=[Reply(calls=[delegate("b")])],
        b=[Reply("x", gate=g) for g in gates],
    )
    session = await app.session(sub_agents=[sub("a", sub_agents=[sub("b")])])
    run = await session.start("go")
    await gates[0].reached()
    await app.call("PauseTurn", turn_id=run.turn.id)
    states = await app.sql("SELECT state, wait_reason FROM turns ORDER BY 1")
    assert [tuple(row) for row in states] == [("queued", None), *[("waiting", "paused")] * 3]
    await app.call("ResumeTurn", turn_id=run.turn.id)
    await gates[1].reached()
    await app.call(
        "CancelTurn", turn_id=(await children(app, session.id))[1].id, reason="not needed"
    )
    assert await replies(app, session.id) == [("The delegate was cancelled: not needed", True)]
    await run.cancel()
    assert [row[0] for row in await app.sql("SELECT state FROM turns")] == ["cancelled"] * 4
    await until(lambda: app.sql("SELECT FROM sessions HAVING count(active_turn_id) = 0"))


async def test_a_delegate_that_leaves_the_queue_under_a_paused_parent_is_paused(app):
    twice = Reply(calls=[delegate("a", name="x")] * 2)
    play(app, root=[twice, "Done"], a=[Reply("never", gate=(gate := Gate())), "Second"])
    session = await app.session(sub_agents=[sub("a")])
    run = await session.start("go")
    await gate.reached()
    await app.waiting(run, pb.WAIT_REASON_DELEGATE)
    await app.call("PauseTurn", turn_id=run.turn.id)
    first, second = await children(app, session.id)
    await app.call("CancelTurn", turn_id=first.id)
    await app.waiting(
        await app.client.session(second.session_id).attach(second.id), pb.WAIT_REASON_PAUSED
    )
    await app.call("ResumeTurn", turn_id=run.turn.id)
    await run.result()
    assert (await replies(app, session.id))[1] == ("Second", False)


async def test_fan_out_is_bounded_and_children_spend_the_roots_ceiling(app):
    play(
        app,
        root=[Reply(calls=[delegate("a")] * 17, usage=Tokens()), "Done"],
        a=[Reply("ok", usage=Tokens(0, 900), gate=(gate := Gate()))],
    )
    session = await app.session(sub_agents=[sub("a")])
    run = await session.start("go", max_cost_micros=20_000)
    await app.waiting(run, pb.WAIT_REASON_DELEGATE)
    gate.open()
    await until(app.all_ended_or_short)
    assert 13_500 <= (await app.turn(run.turn.id)).charged_micros <= 20_000
    assert ("At most 16 delegates can work for you at once.", True) in await replies(
        app, session.id
    )


async def test_three_levels_with_an_ask_back_and_an_approval_survive_worker_kills(deploy, tmp_path):
    app = await deploy(
        worker=False, turns={"attempt_timeout_seconds": 3}, tools={"effect": {"policy": "ask"}}
    )
    await app.workers(3)
    log, gates = tmp_path / "log", [Gate(), Gate()]
    play(
        app,
        root=[
            Reply(calls=[delegate("lead", name="pat")]),
            Reply(calls=[delegate("lead", "The blue one", name="pat")]),
            "Done",
        ],
        lead=[
            Reply(calls=[Call("ask_parent", {"question": "Which one?"})]),
            Reply(calls=[delegate("hand")]),
            Reply("lost", gate=gates[1]),
            "Led",
        ],
        hand=[
            Reply("lost", gate=gates[0]),
            Reply(calls=[Call("effect", {"log": str(log)})]),
            "Handled",
        ],
    )
    session = await app.session(
        sub_agents=[sub("lead", sub_agents=[sub("hand", tools=[{"name": "effect"}])])]
    )
    run = await session.start("go")

    async def kill_the_caller(gate):
        await gate.reached()
        [row] = await app.sql("SELECT turn_id FROM model_calls WHERE settle_time IS NULL")
        await app.kill(await app.owner(pb.Turn(id=row[0])))

    await kill_the_caller(gates[0])
    while not run.turn.pending_actions:
        await seen(run, "turn_changed")
    [action] = run.turn.pending_actions
    assert (action.kind, action.turn_id != run.turn.id) == (pb.ACTION_KIND_APPROVAL, True)
    await app.call("ResolveAction", action_id=action.id, approval={"approved": True})
    await kill_the_caller(gates[1])
    turn = await run.result()
    asked, answered = await children(app, session.id)
    [hand] = await children(app, answered.session_id)
    assert (asked.stop_reason, asked.session_id) == (
        pb.STOP_REASON_AWAITING_INPUT,
        answered.session_id,
    )
    assert [text.rpartition("\n")[2] for text, _ in await replies(app, session.id)] == [
        "Which one?",
        "Led",
    ]
    assert ((await replies(app, answered.session_id))[1:], len(effects(log))) == (
        [("Handled", False)],
        1,
    )
    records = await app.usage()
    own = {
        t.id: sum(r.charged_micros for r in records if r.turn_id == t.id)
        for t in (turn, asked, answered, hand)
    }
    assert (turn.charged_micros, answered.charged_micros) == (
        sum(own.values()),
        own[answered.id] + own[hand.id],
    )
