"""How a turn begins: `tool_choice`, and the `before_turn` hook."""

import pytest

from support.deployment import model
from support.mcp import stdio_server
from support.tools import effects
from support.waiting import refused, seen
from turngate.client import pb
from turngate.testing import Call, Fault, Gate, Reply

LOOKUP = Reply(calls=[Call("lookup", {"key": "a"})])


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_tool_choice_holds_until_the_first_step_has_been_taken(deploy, api):
    app = await deploy(
        api,
        models={
            "sim": model(
                upstream="claude-haiku-4-5" if api == "anthropic" else None, max_output_tokens=8000
            )
        },
    )
    session = await app.session("lookup", "echo", reasoning_effort="low")
    for choice in ("lookup", "required", "auto"):
        app.sim.script(Fault("overloaded"), LOOKUP, "Done")
        await session.run("Go", tool_choice=choice)
        assert [request.tool_choice for request in app.sim.requests[-3:]] == [
            choice,
            choice,
            "auto",
        ]
    # Some servers call a tool all the same.
    app.sim.script(Reply("Just text", LOOKUP.calls))
    assert (await session.run("Go", tool_choice="none")).output == "Just text"
    assert (app.sim.requests[-1].tool_choice, len(await app.events(session.id, "tool_called"))) == (
        "none",
        3,
    )


async def test_a_model_that_cannot_be_forced_is_told(deploy):
    app = await deploy("anthropic", models={"sim": model(upstream="claude-opus-5-5")})
    app.sim.script(Fault("overloaded"), LOOKUP, "Done")
    await (await app.session("lookup")).run("Go", tool_choice="lookup")
    texts = [message.text for message in app.sim.requests[1].messages]
    assert len(texts) == 2 and "must call the tool lookup" in texts[1]


async def test_a_choice_that_cannot_be_met_is_refused_or_fails_the_turn(deploy):
    app = await deploy(mcp={"shop": stdio_server()})
    denied = pb.ToolRef(name="echo", policy=pb.TOOL_POLICY_DENY)
    for tools, choice in (((), "required"), (("lookup", denied), "echo")):
        with refused("INVALID_ARGUMENT", "tool_choice: must be one of auto, none"):
            await (await app.session(*tools)).start("Go", tool_choice=choice)
    session = await app.session("shop")
    with refused("INVALID_ARGUMENT", "IF_BUSY_STEER"):
        await session.start("Go", tool_choice="required", if_busy=pb.IF_BUSY_STEER)
    turn = await (await session.start("Go", tool_choice="missing")).wait()
    assert (turn.failure.code, "missing" in turn.failure.message, app.sim.requests) == (
        "tool_unavailable",
        True,
        [],
    )
    await session.run("Go")
    await session.run("Go", tool_choice=(offered := app.sim.requests[0].tools[0]))
    assert app.sim.requests[-1].tool_choice == offered


@pytest.fixture
async def moderated(deploy, tmp_path):
    options = {"options": {"log": str(tmp_path / "log")}, "timeout_seconds": 0.2}
    return await deploy(hooks={"moderator": {"plugin": "support.hooks:Moderator", **options}})


def all_that_models_saw(app):
    return " ".join(str(request.body) for request in app.sim.requests)


@pytest.mark.parametrize("word", ["Deny", "Stop", "raise", "hang"])
async def test_a_refused_input_is_never_shown_to_a_model(moderated, word):
    app = moderated
    session = await app.client.create_session(generate_title=True)
    turn = await (await session.start(f"{word} FORBIDDEN")).wait()
    assert (turn.failure.code, turn.state == pb.TURN_STATE_CANCELLED) == (
        ("", True) if word == "Stop" else ("input_refused", False)
    )
    assert (app.sim.requests, await session.history(), await app.sql("SELECT FROM inputs")) == (
        [],
        [],
        [],
    )
    [event] = await app.events(session.id, "input_refused")
    assert "moderator" in event.reason
    await session.run("Guide me")
    assert "FORBIDDEN" not in all_that_models_saw(
        app
    ) and "by the moderator" in all_that_models_saw(app)


@pytest.mark.parametrize(
    "priority", [pb.INPUT_PRIORITY_NOW, pb.INPUT_PRIORITY_NEXT, pb.INPUT_PRIORITY_LATER]
)
async def test_steering_is_checked_too_and_the_turn_goes_on_without_what_is_refused(
    moderated, priority
):
    app = moderated
    app.sim.script(Reply("One two three", gate=(gate := Gate(2))))
    session = await app.session()
    run = await session.start("Hello", user="ada")
    await seen(run, "text_delta")
    await session.start("Deny FORBIDDEN", if_busy=pb.IF_BUSY_STEER, priority=priority, user="bob")
    gate.open()
    await run.result()
    await session.run("Next")
    assert effects(app.folder / "log") == ["Hello:ada", "Deny:bob", "Next:"]
    assert "FORBIDDEN" not in all_that_models_saw(app)
    assert {request.last.role for request in app.sim.requests} == {"user"}


async def test_refused_steering_wakes_no_sleep(moderated):
    app = moderated
    app.sim.script(Reply(calls=[Call("sleep", {"seconds": 500})]))
    session = await app.session("sleep")
    await app.waiting(run := await session.start("Hello"), pb.WAIT_REASON_TIMER)
    await session.start("Deny this", if_busy=pb.IF_BUSY_STEER)
    await seen(run, "input_refused")
    await app.waiting(run, pb.WAIT_REASON_TIMER)
    assert len(app.sim.requests) == 1
