"""Whatever a turn goes through, its response's stream is in order and holds no void text."""

import json
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from support.responses import check_stream, text_of
from turngate.api.http.responses.output import Output
from turngate.contracts import pb
from turngate.db.queries.responses import ResponseRow

SETTINGS = json.dumps({"background": True, "reasoning": {"summary": "auto"}})
ROW = ResponseRow(
    "resp",
    "",
    "",
    "",
    0,
    0,
    b"",
    datetime.now(UTC),
    False,
    False,
    "",
    False,
    SETTINGS,
    b"",
    None,
    None,
)
# A segment is reasoning or a message, with its deltas and an end that was never streamed.
segments = st.tuples(
    st.booleans(),
    st.lists(st.sampled_from([" ", "a", "b "]), max_size=3),
    st.sampled_from(["", "z"]),
)
calls = st.tuples(st.lists(segments, max_size=3), st.booleans())


@settings(max_examples=60)
@given(st.lists(calls, max_size=4))
def test_the_final_text_is_that_of_the_calls_that_were_kept(model_calls):
    events, kept = [], ""
    for number, (said, is_void) in enumerate(model_calls):
        messages = []
        for index, (is_reasoning, deltas, rest) in enumerate(said):
            kind, name = "reasoning_delta" if is_reasoning else "text_delta", f"{number}.{index}"
            events += [{kind: {"message_id": name, "text": text}} for text in deltas]
            if not is_reasoning and (text := "".join(deltas) + rest).strip():
                messages.append(
                    {"message_completed": {"message_id": name, "content": [{"text": text}]}}
                )
                kept += "" if is_void else text
        after = [
            {"tool_called": {"id": "call"}},
            {"context_measured": {}},
            {"tool_finished": {"call_id": "call"}},
        ]
        events += [{"output_discarded": {}}] if is_void else messages + after
    output = Output(ROW)
    for event in [*events, {"turn_changed": {"state": pb.TURN_STATE_COMPLETED}}]:
        output.add(pb.Event(**event))
    assert text_of(check_stream(output.take_events())) == kept
