"""One suite for every protocol and transport, against the simulator over real sockets."""

import asyncio
from dataclasses import replace

import pytest

from support.providers import WIRES, Wire, results_for
from support.waiting import until
from turngate.contracts.history import Call as ToolCall
from turngate.contracts.history import Message, ProviderTool, Reasoning, Step
from turngate.contracts.models import FailureClass, Finish
from turngate.contracts.money import Usage
from turngate.testing import Call, Fault, Gate, Reply, Tokens

CALLS = [Call("lookup", {"key": "a"}), Call("lookup", {"key": "b"})]


def brief_rest():
    return asyncio.ensure_future(asyncio.sleep(0.005))


@pytest.fixture(params=[*WIRES, "openai-chat on a busy worker"])
async def wire(request):
    name, _, is_busy = request.param.partition(" ")
    async with Wire(name) as wire:
        if is_busy:
            wire.rest = brief_rest
        yield wire


def blocks(reply, kind):
    return [block for block in reply.blocks if isinstance(block, kind)]


async def test_text_reasoning_and_calls_arrive_as_deltas_and_blocks(wire):
    reply = await wire.call(Reply("Hello there. ", CALLS, reasoning="Let me think."))
    assert [type(block) for block in reply.blocks] == [Reasoning, Message, ToolCall, ToolCall]
    assert (wire.streamed(), wire.streamed(reasoning=True)) == ("Hello there. ", "Let me think.")
    assert {d.message_id for d in wire.deltas if not d.is_reasoning} == {reply.blocks[1].id}
    assert [call.arguments for call in blocks(reply, ToolCall)] == [call.text for call in CALLS]
    assert (reply.finish, reply.report.response_id) == (
        Finish.STOP,
        wire.sim.requests[0].response_id,
    )
    assert (reply.report.served_model, wire.sim.requests[0].transport) == (
        "upstream",
        wire.transport,
    )


async def test_usage_maps_to_classes_that_do_not_overlap(wire):
    reply = await wire.call(
        Reply("x", usage=Tokens(10, 20, cache_read=300, cache_write=40, reasoning=5))
    )
    assert reply.report.usage == Usage(10, 300, 40, output_tokens=20, reasoning_tokens=5)
    assert (await wire.call(Reply("x", usage=Tokens()))).report.usage == Usage()
    assert (await wire.call(Reply("x", usage=None))).report is None
    assert (await wire.call(Reply("x", service_tier="priority"))).report.service_tier == "priority"


async def test_length_and_refusal_are_told_from_an_answer(wire):
    assert (await wire.call(Reply("x", finish="length"))).finish is Finish.LENGTH
    assert (await wire.call(Reply("x", finish="refusal"))).finish is Finish.REFUSAL


async def test_truncated_arguments_never_become_a_call(wire):
    reply = await wire.call(Reply(calls=[CALLS[0], Call("lookup", '{"key": "b')], finish="length"))
    assert [call.arguments for call in blocks(reply, ToolCall)] == [CALLS[0].text]


async def test_a_call_reported_twice_is_one_and_equal_calls_with_two_ids_are_two(wire):
    twice, twin = replace(CALLS[0], id="same"), replace(CALLS[0], id="other")
    reply = await wire.call(Reply(calls=[twice, twice, twin]))
    assert [call.wire_id for call in blocks(reply, ToolCall)] == ["same", "other"]


async def test_a_step_replays_with_its_reasoning_results_and_even_broken_calls(wire):
    broken = [Call("lookup", "{oops"), Call("not a name!", "[]"), Call("lookup", "")]
    reply = await wire.call(Reply("Hm.", [*CALLS, *broken], reasoning="Because."))
    step = Step("", "", reply.blocks)
    assert [call.malformed for call in step.calls] == [False, False, True, True, False]
    await wire.call("Done.", items=[*wire.request.items, step, *results_for(step)])
    sent = wire.sim.requests[1].messages
    assert [message.role for message in sent] == ["user", "assistant", *["tool"] * 5]
    assert (sent[1].text, len(sent[1].reasoning), len(sent[1].calls)) == ("Hm.", 1, 5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("server_error", FailureClass.TRANSIENT),
        ("overloaded", FailureClass.OVERLOADED),
        ("rate_limit", FailureClass.RATE_LIMITED),
        ("quota", FailureClass.CREDENTIALS),
        ("auth", FailureClass.CREDENTIALS),
        ("overflow", FailureClass.OVERFLOW),
        ("invalid", FailureClass.REJECTED),
    ],
)
async def test_an_error_has_one_class_as_a_status_or_inside_a_stream(wire, kind, expected):
    before = await wire.failure(Fault(kind, retry_after=7))
    assert (before.kind, before.refused, before.retry_after) == (expected, True, 7)
    inside = await wire.failure(Reply("some words", fault=Fault(kind, after=1)))
    assert (inside.kind, inside.refused) == (expected, False)
    assert wire.key not in f"{before} {before.message} {inside.message}"


