"""How turns end."""

import json

import pytest
from pydantic import BaseModel

from support.providers import APIS
from turngate.client import TurnFailed, pb
from turngate.rules.steps import NUDGE
from turngate.testing import Call, Fault, Reply, Tokens

LOOKUP = Reply(calls=[Call("lookup", {"key": "a"})])
EMPTY = Reply(" \n", reasoning="Only thoughts.")


class Order(BaseModel):
    item: str
    count: int


async def finals(app, turn):
    messages = await app.events(turn.session_id, "message_completed")
    return [m.content[0].text for m in messages if m.phase == pb.PHASE_FINAL_ANSWER]


async def test_an_empty_answer_is_left_out_and_earns_one_hidden_looser_nudge(tenant):
    tenant.sim.script(EMPTY, LOOKUP, "Answer")
    session = await tenant.session("lookup", temperature=0.1, top_p=0.2)
    turn = await session.run("go")
    _, nudged, after = tenant.sim.requests
    assert ([m.role for m in nudged.messages], NUDGE in nudged.last.text) == (
        ["user", "user"],
        True,
    )
    assert (nudged.body["temperature"], "top_p" in nudged.body, after.body["temperature"]) == (
        1,
        False,
        0.1,
    )
    assert NUDGE not in f"{await session.history()} {await tenant.events(session.id)}"
    assert await finals(tenant, turn) == ["Answer"]


async def test_the_nudge_is_counted_across_attempts_and_not_sent_into_a_full_context(app):
    turn = await app.run(EMPTY, Fault("server_error"), LOOKUP, EMPTY, tools=["lookup"])
    assert (turn.stop_reason, turn.output, len(app.sim.requests)) == (
        pb.STOP_REASON_EMPTY_ANSWER,
        "",
        4,
    )
    turn = await app.run(Reply(usage=Tokens(99_000)))
    assert (turn.stop_reason, len(app.sim.requests)) == (pb.STOP_REASON_EMPTY_ANSWER, 5)


@pytest.mark.parametrize("api", APIS)
async def test_at_the_step_limit_one_call_with_tools_off_wraps_up(deploy, api):
    app = await deploy(api)
    app.sim.script(LOOKUP, LOOKUP, Reply("So far.", LOOKUP.calls), LOOKUP, "Carried on")
    session = await app.session("lookup", max_steps=2)
    turn = await session.run("go")
    assert (turn.stop_reason, turn.output) == (pb.STOP_REASON_STEP_LIMIT, "So far.")
    assert ["none" in str(r.body.get("tool_choice")) for r in app.sim.requests] == [
        False,
        False,
        True,
    ]
    assert len(await app.events(session.id, "tool_called")) == 2
    assert (await session.run("more")).output == "Carried on"


async def test_a_length_stop_is_truncated_and_a_refusal_refused(tenant):
    truncated = await tenant.run("word " * 100, max_output_tokens=5)
    assert (truncated.stop_reason, truncated.output) == (pb.STOP_REASON_TRUNCATED, "word " * 4)
    refusal = await tenant.run(Reply("I cannot.", LOOKUP.calls, finish="refusal"), tools=["lookup"])
    assert (refusal.stop_reason, await finals(tenant, refusal)) == (
        pb.STOP_REASON_REFUSED,
        ["I cannot."],
    )


async def test_structured_output_is_repaired_twice_at_most(tenant):
    tenant.sim.script("Sure!", '{"item": "tea"}', '```json\n{"item": "tea", "count": 2}\n```')
    session = await tenant.session()
    assert await session.parse("order", Order) == Order(item="tea", count=2)
    assert '"required": ["item", "count"]' in tenant.sim.requests[0].instructions
    assert "'count' is a required property" in tenant.sim.requests[2].last.text
    assert (
        len(await finals(tenant, (await tenant.call("ListTurns", session_id=session.id)).turns[0]))
        == 1
    )
    assert (
        await session.run("The schema was that turn's own.")
    ).stop_reason == pb.STOP_REASON_ANSWERED
    session = await tenant.session(output_schema_json=json.dumps(Order.model_json_schema()))
    with pytest.raises(TurnFailed, match="output_invalid"):
        await session.run("order")
    assert len(tenant.sim.requests) == 7
