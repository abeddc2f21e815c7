"""Stored JSON keeps the keys that releases have written, whatever the classes are called."""

import json

from turngate.contracts.progress import Progress
from turngate.db.formats import PROGRESS

TIME = "2027-01-01T00:00:00Z"
ENDING = {
    "state": "completed",
    "stop_reason": "answered",
    "code": None,
    "message": "",
    "output": "\0é",
}
CALL = {"call_id": "c", "position": 2, "digest": "d", "state": "action", "waits_for": "a"}
# No value here is a default.
STORED = {
    "inbox": [{"id": "in", "user": "ada", "priority": "later", "own": True, "text_bytes": 3}],
    "receipts": [CALL | {"deadline": TIME, "idempotent": True}],
    "ending": ENDING,
    "calling": "step",
    "compaction": "overflow",
    "backoff": {"reason": "retry", "until": TIME, "detail": "why"},
    "refused": ["budget", TIME],
    "wanted_hold": [1, 2],
    "carry": "<tool",
    "unknown_calls": ["d"],
    "failing": ["d", 2],
    "notes": ["Try again."],
    **dict.fromkeys(
        ["just_compacted", "missed_summary", "just_slept", "wrapping_up", "admitted"], True
    ),
    **dict.fromkeys(["has_other_user", "nudged", "loosen_sampling"], True),
    "steps": 1,
    "model_index": 2,
    "lost_attempts": 3,
    "interruptions": 4,
    "repairs": 5,
    "continuations": 6,
    "last_text": 7,
}
NESTED = {"retries": {"failures": 1}, "summary": {"model_index": 1}, "usage": {"input_tokens": 1}}


def test_progress_is_written_back_under_the_keys_that_it_was_read_from():
    written = json.loads(PROGRESS.dump(PROGRESS.load(json.dumps(STORED | NESTED))))
    for part, fields in NESTED.items():
        assert written.pop(part).items() >= fields.items()
    assert written == STORED


def test_missing_keys_take_their_defaults_and_unknown_ones_are_dropped():
    assert (
        PROGRESS.load("{}") == PROGRESS.load('{"retries": {"summary_failures": 2}}') == Progress()
    )
