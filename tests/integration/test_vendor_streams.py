"""Streams as real vendors send them: what is read, what is billed, and what goes back."""

import json

import pytest

from support.frames import (
    CALL,
    CALLER,
    CODE,
    FUNCTION,
    SEARCH,
    USAGE,
    chunk,
    event,
    message,
    response,
    said,
    text_block,
)
from support.recordings import LATER_ANSWER, Replay, check, replaying, sse

PAGE = {"type": "web_search_result", "url": "https://example.com", "encrypted_content": "sealed"}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [PAGE]}
CITATION = {"type": "web_search_result_location", "url": PAGE["url"], "encrypted_index": "i"}
LOOKUP = [{"name": "lookup", "arguments": {"key": "a"}}]
PROGRAM = {"type": "program", "id": "p", "call_id": "pc", "code": "f()", "fingerprint": "print"}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}


def tokens(prompt=100, output=10, cache_read=0, cache_write=0):
    return {"input": prompt, "cache_read": cache_read, "cache_write": cache_write, "output": output}


def expecting(text="Hi", end="answer", **more):
    return {"text": text, "tool_calls": [], "usage": tokens(), "end": end, "send_back": []} | more


CASES = {
    "a search with citations": (
        "anthropic",
        message(SEARCH, FOUND, text_block("Hi", CITATION), text_block(" "), text_block("there")),
        expecting(
            "Hi there",
            send_back=[SEARCH, FOUND, {"type": "text", "text": "Hi", "citations": [CITATION]}],
            web_searches=1,
            provider_tool_uses={"web_search": 1},
        ),
    ),
    "a compaction, with its own tokens": (
        "anthropic",
        message(
            [
                {"type": "compaction", "content": None},
                {"type": "compaction_delta", "content": "So far.", "encrypted_content": "sealed"},
            ],
            text_block("Hi"),
            totals={
                "iterations": [
                    {"type": "compaction", "input_tokens": 5, "cache_read_input_tokens": 9000},
                    {"type": "message", "input_tokens": 100, "output_tokens": 10},
                ]
            },
        ),
        expecting(
            usage=tokens(105, cache_read=9000),
            send_back=[{"type": "compaction", "content": "So far.", "encrypted_content": "sealed"}],
        ),
    ),
    "a call inside message_start": (
        "anthropic",
        [
            {
                "type": "message_start",
                "message": {
                    "content": [CALL | {"caller": CALLER}],
                    "stop_reason": "tool_use",
                    "usage": {"input_tokens": 100, "output_tokens": 10},
                },
            },
            {"type": "message_stop"},
        ],
        expecting("", "tool_calls", tool_calls=LOOKUP, send_back=[CALL | {"caller": CALLER}]),
    ),
    "totals that repeat the prompt as zero, in the US": (
        "anthropic",
        message(
            text_block("Hi"),
            start={"cache_read_input_tokens": 700, "inference_geo": "us"},
            totals={"input_tokens": 0, "cache_read_input_tokens": 0},
        ),
        expecting(usage=tokens(cache_read=700)),
    ),
    "code that the provider runs": (
        "anthropic",
        message(CODE, {"type": "code_execution_tool_result", "tool_use_id": "c"}, text_block("Hi")),
        expecting(provider_tool_uses={"code_execution": 1}, send_back=[CODE]),
    ),
    "a slip that Anthropic notices": (
        "anthropic",
        message(CALL, stop="schema_enforcement_failed"),
        expecting("", "error", error={"model_fault": True}),
    ),
    "a slip that Groq notices": (
        "openai-chat",
        [chunk(reasoning="Hm."), {"error": {"code": "tool_use_failed", "status_code": 400}}],
        expecting("", "error", usage=None, error={"model_fault": True}),
    ),
    "half an answer and a network error, with its usage later": (
        "openai-chat",
        [chunk(content="Half an"), chunk("network_error"), {"usage": USAGE}, "[DONE]"],
        expecting("", "error", error={"model_fault": False}),
    ),
    "typed parts, and usage under x_groq": (
        "openai-chat",
        [
            chunk(content=[THOUGHT]),
            chunk(content=[{"type": "text", "text": "Hi"}]),
            chunk("eos") | {"x_groq": {"usage": USAGE}},
        ],
        expecting(send_back=[THOUGHT]),
    ),
    "OpenRouter's search and cost": (
        "openai-chat",
        [
            chunk("stop", content="Hi"),
            {
                "usage": USAGE
                | {"cost": 0.0133176, "server_tool_use_details": {"web_search_requests": 2}}
            },
        ],
        expecting(web_searches=2, reported_cost_usd=0.0133176),
    ),
    "xAI's search and cost": (
        "openai-responses",
        response(
            {"type": "web_search_call", "name": "web_search", "arguments": "{}", "call_id": ""},
            said("Hi"),
            usage={"cost_in_usd_ticks": 51_721_250},
        ),
        expecting(
            web_searches=1, provider_tool_uses={"web_search": 1}, reported_cost_usd=0.005172125
        ),
    ),
    "OpenAI's hosted tools": (
        "openai-responses",
        response(
            {"type": "file_search_call", "id": "f", "queries": ["it"]},
            {"type": "code_interpreter_call", "id": "c", "container_id": "box"},
            {"type": "web_search_call", "id": "w", "action": {"type": "open_page"}},
            said("Hi"),
        ),
        expecting(provider_tool_uses={"file_search": 1, "code_interpreter": 1, "web_search": 1}),
    ),
    "a program that calls our tool": (
        "openai-responses",
        response(PROGRAM, FUNCTION | {"caller": {"type": "program", "caller_id": "pc"}}),
        expecting(
            "",
            "tool_calls",
            tool_calls=LOOKUP,
            provider_tool_uses={"program": 1},
            send_back=[
                PROGRAM,
                {"type": "function_call", "caller": {"type": "program", "caller_id": "pc"}},
                {"type": "function_call_output", "caller": {"type": "program", "caller_id": "pc"}},
            ],
        ),
    ),
    "a shell call that is left to the client": (
        "openai-responses",
        response({"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}}),
        expecting("", "builtin_call", builtin_calls=["shell_call"]),
    ),
    "an error, and then the failed response with its usage": (
        "openai-responses",
        [
            {"type": "error", "error": {"code": "server_error"}},
            event("failed", response={"usage": {"input_tokens": 100, "output_tokens": 10}}),
        ],
        expecting("", "error", error={"model_fault": False}),
    ),
}


@pytest.fixture(scope="module")
async def app(stack, tmp_path_factory):
    async with replaying(stack, tmp_path_factory.mktemp("streams")) as app:
        yield app


@pytest.mark.parametrize("name", CASES)
async def test_a_stream_is_read_billed_and_sent_back(app, name):
    api, frames, expected = CASES[name]
    await check(app, api, sse(frames), expected)


async def test_each_iteration_costs_what_its_own_model_does(app):
    advice = {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 1000}
    own = {"type": "message", "input_tokens": 100, "output_tokens": 10}
    dated = own | {"model": "claude-haiku-4-5-20251001"}
    unknown = advice | {"model": "claude-unheard-of"}
    body = sse(message(text_block("Hi"), totals={"iterations": [own, advice, dated, unknown]}))
    record = (await Replay().run(app, "anthropic listed", body)).record
    assert [(line.meter, line.quantity, line.rate) for line in record.line_items] == [
        ("input_tokens", 1200, "1"),
        ("output_tokens", 20, "5"),
        ("input_tokens", 1000, "5"),
    ]
    assert (record.charged_micros, record.usage.input_tokens) == (6300, 2200)


async def test_a_stated_cost_keeps_the_quantities_and_adds_up(app):
    body = sse([chunk("stop", content="Hi"), {"usage": USAGE | {"cost": 0.5}}])
    record = (await Replay().run(app, "openai-chat listed", body)).record
    assert [(line.meter, line.quantity, line.rate) for line in record.line_items] == [
        ("input_tokens", 100, "0"),
        ("output_tokens", 10, "0"),
        ("stated_cost", 1, "500000"),
    ]
    assert (record.charged_micros, record.uncollected_micros) == (500_000, 0)


async def test_a_models_slip_is_paid_for_told_and_asked_again_three_times_at_most(app):
    slip = sse(message(text_block("{oops"), stop="schema_enforcement_failed"))
    replay = await Replay().run(app, "anthropic", slip)
    assert (replay.turn.output, replay.record.charged_micros) == (LATER_ANSWER, 150)
    again = json.dumps(replay.requests[1])
    assert "schema_enforcement_failed" in again and "oops" not in again
    replay = await Replay().run(app, "anthropic", *[slip] * 4)
    assert (replay.turn.failure.code, len(replay.requests)) == ("output_invalid", 5)
