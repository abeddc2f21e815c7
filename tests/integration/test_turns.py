"""A turn from gRPC to the model and back."""

import asyncio

import pytest

from support.waiting import refused, seen, until
from turngate.client import pb
from turngate.testing import Call, Fault, Gate, Reply, Tokens

LOOKUP = Call("lookup", {"key": "a"})


async def test_a_turn_runs_a_tool_streams_its_answer_and_is_billed(tenant):
    turn = await tenant.run(
        Reply("Let me look. ", [LOOKUP], usage=Tokens(100, 20)),
        Reply("It is the value.", usage=Tokens(30, 10, cache_read=100)),
        tools=["lookup"],
        instructions="Be brief.",
    )
    assert (turn.state, turn.stop_reason) == (pb.TURN_STATE_COMPLETED, pb.STOP_REASON_ANSWERED)
    assert turn.output == "It is the value."
    assert turn.usage == pb.Usage(input_tokens=130, cache_read_tokens=100, output_tokens=30)
    assert turn.charged_micros == (100 + 20 * 5) + (30 + 10 + 10 * 5)
    assert await tenant.turn(turn.id) == turn
    assert (tenant.sim.requests[1].instructions, tenant.sim.requests[1].last.text) == (
        "Be brief.",
        "value of a",
    )
    messages = await tenant.events(turn.session_id, "message_completed")
    assert [m.phase for m in messages] == [pb.PHASE_COMMENTARY, pb.PHASE_FINAL_ANSWER]
    deltas = await tenant.events(turn.session_id, "text_delta")
    assert "".join(delta.text for delta in deltas) == "Let me look. It is the value."
    account = await tenant.account()
    assert (account.balance_micros, account.held_micros) == (100_000_000 - 290, 0)
    assert await tenant.closed(turn) == "COMPLETED"


async def test_turns_of_a_session_run_in_order_and_see_each_other(tenant):
    tenant.sim.script(Reply("first", gate=(gate := Gate())))
    session = await tenant.session()
    runs = [await session.start(f"input {number}") for number in range(4)]
    await gate.reached()
    assert [(await tenant.turn(run.turn.id)).state for run in runs[1:]] == [
        pb.TURN_STATE_QUEUED
    ] * 3
    assert (await session.get()).active_turn_id == runs[0].turn.id
    gate.open()
    assert (await runs[-1].result()).output == "You said: input 3"
    said = [message.text for message in tenant.sim.requests[-1].messages if message.role == "user"]
    assert said == [f"input {number}" for number in range(4)]
    assert (await session.get()).active_turn_id == ""


async def test_reject_refuses_only_while_the_session_is_busy(tenant):
    tenant.sim.script(Reply("slow", gate=(gate := Gate())))
    session = await tenant.session()
    first = await session.start("one", if_busy=pb.IF_BUSY_REJECT)
    with refused("FAILED_PRECONDITION", first.turn.id):
        await session.start("two", if_busy=pb.IF_BUSY_REJECT)
    gate.open()
    await first.result()
    assert (await session.run("three", if_busy=pb.IF_BUSY_REJECT)).output == "You said: three"


async def test_interrupt_cancels_the_turn_and_goes_before_the_queue(tenant):
    tenant.sim.script(Reply("Half an answer", gate=Gate(after=2)))
    session = await tenant.session()
    first = await session.start("one")
    queued = await session.start("two")
    async for update in first:
        if update.text == "Half an ":
            break
    await session.start("urgent", if_busy=pb.IF_BUSY_INTERRUPT)
    await queued.result()
    assert ((await first.wait()).state, first.turn.output) == (pb.TURN_STATE_CANCELLED, "Half an ")
    said = [message.text for message in tenant.sim.requests[-1].messages]
    assert said == ["one", "Half an ", "urgent", "You said: urgent", "two"]


