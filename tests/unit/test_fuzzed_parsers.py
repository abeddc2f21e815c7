"""The parsers give the right answer or a clear refusal, whatever they are fed. See `make fuzz`."""

import json
import re
from itertools import groupby, pairwise

from hypothesis import example, given
from hypothesis import strategies as st

from turngate.cli.transcripts import read_conversations
from turngate.contracts import pb
from turngate.contracts.config import OpenModelProfile
from turngate.contracts.errors import SetupError
from turngate.providers.open_models import Splitter
from turngate.providers.sse import EventParser

CUTS = st.lists(st.integers(0, 300), max_size=20)


def cut(whole, points):
    return [whole[start:end] for start, end in pairwise([0, *sorted(points), None])]


def made_of(pieces, other):
    return st.lists(st.sampled_from(pieces) | other, max_size=24)


def events_by_the_standard(stream):
    """As the HTML standard reads an event stream, but for the spaces around each line's data."""
    *lines, _unfinished = re.split(b"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf"))
    events, data = [], []
    for line in lines:
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.strip())
        elif data and not line:
            events.append(b"\n".join(data).decode(errors="replace"))
            data = []
    return events


SSE = [b"data:", b"data: ", b"data", b"event: x", b":", b"\n", b"\n\n", b"\r\n", b"\r", b"\xc3\xa9"]


@given(st.sampled_from([b"", b"\xef\xbb\xbf"]), made_of(SSE, st.binary(max_size=3)), CUTS)
@example(b"", [b"data: a\r\rdata: b\r\r"], [])
@example(b"", [b"data: a\r\ndata: b\r\n\r\n"], [8, 8])
def test_server_sent_events_are_read_as_the_standard_says_wherever_they_are_cut(
    mark, pieces, points
):
    stream, parser = mark + b"".join(pieces), EventParser()
    found = [event for chunk in cut(stream, points) for event in parser.feed(chunk)]
    assert found == events_by_the_standard(stream)


TOOLS = {"lookup": {"properties": {"key": {"type": "string"}}}}
MARKUP = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_", "<", "`", "```", "~~~", "\n"),
    *('{"name": "lookup"', '{"name": "other"', '{"name": ["lookup"]', ', "arguments": ', "{}", "}"),
    *("<function=lookup>", "</function>", "<parameter=key>", "<parameter=n>", "</parameter>"),
    *("[", "]", "null", '"', " ", "1e999", '<tool_call>{"name": "lookup"}</tool_call>'),
]
TEXTS = made_of(MARKUP, st.text(max_size=3)).map("".join)


def split(chunks, **profile):
    splitter = Splitter(OpenModelProfile(**profile), TOOLS, "")
    pieces = [piece for chunk in chunks for piece in splitter.feed(chunk)]
    last, carry = splitter.end()
    found = []
    for kind, run in groupby((p for p in pieces + last if p.text or p.name), lambda p: p.kind):
        same = list(run)
        found += same if kind == "call" else [(kind, "".join(piece.text for piece in same))]
    return found, carry


@given(TEXTS, CUTS, st.booleans())
def test_tags_and_calls_in_text_are_found_the_same_wherever_it_is_cut(text, points, is_thinking):
    whole = split([text], starts_thinking=is_thinking)
    assert split(cut(text, points), starts_thinking=is_thinking) == whole
    assert all(piece.name == "lookup" for piece in whole[0] if not isinstance(piece, tuple))


@given(TEXTS, CUTS)
def test_text_with_no_opening_tag_comes_through_whole(text, points):
    while re.search("<think>|<tool_call>", text):
        text = re.sub("<think>|<tool_call>", "", text)
    assert split(cut(text, points)) == ([("message", text)] * bool(text), "")


ROLES = ["system", "user", "assistant", "tool", "function"]
KEYS = [
    *("role", "content", "messages", "tool_calls", "tool_call_id", "function", "function_call"),
    *("id", "name", "arguments", "type", "image_url", "url", "file", "file_data", "input_audio"),
    *(
        field.json_name
        for message in (pb.HistoryItem, pb.InputTaken, pb.ModelStep, pb.Part, pb.Blob)
        for field in message.DESCRIPTOR.fields
    ),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=8,
)
MESSAGES = st.builds(
    lambda role, rest: rest | {"role": role},
    st.sampled_from(ROLES),
    st.dictionaries(st.sampled_from(KEYS[1:9]), VALUES, max_size=3),
)


DEEP = st.builds(
    lambda role, depth: f'{{"role": "{role}", "content": {"[" * depth}1{"]" * depth}}}',
    st.sampled_from(ROLES),
    st.integers(0, 3000),
)


@given(st.lists((MESSAGES | VALUES).map(json.dumps) | DEEP, min_size=1, max_size=3))
def test_a_file_to_import_is_read_or_refused_by_name(tmp_path, lines):
    path = tmp_path / "chat.jsonl"
    path.write_text("\n".join(lines))
    try:
        conversations = read_conversations(path)
    except SetupError as error:
        assert str(error).startswith(f"{path}: ")
    else:
        for conversation in conversations:
            request = pb.CreateSessionRequest(history=conversation.items)
            assert len(request.history) == len(conversation.places)
