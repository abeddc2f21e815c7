"""Input that joins a running turn, and turns that wait."""

import asyncio
import random
from dataclasses import replace

from support.waiting import seen, until
from turngate.client import pb
from turngate.rules.steps import NUDGE
from turngate.testing import Call, Gate, Reply

STEER = {"if_busy": pb.IF_BUSY_STEER}
NOW = STEER | {"priority": pb.INPUT_PRIORITY_NOW}
LATER = STEER | {"priority": pb.INPUT_PRIORITY_LATER}
LOOKUP = [Call("lookup", {"key": "a"})]


def said(request):
    return [message.text for message in request.messages]


async def held(app, reply, *tools):
    """A session whose first model call waits at a gate."""
    app.sim.script(replace(reply, gate=(gate := Gate(1))))
    session = await app.session(*tools)
    run = await session.start("go")
    await gate.reached()
    return session, run, gate


async def test_steering_joins_after_the_tool_batch_as_messages_of_their_own(tenant):
    session, run, gate = await held(tenant, Reply("Looking", LOOKUP), "lookup")
    steered = [await session.start(f"from {user}", user=user, **STEER) for user in ("ada", "bob")]
    gate.open()
    assert {each.turn.id for each in steered} == {(await run.result()).id}
    assert said(tenant.sim.requests[1]) == ["go", "Looking", "value of a", "from ada", "from bob"]
    taken = (await tenant.events(session.id, "input_taken"))[1:]
    assert [(t.input_id, t.user) for t in taken] == [
        (steered[0].input_id, "ada"),
        (steered[1].input_id, "bob"),
    ]
    assert {record.user for record in await tenant.usage()} == {""}


async def test_an_answer_with_steering_pending_is_committed_and_the_turn_goes_on(tenant):
    session, run, gate = await held(tenant, Reply("First answer"))
    await session.start("and this", **STEER)
    gate.open()
    assert (await run.result()).output == "You said: and this"
    assert said(tenant.sim.requests[1]) == ["go", "First answer", "and this"]


async def test_now_cuts_the_model_call(tenant):
    session, run, _ = await held(tenant, Reply("Wrong direction"))
    await seen(run, "text_delta")
    await session.start("stop", **NOW)
    assert (await run.result()).output == "You said: stop"
    await until(lambda: tenant.sim.requests[0].is_over)
    assert said(tenant.sim.requests[1]) == ["go", "Wrong ", "stop"]
    assert [record.outcome for record in await tenant.usage()] == ["cut", "completed"]


async def test_later_starts_the_next_turn_unless_the_turn_sleeps(tenant):
    session, run, gate = await held(tenant, Reply("Looking", LOOKUP), "lookup")
    await session.start("by the way", user="cron", **LATER)
    gate.open()
    assert (await run.result()).output == "You said: value of a"
    following = (await tenant.call("ListTurns", session_id=session.id)).turns[1]
    assert ((await (await session.attach(following.id)).result()).output, following.user) == (
        "You said: by the way",
        "cron",
    )
    session, run, gate = await held(
        tenant, Reply("Napping", [Call("sleep", {"seconds": 0.05})]), "sleep"
    )
    await session.start("by the way", **LATER)
    gate.open()
    await run.result()
    assert said(tenant.sim.requests[-1])[-2:] == ["Slept.", "by the way"]


async def test_after_a_cancel_untaken_input_is_the_next_turn(tenant):
    session, run, _ = await held(tenant, Reply("Slow answer"))
    for text in ("one", "two"):
        await session.start(text, **STEER)
    queued = await session.start("queued")
    await run.cancel()
    await queued.result()
    assert said(tenant.sim.requests[-1])[-4:] == ["one", "two", "You said: two", "queued"]


async def test_input_that_moves_on_runs_with_its_own_agent_and_no_other_turns_schema(app):
    app.sim.script(Reply("{}", gate=(gate := Gate())))
    session = await app.session(instructions="Old.")
    await session.start("go", output_schema_json='{"type": "object"}')
    await gate.reached()
    await app.call("UpdateSession", session_id=session.id, agent={"instructions": "New."})
    await session.start("by the way", **LATER)
    gate.open()
    await until(lambda: app.sql("SELECT FROM turns HAVING count(stop_reason) = 2"))
    assert app.sim.requests[1].instructions == "New."


async def test_an_interrupt_takes_over_the_input_that_was_not_taken(deploy):
    app = await deploy(worker=False)
    session = await app.session()
    await session.start("one")
    await session.start("two", **STEER)
    run = await session.start("three", if_busy=pb.IF_BUSY_INTERRUPT)
    await app.start_node("worker")
    await run.result()
    assert [said(request) for request in app.sim.requests] == [["one", "two", "three"]]


async def test_steering_replaces_the_nudge(tenant):
    session, run, gate = await held(tenant, Reply(" "))
    await session.start("hello?", **STEER)
    gate.open()
    assert (await run.result()).output == "You said: hello?"
    assert NUDGE not in str(tenant.sim.requests[1].body)


async def test_a_sleep_holds_no_worker_and_steering_wakes_it(tenant):
    tenant.sim.script(Reply(calls=[Call("sleep", {"seconds": 86_400})]))
    session = await tenant.session("sleep")
    run = await session.start("go")
    await tenant.waiting(run, pb.WAIT_REASON_TIMER)
    await until(lambda: tenant.has_no_activity(run.turn))
    await session.start("wake up", **STEER)
    await run.result()
    assert said(tenant.sim.requests[1])[-2:] == ["Woken by new input.", "wake up"]


async def test_wait_for_input_ends_the_turn_with_its_latest_message(tenant):
    script = [Reply("Which size?", LOOKUP), Reply(calls=[Call("wait_for_input")])]
    turn = await tenant.run(*script, tools=["wait_for_input", "lookup"])
    assert (turn.stop_reason, turn.output) == (pb.STOP_REASON_AWAITING_INPUT, "Which size?")
    assert (await tenant.client.session(turn.session_id).run("large")).output == "You said: large"


async def test_many_inputs_around_turn_ends_are_each_answered_exactly_once(app, pytestconfig):
    per_session = 100 if pytestconfig.getoption("thorough") else 30
    app.sim.respond = lambda request: Reply("a b", delay=0.002)

    async def fire(number):
        chance, session, sent = random.Random(number), await app.session(), []
        while len(sent) < per_session:
            run = await session.start(
                f"input {len(sent)}", **chance.choice([STEER, STEER, STEER, NOW, LATER])
            )
            sent.append(run.input_id)
            # The next input comes at once, or as the turn is answering or ending.
            if kind := chance.choice([None, None, None, "text_delta", "message_completed"]):
                async for update in run:
                    if update.event.HasField(kind):
                        break
        await until(
            lambda: app.sql(
                "SELECT FROM sessions WHERE id = $1 AND active_turn_id IS NULL", session.id
            )
        )
        history = await session.history()
        assert sorted(
            i.user_message.input_id for i in history if i.HasField("user_message")
        ) == sorted(sent)
        for turn_id in {item.turn_id for item in history}:
            [answer] = [item for item in history if item.turn_id == turn_id][-1].model_step.messages
            assert answer.phase == pb.PHASE_FINAL_ANSWER

    await asyncio.gather(*map(fire, range(10)))
    assert [tuple(row) for row in await app.sql("SELECT DISTINCT stop_reason FROM turns")] == [
        ("answered",)
    ]
    assert all(request.last.role == "user" for request in app.sim.requests)
