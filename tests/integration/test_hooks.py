"""An operator's hooks."""

import asyncio

import pytest

from support.tools import effects
from support.waiting import until
from turngate.activities.model_calls import LiveCall
from turngate.client import pb
from turngate.db.queries import deltas
from turngate.testing import Call, Gate, Reply

LOOKUP = Reply(calls=[Call("lookup", {"key": "a"})])
REPETITION = {"loops": {"plugin": "turngate.tools.hooks:CutRepetition"}}


def scripted(**options):
    return {
        "mine": {"plugin": "support.hooks:Scripted", "options": options, "timeout_seconds": 0.2}
    }


async def test_hooks_see_every_moment_and_can_guide(deploy, tmp_path):
    log = tmp_path / "log"
    app = await deploy(hooks=scripted(log=str(log), before_model="Guide", after_tool="Guide"))
    await app.closed(await app.run(LOOKUP, "Done", tools=["lookup"]))
    model_call = ["before_model", "after_model"]
    assert effects(log) == [
        *model_call,
        "before_tool:lookup",
        "after_tool",
        *model_call,
        "on_turn_end:Done",
    ]
    tail = [message.text.split()[-1] for message in app.sim.requests[1].messages[-3:]]
    assert tail == ["a", "after_tool", "before_model"]


@pytest.mark.parametrize(
    ("verdict", "told"),
    [("Deny", "said at"), ("raise", "guard mine failed"), ("hang", "guard mine failed")],
)
async def test_a_tool_guard_that_denies_fails_or_hangs_denies(deploy, verdict, told):
    app = await deploy(hooks=scripted(before_tool=verdict))
    assert told in (await app.run(LOOKUP, tools=["lookup"])).output


async def test_a_guard_can_ask_a_person(deploy):
    app = await deploy(hooks=scripted(before_tool="Ask"))
    app.sim.script(LOOKUP)
    session = await app.client.create_session(
        tools=["lookup"], on_approval=lambda a: a.prompt == "said at before_tool"
    )
    assert (await session.run("go")).output == "You said: value of a"


async def test_other_hooks_that_fail_are_only_logged(deploy, logs):
    app = await deploy(
        hooks=scripted(
            before_model="raise", after_model="hang", after_tool="raise", on_turn_end="raise"
        )
    )
    assert await app.closed(await app.run(LOOKUP, tools=["lookup"])) == "COMPLETED"
    assert len([record for record in logs if record["event"] == "a hook failed"]) == 6


@pytest.mark.parametrize("moment", ["before_model", "after_model", "before_tool", "after_tool"])
async def test_a_hook_can_stop_the_turn(deploy, moment):
    app = await deploy(hooks=scripted(**{moment: "Stop"}))
    turn = await app.run(Reply(calls=LOOKUP.calls * 2), tools=["lookup"])
    assert (turn.state, turn.cancel_reason) == (
        pb.TURN_STATE_CANCELLED,
        f"stopped by a hook: said at {moment}",
    )
    assert (await app.closed(turn), len(app.sim.requests)) == ("CANCELED", moment != "before_model")


async def test_a_model_that_repeats_itself_is_cut_and_asked_again_once(deploy):
    app = await deploy(hooks=REPETITION)
    looping = Reply("I will try again. " * 100, gate=Gate(390))
    turn = await app.run(looping, "Recovered")
    await until(lambda: app.sim.requests[0].is_over)
    assert (turn.output, "repeating itself" in app.sim.requests[1].last.text) == ("Recovered", True)
    assert "try again" not in str(app.sim.requests[1].body)
    assert [d.reason for d in await app.events(turn.session_id, "output_discarded")] == ["hook"]
    assert [(r.outcome, r.estimated) for r in await app.usage()] == [
        ("cut", True),
        ("completed", False),
    ]
    turn = await app.run(looping, looping)
    assert (turn.state, "cut by a hook" in turn.cancel_reason) == (pb.TURN_STATE_CANCELLED, True)


@pytest.mark.parametrize("late_write", ["before the cut commits", "after the cut commits"])
async def test_no_delta_escapes_a_cut_however_late_its_write_is(deploy, monkeypatch, late_write):
    go_on, has_written = asyncio.Event(), asyncio.Event()
    app = await deploy(hooks=REPETITION)
    append, commit = deltas.append, LiveCall.commit

    async def slow_append(*arguments):
        if has_written.is_set():
            return await append(*arguments)
        await go_on.wait()
        try:
            return await append(*arguments)
        finally:
            has_written.set()

    async def commit_beside_the_write(*arguments):
        if late_write == "after the cut commits":
            await commit(*arguments)
        go_on.set()
        await has_written.wait()
        if late_write == "before the cut commits":
            await commit(*arguments)

    monkeypatch.setattr(deltas, "append", slow_append)
    monkeypatch.setattr(LiveCall, "commit", commit_beside_the_write)
    turn = await app.run(Reply("I will try again. " * 100, gate=Gate(390)), "Recovered")
    kinds = [event.WhichOneof("kind") for event in await app.events(turn.session_id)]
    texts = [delta.text for delta in await app.events(turn.session_id, "text_delta")]
    void = kinds[: kinds.index("output_discarded")].count("text_delta")
    assert (void, texts[void:]) == (late_write == "before the cut commits", ["Recovered"])
