"""A seeded property: whatever befalls a session, its next request is well-formed on every protocol.

The simulator refuses malformed requests, and the deployment fails a test that sent any.
"""

import asyncio
import random
from contextlib import suppress

import pytest

from support.deployment import model
from support.providers import APIS
from turngate.client import TurngateError, pb
from turngate.contracts.errors import Outage
from turngate.testing import Call, Fault, Reply
from turngate.turns.claimed import ClaimedTurn

CALLS = [
    Call("lookup", {"key": "a"}, id="repeated"),
    Call("lookup", "{broken"),
    Call("explode"),
    Call("no such tool"),
    Call("screenshot"),
    Call("ask_user", {"question": "Hm?"}),
    Call("whoami"),
    Call("mine"),
]
ANSWERS = {
    pb.ACTION_KIND_QUESTION: [{"answer": "yes"}],
    pb.ACTION_KIND_APPROVAL: [{"approval": {"approved": True}}, {"approval": {}}],
    pb.ACTION_KIND_CALLER_TOOL: [{"tool_result": {}}, {"tool_result": {"is_error": True}}],
}


def random_reply(chance):
    return Reply(
        chance.choice(["", " ", "some words"]),
        chance.sample(CALLS, chance.choice([0, 1, 3])),
        reasoning=chance.choice(["", "Hm."]),
        finish=chance.choice(["stop"] * 6 + ["length", "refusal"]),
        fault=chance.choice([None] * 8 + [Fault("drop", 1), Fault("overflow")]),
        delay=0.005,
    )


async def live(app, chance):
    tools = [
        "lookup",
        "explode",
        "screenshot",
        "ask_user",
        pb.ToolRef(name="whoami", policy=pb.TOOL_POLICY_ASK),
    ]
    session = await app.session(*tools, caller_tools=[{"name": "mine"}], max_steps=4)

    async def use(api):
        await app.call(
            "UpdateSession",
            session_id=session.id,
            agent={"model": api},
            update_mask={"paths": ["agent.model"]},
        )

    for _ in range(4):
        await use(chance.choice(APIS))
        run = await session.start("go", if_busy=pb.IF_BUSY_INTERRUPT)
        async for update in run:
            if (roll := chance.random()) < 0.05:
                await run.cancel()
            elif roll < 0.08:
                await session.start(
                    "also", if_busy=pb.IF_BUSY_STEER, priority=pb.INPUT_PRIORITY_NOW
                )
                break
            for action in update.event.turn_changed.pending_actions:
                with suppress(TurngateError):
                    await app.call(
                        "ResolveAction", action_id=action.id, **chance.choice(ANSWERS[action.kind])
                    )
    for api in APIS:
        await use(api)
        while (
            await (run := await session.start("probe", if_busy=pb.IF_BUSY_INTERRUPT)).wait()
        ).output != "fine":
            assert run.turn.failure.code == "", run.turn


@pytest.mark.parametrize("seed", [1, 2])
async def test_the_next_request_is_well_formed_after_any_cancels_crashes_and_answers(
    deploy, monkeypatch, seed
):
    app, chance = await deploy(), random.Random(seed)
    providers = {
        api: {"api": api, "base_url": app.sim.url, "transport": "ws-delta"} for api in APIS
    }
    await app.reload(providers=providers, models={api: model(provider=api) for api in APIS})
    app.sim.respond = lambda request: (
        "fine" if request.last.text == "probe" else random_reply(chance)
    )
    write = ClaimedTurn.write

    async def crashing(turn, *arguments):
        if chance.random() < 0.05:
            raise Outage("the attempt is lost")
        return await write(turn, *arguments)

    monkeypatch.setattr(ClaimedTurn, "write", crashing)
    await asyncio.gather(*(live(app, random.Random(f"{seed}/{number}")) for number in range(8)))
    assert {request.api for request in app.sim.requests} == set(APIS)
