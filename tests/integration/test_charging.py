"""Output that an account could read is paid for, unless the provider failed."""

import pytest

from support.providers import APIS
from support.waiting import seen
from turngate.client import pb
from turngate.testing import Call, Fault, Gate, Reply

TEXT = "Worth paying for. " * 50
LARGE = {"sim": {"max_output_tokens": 500_000, "context_window": 10**6}}


async def assert_all_output_was_charged(app, session_id):
    streamed = dict.fromkeys((record.model_call_id for record in await app.usage()), 0)
    for delta in await app.events(session_id, "text_delta"):
        streamed[delta.model_call_id] += len(delta.text)
    for record in await app.usage():
        assert record.charged_micros >= 5 * (streamed[record.model_call_id] // 4), record


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "reply",
    [
        Reply(["x" * 10_000] * 100, delay=0.005),
        Reply(TEXT, [Call("lookup", {"key": "a"})] * 129, delay=0.001),
        Reply(TEXT, fault=Fault("invalid", 100), delay=0.001),
        Reply(TEXT, fault=Fault("overflow", 100), delay=0.001),
    ],
    ids=["too long", "too many calls", "rejected midway", "overflows midway"],
)
async def test_a_call_that_the_accounts_input_or_our_limits_ended_is_charged(deploy, api, reply):
    app = await deploy(api, models=LARGE)
    turn = await app.run(reply, tools=["lookup"])
    first = (await app.usage())[0]
    assert first.outcome in ("cut", "completed") and first.charged_micros > 5 * len(TEXT) // 8
    await assert_all_output_was_charged(app, turn.session_id)


async def test_a_call_that_outlasts_our_deadline_is_charged(deploy):
    app = await deploy(providers={"sim": {"total_seconds": 1}})
    turn = await app.run(Reply(TEXT, gate=Gate(100)))
    assert (await app.usage())[0].outcome == "cut"
    await assert_all_output_was_charged(app, turn.session_id)


@pytest.mark.parametrize("way", ["cancel", "interrupt", "steer", "pause", "delete"])
async def test_a_call_that_the_account_stops_just_before_its_end_is_charged(tenant, way):
    tenant.sim.script(Reply([TEXT, "."], gate=(gate := Gate(1))))
    session = await tenant.session()
    run = await session.start("go")
    await seen(run, "text_delta")
    if way == "cancel":
        await run.cancel()
    elif way == "interrupt":
        await session.start("stop", if_busy=pb.IF_BUSY_INTERRUPT)
    elif way == "steer":
        await session.start("stop", if_busy=pb.IF_BUSY_STEER, priority=pb.INPUT_PRIORITY_NOW)
    elif way == "pause":
        await tenant.call("PauseTurn", turn_id=run.turn.id)
        await run.cancel()
    else:
        await tenant.call("DeleteSession", session_id=session.id)
    record = (await tenant.usage())[0]
    gate.open()
    assert (record.outcome, record.charged_micros >= 5 * (len(TEXT) // 4)) == ("cut", True)


@pytest.mark.parametrize("kind", ["server_error", "drop"])
async def test_the_providers_own_failure_stays_free(app, kind):
    await app.run(Reply(TEXT, fault=Fault(kind, 100)), "Done")
    assert [(r.outcome, r.charged_micros > 0) for r in await app.usage()] == [
        ("failed", False),
        ("completed", True),
    ]
