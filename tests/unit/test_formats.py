"""Stored JSON keeps the keys that releases have written, whatever the classes are called."""

import json
from dataclasses import asdict

from turngate.contracts.money import Price, Tariff, Usage
from turngate.contracts.progress import ContextState, PendingCall, PendingInput, Progress, Search
from turngate.contracts.turns import End, State
from turngate.db.formats import PROGRESS
from turngate.rules.prompts import PromptRecord, View

TIME = "2027-01-01T00:00:00Z"
ENDING = {
    "state": "completed",
    "stop_reason": "answered",
    "code": "internal_error",
    "message": "Why",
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


def unless_empty(value):
    """The fields, at any depth, that are not false, zero, empty or absent."""
    if isinstance(value, dict):
        return {name: kept for name, field in value.items() if (kept := unless_empty(field))}
    return value if not isinstance(value, tuple) or any(value) else None


def test_the_defaults_that_sparse_formats_leave_out_are_those_that_were_stored():
    with_defaults = (
        *(Progress(), PendingInput(""), PendingCall("", 0, ""), Search(()), End(State.COMPLETED)),
        *(ContextState(), PromptRecord(), View(""), Usage(), Tariff({}), Price({})),
    )
    assert [kept for each in with_defaults if (kept := unless_empty(asdict(each)))] == [
        {"priority": "next"},
        {"state": "new"},
        {"state": "completed"},
        {"counts_tokens": True},
    ]
