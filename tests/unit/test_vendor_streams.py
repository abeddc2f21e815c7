"""Streams as real vendors send them: what is read, what is billed, and what goes back."""

import json
from dataclasses import replace
from decimal import Decimal
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.frames import (
    CALL,
    CALLER,
    CODE,
    FUNCTION,
    SEARCH,
    USAGE,
    chunk,
    event,
    fragment,
    message,
    response,
    said,
    text_block,
)
from support.providers import REQUEST, decode, exchange, results_for
from turngate.contracts.history import Step
from turngate.contracts.models import FailureClass, Finish, ProviderFailure
from turngate.contracts.money import Usage
from turngate.providers.sse import EventParser


def failure_of(api, frames):
    with pytest.raises(ProviderFailure) as caught:
        decode(api, frames)
    return caught.value.kind


def ended(api, word):
    if api == "anthropic":
        return message(text_block("Half"), stop=word)
    if api == "openai-chat":
        return [chunk(content="Half"), chunk(word), {"usage": USAGE}, "[DONE]"]
    return response(said("Half"), status="incomplete", incomplete_details={"reason": word})


@pytest.mark.parametrize("api", ["openai-chat", "anthropic", "openai-responses"])
@pytest.mark.parametrize(
    ("word", "meaning"),
    [
        ("model_length", Finish.LENGTH),
        ("sensitive", Finish.REFUSAL),
        ("SAFETY", Finish.REFUSAL),
        ("network_error", FailureClass.TRANSIENT),
        ("server_timeout", FailureClass.TRANSIENT),
        ("a_word_of_next_year", FailureClass.TRANSIENT),
        ("model_context_window_exceeded", FailureClass.OVERFLOW),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", FailureClass.MALFORMED),
    ],
)
def test_only_a_known_good_ending_is_an_answer(api, word, meaning):
    frames = ended(api, word)
    is_failure = isinstance(meaning, FailureClass)
    assert (failure_of(api, frames) if is_failure else decode(api, frames).finish) is meaning


@pytest.mark.parametrize("word", ["eos", "eos_token", "end_turn", "STOP", "COMPLETE", "", None])
def test_servers_have_several_words_for_a_good_ending(word):
    assert decode("openai-chat", ended("openai-chat", word)).finish is Finish.STOP


def test_a_stream_that_a_gateway_closes_politely_is_no_answer():
    running = exchange("openai-chat")
    running._take([json.dumps(chunk(content="Half") | {"usage": USAGE}), "[DONE]"], 0)
    assert running.builder.finish is None
    *begun, _, stop = message(text_block("Half"))
    assert failure_of("anthropic", [*begun, stop]) is FailureClass.TRANSIENT
    for status in ("failed", "cancelled", "in_progress"):
        assert failure_of("openai-responses", response(said("Half"), status=status))
    assert failure_of("openai-chat", [chunk("stop") | {"x_groq": {"error": "over capacity"}}])


