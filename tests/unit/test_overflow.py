"""A prompt that is too long leads to a summary, in whatever words the provider says so."""

import json

import pytest

from turngate.providers import failures


def kind_of(status, error):
    return failures.from_response(status, json.dumps(error).encode(), {}).kind


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum prompt length is 8000 but the request contains 9100 tokens.",
        "Input is too long for requested model.",
        "Please reduce the length of the messages or completion.",
        "Your input exceeds the context window of this model.",
        "The input (9100 tokens) is longer than the model's context length (8000 tokens).",
        "invalid params, context window exceeds limit",
        "input length and `max_tokens` exceed context limit: 7000 + 2000 > 8000",
    ],
)
def test_known_wordings_are_an_overflow_in_any_envelope(message):
    relayed = {"message": "Provider returned error", "metadata": {"raw": message}}
    envelopes = [
        {"error": {"message": message}},
        {"code": "x", "error": message},
        {"detail": message},
    ]
    assert {kind_of(400, each) for each in (*envelopes, {"error": relayed})} == {"overflow"}


def test_a_request_over_the_limit_for_a_whole_minute_is_an_overflow_and_others_wait():
    error = {"code": "rate_limit_exceeded", "message": "Request too large for model `m` on TPM"}
    assert kind_of(413, {"error": error}) == "overflow"
    assert (
        kind_of(429, {"error": error | {"message": "Too many tokens, please wait"}})
        == "rate_limited"
    )


@pytest.mark.parametrize(
    ("status", "error", "may_be"),
    [
        (400, {"message": "Nope."}, True),
        (422, {"message": {"detail": [{"msg": "Nope."}]}}, True),
        (400, {"message": "The image and the schema exceed the allowed tokens"}, True),
        (500, {"message": "The context of this slot is not enough"}, True),
        (500, {"message": "context deadline exceeded"}, False),
        (500, {"message": "Nope."}, False),
        (404, {"message": "Nope."}, False),
        (400, {"message": "Invalid `signature` in `thinking` block"}, False),
        (400, {"code": "content_filter"}, False),
    ],
)
def test_a_rejection_that_names_another_cause_is_no_overflow(status, error, may_be):
    failure = failures.from_response(status, json.dumps({"error": error}).encode(), {})
    assert failure.may_be_overflow == may_be