async def test_fifty_racing_duplicates_make_one_turn(tenant):
    session = await tenant.session()
    runs = await asyncio.gather(*(session.start("once", request_id="same") for _ in range(50)))
    assert len({(run.turn.id, run.input_id) for run in runs}) == 1
    await runs[0].result()
    assert (await session.start("once", request_id="same")).turn.id == runs[0].turn.id
    assert len((await tenant.call("ListTurns", session_id=session.id)).turns) == 1
    assert len(tenant.sim.requests) == 1
    with refused("ALREADY_EXISTS", "request_id"):
        await session.start("other content", request_id="same")


async def test_a_repeat_gets_its_first_result_where_a_new_request_would_be_refused(tenant):
    tenant.sim.script(Reply("slow", gate=Gate()))
    session = await tenant.session()
    first = await session.start("one", if_busy=pb.IF_BUSY_REJECT, request_id="r")
    assert (
        await session.start("one", if_busy=pb.IF_BUSY_REJECT, request_id="r")
    ).turn.id == first.turn.id
    made = await asyncio.gather(*(tenant.client.create_session(request_id="s") for _ in range(10)))
    assert len({session.id for session in made}) == 1


async def test_cancel_closes_the_stream_keeps_its_text_and_charges_an_estimate(tenant):
    tenant.sim.script(Reply("What was streamed stays. The rest never comes.", gate=Gate(after=4)))
    session = await tenant.session()
    run = await session.start("go")
    async for update in run:
        if update.text == "What was streamed stays. ":
            break
    turn = await run.cancel("changed my mind")
    assert (turn.state, turn.cancel_reason) == (pb.TURN_STATE_CANCELLED, "changed my mind")
    assert turn.output == "What was streamed stays. "
    await until(lambda: tenant.sim.requests[0].is_over)
    assert await run.wait() == turn == await run.cancel("again")
    [message] = await tenant.events(session.id, "message_completed")
    assert message.interrupted
    [record] = await tenant.usage()
    assert (record.outcome, record.estimated, record.usage.output_tokens) == ("cut", True, 7)
    assert record.charged_micros == turn.charged_micros == record.usage.input_tokens + 7 * 5
    assert await tenant.closed(turn) == "CANCELED"
    assert (await session.run("next")).output == "You said: next"


async def test_a_queued_turn_that_is_cancelled_never_reaches_the_model(tenant):
    tenant.sim.script(Reply("slow", gate=(gate := Gate())))
    session = await tenant.session()
    _, second, third = [await session.start(text) for text in ("one", "two", "three")]
    await second.cancel()
    gate.open()
    await third.result()
    assert [m.text for m in tenant.sim.requests[-1].messages] == ["one", "slow", "three"]


async def test_cancel_racing_completion_ends_the_turn_once(tenant):
    async def race(number):
        session = await tenant.session()
        run = await session.start("go")
        # Cancels land from before the claim to after the last commit.
        if kind := [None, "input_taken", "text_delta", "message_completed"][number % 4]:
            await seen(run, kind)
        cancelled = await run.cancel()
        assert await run.wait() == cancelled
        await session.run("again")
        return cancelled.state

    tenant.sim.respond = lambda request: Reply("a b c", delay=0.01)
    states = await asyncio.gather(*map(race, range(24)))
    assert pb.TURN_STATE_COMPLETED in states
    assert set(states) <= {pb.TURN_STATE_COMPLETED, pb.TURN_STATE_CANCELLED}
    assert (await tenant.account()).held_micros == 0


async def test_a_stream_resumed_at_any_point_is_exactly_the_remainder(app):
    other_api = await app.start_node("api")
    other = app.connect(app.client.key, f"127.0.0.1:{other_api.api_port}")
    app.sim.script(Reply("one two three four five six", [LOOKUP], delay=0.02), "done")
    run = await (await app.session("lookup")).start("go")
    session_id, live = run.turn.session_id, []
    while not live or not live[-1].turn_changed.HasField("end_time"):
        stream = (app.client, other)[len(live) % 2].watch(session_id, len(live))
        live.append(await anext(stream))
        await stream.aclose()
    assert live == await app.events(session_id)
    for after in range(len(live) + 1):
        assert [event async for event in other.watch(session_id, after, run.turn.id)] == live[
            after:
        ]
    with refused("INVALID_ARGUMENT", "after_sequence"):
        await anext(other.watch(session_id, len(live) + 1))


