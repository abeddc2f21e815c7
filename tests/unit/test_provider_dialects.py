"""Frames as particular servers send them, and requests as they want them."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.frames import chunk, fragment
from support.providers import APIS, REQUEST, decode, exchange, results_for
from turngate.contracts.history import Step
from turngate.contracts.models import FailureClass, Finish, ProviderFailure
from turngate.contracts.money import Usage
from turngate.providers import failures
from turngate.providers.sse import EventParser
from turngate.testing import Call, Reply, Request
from turngate.testing.simulator.server import _answer


def replayed(reply, **settings):
    step = Step("", "", reply.blocks)
    request = replace(REQUEST, items=[*REQUEST.items, step, *results_for(step)])
    return exchange("openai-chat", request, **settings).body["messages"][2]


def calls(reply):
    return [(call.name, call.arguments) for call in Step("", "", reply.blocks).calls]


def test_gemini_omits_indexes_stops_after_calls_and_wants_its_signature_back():
    signed = {"google": {"thought_signature": "abc"}}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 45}
    frames = [
        fragment('{"key":"a"}', "lookup", id="", extra_content=signed),
        fragment('{"key":"a"}', "lookup", id=""),
    ]
    reply = decode("openai-chat", [*frames, chunk("stop") | {"usage": usage}])
    assert calls(reply) == [("lookup", '{"key":"a"}')] * 2
    assert reply.report.usage == Usage(10, output_tokens=35, reasoning_tokens=30)
    sent = replayed(reply, dialect="gemini")["tool_calls"]
    assert [call.get("extra_content") for call in sent] == [signed, None]
    assert sent[0]["id"] != sent[1]["id"]


def test_deepseek_gets_its_reasoning_back_and_reports_cache_hits():
    usage = {"prompt_tokens": 100, "completion_tokens": 9, "prompt_cache_hit_tokens": 64}
    frames = [
        chunk(reasoning_content="Why.", content=None),
        fragment("{}", "lookup", index=0, id="c"),
    ]
    reply = decode("openai-chat", [*frames, chunk("tool_calls") | {"usage": usage}])
    assert replayed(reply, dialect="deepseek")["reasoning_content"] == "Why."
    assert reply.report.usage == Usage(36, 64, output_tokens=9)


def test_ollama_reuses_index_zero_and_may_omit_the_finish_reason():
    frames = [
        chunk(reasoning="Hm."),
        fragment({"key": "a"}, "lookup", index=0, id="1"),
        fragment("{}", "other", index=0, id="2"),
    ]
    reply = decode("openai-chat", [*frames, "[DONE]"], dialect="ollama")
    assert (calls(reply), reply.blocks[0].text) == (
        [("lookup", '{"key": "a"}'), ("other", "{}")],
        "Hm.",
    )
    gateway = exchange("openai-chat")
    gateway._take([json.dumps(chunk(content="Half an")), "[DONE]"], 0)
    assert gateway.builder.finish is None


def test_a_call_without_its_arguments_is_no_answer_and_respacing_makes_no_second_call():
    cut = exchange("openai-chat", dialect="ollama")
    cut._take([json.dumps(fragment("", "lookup", index=0, id="a")), "[DONE]"], 0)
    assert cut.builder.finish is None
    twice = [fragment(text, "lookup", index=0, id="a") for text in ('{"key":"a"}', '{"key": "a"}')]
    assert len(calls(decode("openai-chat", [*twice, chunk("stop")]))) == 1


def test_vllm_interleaves_calls_and_some_servers_repeat_the_name():
    frames = [
        fragment("", "lookup", index=0, id="a"),
        fragment('{"key"', "lookup", index=1, id="b"),
        fragment('{"key":"a"}', index=0),
        fragment(':"b"}', "lookup", index=1, id="b"),
        fragment("", "lookup", index=1, id="b"),
    ]
    reply = decode("openai-chat", [*frames, chunk("tool_calls")])
    assert calls(reply) == [("lookup", '{"key":"a"}'), ("lookup", '{"key":"b"}')]


def test_openrouter_sends_reasoning_in_pieces_and_errors_in_the_stream():
    pieces = [{"text": "One "}, {"text": "two."}, {"signature": "sig"}]
    frames = [
        chunk(
            reasoning=p.get("text"), reasoning_details=[{"type": "reasoning.text", "index": 0, **p}]
        )
        for p in pieces
    ]
    reply = decode("openai-chat", [*frames, chunk("stop", content="Hi")])
    whole = {"type": "reasoning.text", "index": 0, "text": "One two.", "signature": "sig"}
    assert replayed(reply)["reasoning_details"] == [whole]
    with pytest.raises(ProviderFailure) as caught:
        decode("openai-chat", [chunk("error") | {"error": {"code": 429, "message": "Slow."}}])
    assert caught.value.kind is FailureClass.RATE_LIMITED


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        (
            "openai",
            {
                "max_completion_tokens": 1000,
                "prompt_cache_key": "cache",
                "reasoning_effort": "none",
            },
        ),
        ("vllm", {"max_tokens": 1000, "chat_template_kwargs": {"enable_thinking": False}}),
        ("llama.cpp", {"max_tokens": 1000, "chat_template_kwargs": {"enable_thinking": False}}),
        ("deepseek", {"max_tokens": 1000, "thinking": {"type": "disabled"}}),
        ("openrouter", {"max_tokens": 1000, "reasoning": {"effort": "none"}}),
        ("gemini", {"max_tokens": 1000, "reasoning_effort": "none"}),
    ],
)
def test_each_dialect_gets_only_the_fields_that_it_knows(dialect, expected):
    body = exchange("openai-chat", replace(REQUEST, reasoning_effort="none"), dialect=dialect).body
    common = ("model", "stream", "stream_options", "tools", "messages")
    assert {name: value for name, value in body.items() if name not in common} == expected


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (
            400,
            {"object": "error", "message": "This model's maximum context length is 4096 tokens."},
            "overflow",
        ),
        (
            400,
            {"error": {"code": 400, "type": "exceed_context_size_error", "message": "too much"}},
            "overflow",
        ),
        (
            400,
            [{"error": {"code": 400, "message": "The input token count (9) exceeds the maximum"}}],
            "overflow",
        ),
        (
            400,
            {
                "error": {
                    "type": "invalid_request_error",
                    "message": "Your credit balance is too low",
                }
            },
            "credentials",
        ),
        (400, {"error": {"message": "Invalid schema for function 'get_rate_limit'"}}, "rejected"),
        (403, {"error": {"code": 403, "message": "This model requires moderation."}}, "rejected"),
        (404, {"error": "model 'x' not found"}, "rejected"),
        (502, "<html>Bad Gateway</html>", "transient"),
        (200, {"error": {"type": "overloaded_error"}}, "overloaded"),
    ],
)
def test_errors_of_other_servers_are_classified(status, body, kind):
    assert failures.from_response(status, json.dumps(body).encode(), {}).kind == kind


def test_retry_after_comes_in_seconds_milliseconds_or_as_a_date():
    forms = [
        {"retry-after": "2"},
        {"retry-after-ms": "1500"},
        {"retry-after": "Sat, 01 Jan 2000 00:00:00 GMT"},
        {"retry-after": "nan"},
        {},
    ]
    assert [failures.retry_after(headers) for headers in forms] == [2, 1.5, 0, None, None]


@pytest.mark.parametrize("kind", ["function_call", "custom_tool_call", "tool_search_call"])
@pytest.mark.parametrize("known_by", ["id", "call_id"])
def test_an_open_item_of_any_kind_prevents_an_early_end(kind, known_by):
    def item(event, **fields):
        return json.dumps({"type": f"response.output_item.{event}", "item": fields})

    conversation = exchange("openai-responses")
    whole = item("done", type="function_call", id="a", call_id="ca", name="lookup", arguments="{}")
    conversation._take([whole, item("added", type=kind, id="b", call_id="cb", name="lookup")], 0)
    assert not conversation.builder.could_end()
    names = {"id": "b", "call_id": "cb"}
    conversation._take([item("done", type=kind, arguments="{}", **{known_by: names[known_by]})], 0)
    assert conversation.builder.could_end()


def test_anthropic_usage_is_cumulative_and_splits_cache_writes():
    start = {
        "input_tokens": 5,
        "output_tokens": 1,
        "cache_creation_input_tokens": 30,
        "cache_creation": {"ephemeral_1h_input_tokens": 10},
    }
    frames = [
        {"type": "message_start", "message": {"usage": start}},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 4, "input_tokens": None}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "pause_turn"},
            "usage": {"output_tokens": 9},
        },
        {"type": "message_stop"},
    ]
    reply = decode("anthropic", frames)
    assert (reply.report.usage, reply.finish) == (Usage(5, 0, 20, 10, 9), Finish.PAUSE)
    frames[2]["delta"]["stop_reason"] = "model_context_window_exceeded"
    with pytest.raises(ProviderFailure) as caught:
        decode("anthropic", frames)
    assert caught.value.kind is FailureClass.OVERFLOW


@given(
    st.sampled_from(APIS),
    st.text(min_size=1).filter(str.strip),
    st.sampled_from(["\n", "\r\n"]),
    st.data(),
)
def test_results_do_not_depend_on_chunk_boundaries(api, text, newline, data):
    def cut(whole):
        points = sorted(data.draw(st.sets(st.integers(0, len(whole)), max_size=30)))
        return [whole[a:b] for a, b in zip([0, *points], [*points, len(whole)], strict=True)]

    # Frames may also part the two halves of a character.
    halves = "".join(map(chr, memoryview(text.encode("utf-16-le")).cast("H")))
    request = Request(api, "http", {"model": "m"}, 0, {}, {})
    answer = _answer(request, Reply(cut(halves), [Call("lookup", {"key": text})], reasoning=text))
    frames = [frame for frame in answer.frames() if isinstance(frame, dict)]
    stream = "".join(
        f": comment{newline}data: {json.dumps(f, ensure_ascii=False)}{newline * 2}" for f in frames
    )
    parser, deltas = EventParser(), []
    events = [
        event
        for piece in cut(stream.encode(errors="backslashreplace"))
        for event in parser.feed(piece)
    ]
    reasoning, message, call = decode(api, events, emit=deltas.append).blocks
    assert reasoning.text == message.text == json.loads(call.arguments)["key"] == text
    assert "".join(delta.text for delta in deltas if not delta.is_reasoning) == text
