"""Opt-in: replay any folder of recorded provider streams through the whole stack.

    RECORDED_STREAMS=path/to/folder pytest tests/integration/test_recorded_streams.py

Each `NAME.sse`, at any depth, is the body of one response. `NAME.json` beside it has its `protocol`
(`openai-chat`, `openai-responses` or `anthropic`) and, under `expected`:

    text                All visible text, joined with nothing between.
    tool_calls          The calls for the client to run: `name` and parsed `arguments`.
    usage               `input`, `cache_read`, `cache_write` and `output` tokens, or null.
    end                 `answer`, `tool_calls`, `length`, `refusal`, `pause`, `error` or
                        `builtin_call`.
    send_back           Blocks that the next request must have, in order, with these fields.

And where they apply:

    may_send_back       Blocks that may be left out, but not changed.
    builtin_calls       The vendor's own item types that the client is asked to act on.
    error               With `code`, and `model_fault`: whether asking again can work.
    web_searches        Their number.
    provider_tool_uses  The number of uses of each provider-run tool.
    reported_cost_usd   The cost that the vendor states.
"""

import json
import os
from pathlib import Path

import pytest

from support.recordings import check, replaying

FOLDER = os.environ.get("RECORDED_STREAMS")
STREAMS = sorted(Path(FOLDER).rglob("*.sse")) if FOLDER else []
pytestmark = pytest.mark.skipif(not FOLDER, reason="RECORDED_STREAMS is not set")


@pytest.fixture(scope="module")
async def app(stack, tmp_path_factory):
    async with replaying(stack, tmp_path_factory.mktemp("recordings")) as app:
        yield app


def test_the_folder_has_streams():
    assert STREAMS


@pytest.mark.parametrize("path", STREAMS, ids=[path.stem for path in STREAMS])
async def test_a_recorded_stream_is_read_billed_and_sent_back(app, path):
    described = json.loads(path.with_suffix(".json").read_bytes())
    await check(app, described["protocol"], path.read_bytes(), described["expected"])