async def test_a_long_log_comes_in_messages_of_at_most_a_mebibyte(tenant):
    session = await tenant.session()
    tenant.sim.respond = lambda request: Reply(["x" * 300_000], usage=Tokens(1, 1))
    for _ in range(3):
        await session.run("go")
    last = (await session.get()).last_sequence
    stream = tenant.client.turns.WatchEvents(
        pb.WatchEventsRequest(session_id=session.id),
        metadata=[("authorization", f"Bearer {tenant.client.key}")],
    )
    sequences = []
    async for response in stream:
        assert response.ByteSize() <= 2**20
        sequences += [event.sequence for event in response.events]
        if sequences[-1] == last:
            break
    stream.cancel()
    assert sequences == list(range(1, last + 1))


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_any_text_round_trips_or_is_made_safe(deploy, api):
    app = await deploy(api, providers={"sim": {"transport": "http-sse"}})
    odd = "nul \0, quote ', percent %s, \u2028 and 🙂"
    app.sim.script(
        Reply(
            [odd, " split \ud83d", "\ude42 lone \udc00"], [Call("echo", {"text": r"\x00 \ud800"})]
        ),
        odd,
    )
    session = await app.session("echo", instructions=odd)
    assert (await session.run(odd)).output == odd
    sent = app.sim.requests[1]
    assert sent.instructions == odd
    assert [m.text for m in sent.messages] == [odd, f"{odd} split 🙂 lone \ufffd", "\0 \ufffd"]
    assert (await session.history())[0].user_message.input[0].text == odd
    assert (await session.run("still works")).stop_reason == pb.STOP_REASON_ANSWERED


async def test_a_failure_is_retried_by_the_workflow_and_its_output_is_discarded(app):
    app.sim.script(
        Fault("server_error"),
        Reply("Half of it", gate=(gate := Gate(1)), fault=Fault("end", 2)),
        "All of it",
    )
    run = await (await app.session()).start("go")
    await seen(run, "text_delta")
    gate.open()
    updates = [update async for update in run]
    assert [update.retracted[:4] for update in updates if update.retracted] == ["Half"]
    assert updates[-1].text == run.turn.output == "All of it"
    records = await app.usage()
    assert [
        (r.outcome, r.estimated, bool(r.cost_micros), bool(r.charged_micros)) for r in records
    ] == [
        ("failed", False, False, False),
        ("failed", True, True, False),
        ("completed", False, True, True),
    ]
    changes = await app.events(run.turn.session_id, "turn_changed")
    assert [turn.wait_reason for turn in changes if turn.wait_reason][-1] == pb.WAIT_REASON_RETRY


async def test_lists_page_without_gaps_or_repeats(tenant):
    async def pages(rpc, field, **fields):
        found, token = [], ""
        while True:
            page = await tenant.call(rpc, page_size=2, page_token=token, **fields)
            assert len(getattr(page, field)) <= 2
            found += getattr(page, field)
            if not (token := page.next_page_token):
                return found

    sessions = [await tenant.client.create_session(workspace=f"w{n % 2}") for n in range(5)]
    turns = [await sessions[0].run(f"input {number}") for number in range(3)]
    assert [s.id for s in await pages("ListSessions", "sessions")] == [
        s.id for s in reversed(sessions)
    ]
    assert len(await pages("ListSessions", "sessions", workspace="w1")) == 2
    assert await pages("ListTurns", "turns", session_id=sessions[0].id) == turns
    items = await pages("ListHistory", "items", session_id=sessions[0].id)
    assert [item.WhichOneof("kind") for item in items] == ["user_message", "model_step"] * 3
    token = (await tenant.call("ListSessions", page_size=1)).next_page_token
    with refused("INVALID_ARGUMENT", "page_token"):
        await tenant.call("ListTurns", session_id=sessions[0].id, page_token=token)