@pytest.mark.parametrize(
    "frames",
    [
        [chunk("stop") | {"x_groq": {"usage": USAGE | {"cached_tokens": 40}}}],
        [{"choices": [{"finish_reason": "stop", "usage": USAGE | {"num_cached_tokens": 40}}]}],
        [
            chunk("stop")
            | {"usage": {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 40}}
        ],
        [
            chunk("stop") | {"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 40}}},
            {"usage": {"prompt_tokens": 0, "completion_tokens": 0}},
        ],
    ],
)
def test_usage_is_read_wherever_a_vendor_puts_it(frames):
    assert decode("openai-chat", frames).report.usage == Usage(60, 40, output_tokens=10)


@pytest.mark.parametrize(
    ("figures", "dollars"),
    [
        ({"cost": 0.25}, "0.25"),
        ({"cost": {"total_cost": 0.25}}, "0.25"),
        ({"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, "0.21"),
        ({"cost": 0, "is_byok": True}, None),
        ({"cost": -1}, None),
        ({"cost": "much"}, None),
    ],
)
def test_a_stated_cost_is_the_whole_cost_or_is_not_used(figures, dollars):
    report = decode("openai-chat", [chunk("stop") | {"usage": USAGE | figures}]).report
    assert report.stated_cost == (dollars and Decimal(dollars))


def test_anthropics_later_totals_may_move_tokens_to_the_cache_but_not_lose_them():
    moved = {"input_tokens": 0, "cache_read_input_tokens": 100}
    assert decode("anthropic", message(totals=moved)).report.usage == Usage(
        0, 100, output_tokens=10
    )
    written = {
        "cache_creation_input_tokens": 30,
        "cache_creation": {"ephemeral_1h_input_tokens": 30},
    }
    zeros = {"cache_creation_input_tokens": 0, "cache_creation": {"ephemeral_1h_input_tokens": 0}}
    frames = message(start=written, totals=zeros | {"input_tokens": 100})
    assert decode("anthropic", frames).report.usage == Usage(100, 0, 0, 30, 10)


def test_xai_runs_its_own_custom_tools_and_its_count_of_uses_stands():
    search = {
        "type": "custom_tool_call",
        "call_id": "xs_1",
        "name": "x_keyword_search",
        "input": "",
    }
    counted = {"server_side_tool_usage_details": {"web_search_calls": 0, "x_search_calls": 2}}
    frames = response(search, {"type": "web_search_call", "id": "w"}, said("Hi"), usage=counted)
    reply = decode("openai-responses", frames)
    assert (Step("", "", reply.blocks).calls, reply.report.uses) == ([], {"x_search_uses": 2})


def test_a_container_is_billed_once_however_much_code_runs_in_it():
    runs = [
        {"type": "code_interpreter_call", "id": n, "container_id": n[0]} for n in ("a1", "a2", "b1")
    ]
    assert decode("openai-responses", response(*runs)).report.uses == {"code_executions": 2}


def next_body(api, frames):
    step = Step("", "", decode(api, frames).blocks)
    return exchange(api, replace(REQUEST, items=[*REQUEST.items, step, *results_for(step)])).body


def test_waiting_code_gets_its_container_back_and_finished_code_does_not():
    box = {"container": {"id": "box"}}
    waiting = next_body(
        "anthropic", message(CODE, CALL | {"caller": CALLER}, stop="tool_use", **box)
    )
    assert (waiting["container"], len(waiting["messages"][1]["content"])) == ("box", 2)
    result = {"type": "code_execution_tool_result", "tool_use_id": "c"}
    assert "container" not in next_body("anthropic", message(CODE, result, text_block("Hi"), **box))


def test_a_block_that_cannot_go_back_unchanged_does_not_go_back():
    strange = [{"type": "novel", "content": ""}, {"type": "novel_delta", "content": "more"}]
    frames = message(text_block("Hi"), strange, SEARCH, stop="max_tokens")
    assert next_body("anthropic", frames)["messages"][1]["content"] == [
        {"type": "text", "text": "Hi"}
    ]
    frames = message(CALL, stop="tool_use")
    frames[2]["incomplete"] = True
    assert decode("anthropic", frames).blocks == ()


def test_reasoning_that_is_encrypted_only_in_the_final_response_goes_back():
    thought = {"type": "reasoning", "id": "r", "summary": []}
    frames = response(thought, said("Hi"))
    frames[-1]["response"]["output"] = [thought | {"encrypted_content": "sealed"}, said("Hi")]
    assert next_body("openai-responses", frames)["input"][1]["encrypted_content"] == "sealed"


@given(
    st.lists(st.sampled_from(["message", "reasoning", "function_call"]), min_size=1, max_size=6),
    st.sampled_from(["own", "new each time", "shared", "none"]),
    st.sampled_from(["own", "always 0", "none"]),
    st.booleans(),
)
def test_an_item_is_one_item_however_a_server_names_it(kinds, ids, indexes, lists_reasoning):
    numbers, frames, output = count(), [], []
    for index, kind in enumerate(kinds):

        def named(field, index=index):
            name = {"own": f"i{index}", "new each time": f"n{next(numbers)}", "shared": "i"}.get(
                ids
            )
            return {field: name} if name else {}

        at = {"own": {"output_index": index}, "always 0": {"output_index": 0}}.get(indexes, {})
        text = f'{{"key": "{index}"}}'
        delta, whole = {
            "message": ("output_text.delta", said(text)),
            "reasoning": ("reasoning_summary_text.delta", {"summary": [{"text": text}]}),
            "function_call": (
                "function_call_arguments.delta",
                FUNCTION | {"arguments": text, "call_id": f"c{index}"},
            ),
        }[kind]
        whole = whole | {"type": kind}
        frames.append(event("output_item.added", item=whole | named("id"), **at))
        frames += [
            event(delta, delta=part, **named("item_id"), **at) for part in (text[:4], text[4:])
        ]
        frames.append(event("output_item.done", item=whole | named("id"), **at))
        output += [whole | named("id")] * (lists_reasoning or kind != "reasoning")
    reply = decode("openai-responses", [*frames, event("completed", response={"output": output})])
    assert [getattr(block, "text", None) or block.arguments for block in reply.blocks] == [
        f'{{"key": "{index}"}}' for index in range(len(kinds))
    ]


def test_a_call_is_one_call_though_each_fragment_has_a_name_and_a_new_id():
    pieces = ['{"key"', ': "a"}', ""]
    frames = [fragment(piece, "lookup", index=0, id=f"c{n}") for n, piece in enumerate(pieces)]
    [call] = decode("openai-chat", [*frames, chunk("tool_calls")]).blocks
    assert (call.arguments, call.wire_id) == ('{"key": "a"}', "c0")


def test_a_byte_order_mark_does_not_hide_the_first_frame():
    assert EventParser().feed(b"\xef\xbb\xbfdata: {}\n\n") == ["{}"]


@pytest.mark.parametrize(
    ("fragments", "made"),
    [
        ([("", "a"), ('{"key":2}', "b")], ["{}", '{"key":2}']),
        ([('{"key":1', "a"), ('{"key":2}', "b")], ['{"key":1', '{"key":2}']),
        ([('{"key":1}', "a"), ("", "b"), ('{"key":2}', "b")], ['{"key":1}', '{"key":2}']),
        ([('{"key":1}', "a"), ("", "b")], ['{"key":1}']),
    ],
)
def test_calls_that_share_an_index_and_a_name_are_told_apart(fragments, made):
    frames = [fragment(text, "lookup", index=0, id=name) for text, name in fragments]
    assert [c.arguments for c in decode("openai-chat", [*frames, chunk("stop")]).blocks] == made


def test_fragments_without_an_index_go_to_the_call_with_their_id():
    frames = [fragment('{"key":', "lookup", id=name) for name in "12"]
    frames += [fragment(f"{name}}}", id=name) for name in "12"]
    calls = decode("openai-chat", [*frames, chunk("stop")]).blocks
    assert [call.arguments for call in calls] == ['{"key":1}', '{"key":2}']


@pytest.mark.parametrize(
    "reports",
    [
        [(100, 0), (0, 10)],
        [(100, 10), (100, 0)],
        [(100, 0), (None, 10)],
    ],
)
def test_a_later_zero_undoes_neither_the_prompt_nor_the_output(reports):
    frames = [{"usage": {"prompt_tokens": p, "completion_tokens": o}} for p, o in reports]
    assert decode("openai-chat", [*frames, chunk("stop")]).report.usage == Usage(
        100, output_tokens=10
    )
    iterations = [{"type": "message", "input_tokens": 0, "output_tokens": 10}]
    frames = message(totals={"iterations": iterations})
    assert decode("anthropic", frames).report.usage == Usage(100, output_tokens=10)


def test_a_gateways_made_up_ending_is_no_answer():
    relayed = {"choices": [{"finish_reason": "stop", "native_finish_reason": "network_error"}]}
    assert failure_of("openai-chat", [chunk(content="Half"), relayed]) is FailureClass.TRANSIENT
    zeros, empty = exchange("openai-chat"), {"usage": dict.fromkeys(USAGE, 0)}
    zeros._take([json.dumps(chunk(content="Half")), json.dumps(empty), "[DONE]"], 0)
    assert zeros.builder.finish is None
    assert failure_of(
        "anthropic", message(text_block("Half"), stop=None, totals={"output_tokens": 0})
    )
    assert failure_of("anthropic", message(text_block("Half"))[:3] + message(text_block("Whole")))