@pytest.mark.parametrize("kind", ["drop", "end", "garbage"])
@pytest.mark.parametrize("after", [0, 1, "open_call", "calls"])
async def test_a_stream_without_its_terminal_frame_is_a_failure(wire, kind, after):
    failure = await wire.failure(Reply("some words", CALLS, fault=Fault(kind, after)))
    assert (failure.kind, failure.refused) == (FailureClass.TRANSIENT, False)


@pytest.mark.parametrize(
    ("setting", "fault", "cause"),
    [
        ("idle_seconds", Fault("stall", 1), "nothing came"),
        ("progress_seconds", Fault("keep_alive", 1), "no progress"),
        ("progress_seconds", Fault("keep_alive", "open_call"), "no progress"),
        ("total_seconds", Fault("keep_alive", 1), "did not end"),
    ],
)
async def test_each_watchdog_ends_its_kind_of_stall(wire, setting, fault, cause):
    wire.configure(**{setting: 0.2, "settle_seconds": 60})
    failure = await wire.failure(Reply("some words", CALLS, fault=fault))
    assert (failure.kind, cause in failure.message) == (FailureClass.TRANSIENT, True)


async def test_keep_alives_are_no_first_frame(wire):
    wire.configure(first_frame_seconds=0.2)
    assert (
        "no first frame"
        in (await wire.failure(Reply("words", fault=Fault("keep_alive", "start")))).message
    )


@pytest.mark.parametrize("kind", ["stall", "keep_alive"])
async def test_silence_after_whole_calls_ends_the_step_early(wire, kind):
    wire.configure(settle_seconds=0.2)
    reply = await wire.call(Reply("So: ", CALLS[:1], fault=Fault(kind, "calls")))
    assert (len(blocks(reply, ToolCall)), reply.finish, reply.report) == (1, Finish.STOP, None)
    await until(lambda: wire.sim.requests[0].is_over)
    await wire.call("The connection was not kept.")


async def test_cancelling_a_call_closes_its_stream(wire):
    call = asyncio.create_task(wire.call(Reply("never ends", gate=(gate := Gate(1)))))
    await gate.reached()
    call.cancel()
    await until(lambda: wire.sim.requests[0].is_over)


async def test_a_response_past_the_size_limit_is_refused(wire):
    failure = await wire.failure(Reply(["x" * 500_000] * 2, usage=None))
    assert (failure.kind, "bytes of text" in failure.message) == (FailureClass.REJECTED, True)


async def test_an_operators_headers_query_and_body_are_sent(wire):
    wire.configure(
        api_key_header="api-key",
        headers={"X-Team": "blue"},
        query={"api-version": "1 & 2"},
        extra_body={"metadata": {"a": "1"}},
    )
    await wire.call("x", model=replace(wire.request.model, extra_body={"metadata": {"b": "2"}}))
    [sent] = wire.sim.requests
    assert (sent.headers["api-key"], sent.headers["x-team"], sent.key) == (wire.key, "blue", "")
    assert (dict(sent.query), sent.body["metadata"]) == (
        {"api-version": "1 & 2"},
        {"a": "1", "b": "2"},
    )


@pytest.mark.parametrize("name", [name for name in WIRES if name != "openai-chat"])
async def test_a_provider_run_search_is_recorded_with_its_citations_and_metered(name):
    async with Wire(name) as wire:
        reply = await wire.call(Reply("Found it.", search=["https://example.com/a"]))
        [search] = [tool for tool in blocks(reply, ProviderTool) if tool.name]
        [message] = blocks(reply, Message)
        assert (search.name, '"it"' in search.input_json) == ("web_search", True)
        assert [c.url for c in (*search.citations, *message.citations)] == [
            "https://example.com/a"
        ] * 2
        assert (reply.report.uses, blocks(reply, ToolCall)) == ({"web_searches": 1}, [])
        await wire.call(
            "ok", items=[*wire.request.items, Step("", "", reply.blocks), *wire.request.items]
        )
        assert wire.sim.requests[1].messages[1].text == "Found it."
