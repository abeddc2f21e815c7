"""The opt-in profile for open models."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.providers import MODEL, REQUEST, decode
from turngate.contracts.config import OpenModelProfile
from turngate.contracts.history import Call as ToolCall
from turngate.providers.open_models import escape, unescape

CALL = '<tool_call>{"name": "lookup", "arguments": {"key": "a"}}</tool_call>'
XML = "<tool_call>\n<function=lookup>\n<parameter=key>\n12\n</parameter>\n</function>\n</tool_call>"
PIECES = [
    "<think>",
    "</think>",
    CALL,
    XML,
    "```",
    "`",
    "~~~",
    "<tool_call>",
    "</tool_call>",
    "<",
    " ",
    "\n",
    "word",
    "\u2060",
    "<|im_end|>",
]


def split(*chunks, **profile):
    request = replace(REQUEST, model=replace(MODEL, profile=OpenModelProfile(**profile)))
    frames = [{"choices": [{"delta": {"content": chunk}}]} for chunk in chunks]
    reply = decode("openai-chat", [*frames, {"choices": [{"finish_reason": "stop"}]}], request)
    found = [(b.kind, b.arguments if isinstance(b, ToolCall) else b.text) for b in reply.blocks]
    return found + [("carry", reply.carry)] * bool(reply.carry)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nWhy.</think>\n\nSo.", [("reasoning", "Why."), ("message", "So.")]),
        (f"Look: {CALL}\n", [("message", "Look: "), ("call", '{"key": "a"}')]),
        (XML, [("call", '{"key": "12"}')]),
        (CALL.removesuffix("</tool_call>"), [("call", '{"key": "a"}')]),
        (f"```\n{CALL}\n```", [("message", f"```\n{CALL}\n```")]),
        (CALL.replace("lookup", "other"), [("message", CALL.replace("lookup", "other"))]),
        (f"<think>{CALL}</think>", [("reasoning", CALL)]),
        (f"~~~\n{CALL}\n~~~", [("message", f"~~~\n{CALL}\n~~~")]),
        (f"````\n```\n{CALL}\n````", [("message", f"````\n```\n{CALL}\n````")]),
        (f"`{CALL}` <think>", [("message", f"`{CALL}` <think>")]),
        (f"It`s\n{CALL}", [("message", "It`s\n"), ("call", '{"key": "a"}')]),
        (CALL[:40], [("carry", CALL[:40])]),
        ("a < b, <thin", [("message", "a < b, <thin")]),
    ],
)
def test_reasoning_and_calls_are_taken_out_of_text(text, expected):
    assert split(text) == split(*text) == expected


def test_a_template_may_have_opened_the_thinking():
    assert split("Why.</think>So.", starts_thinking=True) == [
        ("reasoning", "Why."),
        ("message", "So."),
    ]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.data())
def test_the_split_does_not_depend_on_chunk_boundaries(text, data):
    points = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    assert split(
        *(text[a:b] for a, b in zip([0, *points], [*points, len(text)], strict=True))
    ) == split(text)


@given(st.lists(st.sampled_from(PIECES) | st.text(), max_size=12).map("".join))
def test_control_tokens_are_made_inert_reversibly(text):
    assert unescape(escape(text)) == text
    assert not any(
        token in escape(text) for token in ("<|", "<think>", "<tool_call>", "</tool_call>")
    )
