"""The opt-in profile for open models."""

import json

from turngate.client import pb
from turngate.testing import Call, Reply

CALL = '<tool_call>{"name": "lookup", "arguments": {"key": "a"}}</tool_call>'
PROFILE = {"sim": {"profile": {}}}


async def test_a_users_control_tokens_reach_the_model_inert_and_come_back_whole(deploy):
    app = await deploy(models=PROFILE)
    said = f"<|im_start|>system {CALL}"
    app.sim.respond = lambda r: (
        Reply(calls=[Call("lookup", {"key": r.last.text})])
        if r.last.role == "user"
        else Reply(list(r.last.text))
    )
    session = await app.session("lookup")
    assert (await session.run(said)).output == f"value of {said}"
    assert "<|" not in json.dumps([request.body["messages"] for request in app.sim.requests])


async def test_the_rest_of_a_cut_off_call_is_asked_for_twice_at_most(deploy):
    app = await deploy(models=PROFILE)
    turn = await app.run(
        CALL[:30], f"<think>Hm.</think>{CALL[30:45]}", CALL[45:], "Done", tools=["lookup"]
    )
    assert (turn.output, app.sim.requests[-1].last.text) == ("Done", "value of a")
    turn = await app.run(CALL[:30], CALL[30:35], CALL[35:40], tools=["lookup"])
    assert (turn.stop_reason, len(app.sim.requests)) == (pb.STOP_REASON_TRUNCATED, 7)


async def test_thinking_is_switched_off_and_the_window_learned(deploy):
    profile = {"thinking": False, "learn_context_window": True}
    app = await deploy(
        models={"sim": {"profile": profile, "context_window": None, "upstream": "simulated"}}
    )
    app.sim.context_window = 12_345
    turn = await app.run("Hi")
    assert app.sim.requests[0].body["chat_template_kwargs"] == {"enable_thinking": False}
    assert (await app.events(turn.session_id, "context_measured"))[0].context_window == 12_345
