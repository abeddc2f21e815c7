"""Opt-in: a real model, at any endpoint.

    REAL_MODEL_URL=http://127.0.0.1:8089/v1 REAL_MODEL=smollm2 pytest tests/integration/test_real_model.py

REAL_MODEL_KEY is its key, and REAL_MODEL_APIS the protocols to try. The default is all that can be:
`openai-completions` needs REAL_MODEL_TEMPLATE, the file with the model's chat template. With
REAL_MODEL_WINDOW, a small context that the server really has, its overflow is tried too.
"""

import json
import math
import os

import aiohttp
import pytest
from aiohttp import web

from support.providers import APIS
from turngate.client import pb

URL = os.environ.get("REAL_MODEL_URL", "")
TEMPLATE = os.environ.get("REAL_MODEL_TEMPLATE")
USUAL_APIS = " ".join([*APIS, *["openai-completions"] * bool(TEMPLATE)])
pytestmark = [
    pytest.mark.skipif(not URL, reason="REAL_MODEL_URL is not set"),
    pytest.mark.parametrize("api", os.environ.get("REAL_MODEL_APIS", USUAL_APIS).split()),
]


@pytest.fixture
async def tapped(deploy, api):
    """A deployment, and the usage that the server reported for each call, read off the wire."""
    reports = []

    async def forward(request):
        headers = {
            k: v for k, v in request.headers.items() if k.lower() not in ("host", "content-length")
        }
        url = f"{URL}/{request.match_info['path']}"
        async with (
            aiohttp.ClientSession() as http,
            http.post(url, data=await request.read(), headers=headers) as upstream,
        ):
            body = await upstream.read()
        reports.append(usage := {})
        for line in body.splitlines():
            frame = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            usage |= (frame.get("response") or frame.get("message") or frame).get("usage") or {}
        return web.Response(status=upstream.status, body=body, content_type=upstream.content_type)

    tap = web.Application()
    tap.add_routes([web.post("/v1/{path:.+}", forward)])
    await (runner := web.AppRunner(tap)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    provider = {"base_url": f"http://127.0.0.1:{runner.addresses[0][1]}/v1"}
    provider |= {"api_key_env": "REAL_MODEL_KEY"} if "REAL_MODEL_KEY" in os.environ else {}
    price = {"input": 1, "output": 5, "cache_read": 0.125, "cache_write": 1}
    model = {"upstream": os.environ["REAL_MODEL"], "max_output_tokens": 200, "price": price}
    if api == "openai-completions":
        model["chat_template"] = os.path.abspath(TEMPLATE)
    yield await deploy(api, providers={"sim": provider}, models={"sim": model}), reports
    await runner.cleanup()


def price_of(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    within, beside = details.get("cached_tokens", 0), usage.get("cache_read_input_tokens", 0)
    prompt = usage.get("prompt_tokens", usage.get("input_tokens", 0)) + usage.get(
        "cache_creation_input_tokens", 0
    )
    output = usage.get("completion_tokens", usage.get("output_tokens", 0))
    return math.ceil(prompt - within + (within + beside) * 0.125 + output * 5)


async def test_a_conversations_debits_are_the_reported_usage_times_the_price(tapped):
    app, reports = tapped
    session = await app.session(
        instructions="Answer in one short sentence.", temperature=0, max_output_tokens=40
    )
    for text in (
        "My name is Ada. Say hello.",
        "What is the capital of France?",
        "What is my name?",
    ):
        turn = await session.run(text)
        print(f"{text} -> {turn.output!r}, {turn.charged_micros} micros, {reports[-1]}")
        assert turn.output.strip()
    records = await app.usage()
    assert [(r.charged_micros, r.estimated) for r in records] == [
        (price_of(usage), False) for usage in reports
    ]
    assert (await app.account()).balance_micros == 100_000_000 - sum(map(price_of, reports))


@pytest.mark.skipif("REAL_MODEL_WINDOW" not in os.environ, reason="REAL_MODEL_WINDOW is not set")
async def test_a_real_overflow_is_recovered(tapped):
    app, _ = tapped
    session = await app.session(
        instructions="Reply with the word OK.", temperature=0, max_output_tokens=16
    )
    # Each input takes about a third of the window, and the configured window is far larger.
    sentences = int(os.environ["REAL_MODEL_WINDOW"]) // 30
    for number in range(4):
        turn = await session.run(
            f"Note {number}. " + "The river runs past the old stone mill. " * sentences
        )
        assert turn.state == pb.TURN_STATE_COMPLETED
    print(done := await app.events(session.id, "context_compacted"))
    assert {compaction.trigger for compaction in done} == {"overflow"}
