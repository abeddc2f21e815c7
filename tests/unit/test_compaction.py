"""What compaction keeps, and how a transcript is cut."""

from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from turngate.contracts import history
from turngate.rules import compaction


@st.composite
def contexts(draw):
    items = []
    for calls in draw(st.lists(st.integers(-1, 3), min_size=1, max_size=20)):
        text = (history.Text("x" * draw(st.integers(1, 2000))),)
        asked = tuple(history.Call(f"{len(items)}.{n}", "f", "{}", "") for n in range(calls))
        items.append(history.UserMessage(text) if calls < 0 else history.Step("", "", asked))
        items += [history.ToolOutput(call.id, text) for call in asked]
    return [history.Entry(position, "turn", item) for position, item in enumerate(items, 1)]


@given(contexts(), st.integers(0, 10_000))
def test_compaction_keeps_new_input_and_never_parts_a_call_from_its_result(entries, room):
    plan = compaction.split_context(entries, "turn", room, 0)
    kept = [entry.item for entry in plan.kept]
    calls = [call.id for item in kept if isinstance(item, history.Step) for call in item.calls]
    assert calls == [item.call_id for item in kept if isinstance(item, history.ToolOutput)]
    assert sorted([*plan.kept, *chain(*plan.dropped)], key=lambda e: e.position) == entries
    assert not isinstance(entries[-1].item, history.UserMessage) or plan.kept[-1] == entries[-1]


@given(st.text(), st.integers(8, 50))
def test_the_parts_of_a_transcript_add_up_to_all_of_it(text, size):
    data, parts = text.encode(), []
    while (done := len("".join(parts).encode())) < len(data):
        parts.append(compaction.next_part(data, done, size))
        assert 0 < len(parts[-1].encode()) <= size
    assert "".join(parts) == text
