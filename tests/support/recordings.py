"""Replaying a provider's stream through the whole stack, and judging what came of it."""

import json
import math
from collections import Counter, deque
from contextlib import asynccontextmanager
from decimal import Decimal

from aiohttp import web

from turngate.client import pb
from turngate.testing import Reply, Request
from turngate.testing.simulator.server import _answer

from .deployment import PRICE, Deployment, model

PATHS = {
    "/chat/completions": "openai-chat",
    "/responses": "openai-responses",
    "/messages": "anthropic",
}
FEES = {"web_search": 0.01, "file_search": 0.0025, "code_execution": 0.03, "generated_image": 0.04}
FEE_MICROS = {
    "web_searches": 10_000,
    "file_searches": 2_500,
    "code_executions": 30_000,
    "generated_images": 40_000,
}
LATER_ANSWER = "A later answer."


def sse(frames):
    return "".join(
        f"data: {f if isinstance(f, str) else json.dumps(f)}\n\n" for f in frames
    ).encode()


class Player:
    """Answers with the queued bodies, and then with a plain answer. It keeps each request."""

    def __init__(self):
        self.queue = deque()
        self.requests = []

    async def answer(self, http):
        self.requests.append(await http.json())
        if self.queue:
            body = self.queue.popleft()
        else:
            request = Request(PATHS[http.path], "http", {"model": "m"}, 0, {}, {})
            frames = _answer(request, Reply(LATER_ANSWER)).frames()
            body = sse(frame for frame in frames if isinstance(frame, dict))
        return web.Response(body=body, content_type="text/event-stream")


@asynccontextmanager
async def replaying(stack, folder):
    """A deployment with two models on each protocol: `API` at our price, and `API listed`."""
    player, server = Player(), web.Application(client_max_size=2**26)
    server.add_routes([web.post(path, player.answer) for path in PATHS])
    await (runner := web.AppRunner(server)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    providers, models = {}, {}
    for api in PATHS.values():
        vendor, listed = (
            ("anthropic", "claude-haiku-4-5") if api == "anthropic" else ("openai", "gpt-4.1")
        )
        providers[api] = {"api": api, "base_url": url, "transport": "http-sse"}
        providers[f"{api} listed"] = providers[api] | {"catalog": vendor}
        models[api] = model(provider=api, context_window=2_000_000, price=PRICE | FEES)
        models[f"{api} listed"] = {"provider": f"{api} listed", "upstream": listed}
    app = Deployment(stack, folder)
    try:
        await app.start(providers=providers, models=models)
        app.player = player
        yield app
    finally:
        await app.close()
        await runner.cleanup()


class Replay:
    """One turn whose first model call gets the stream, and one more turn after it."""

    async def run(self, app, model_name, *bodies):
        app.player.requests.clear()
        app.player.queue = deque(bodies)
        session = await app.session(model=model_name)
        self.turn = await (await session.start("go")).wait()
        assert (await session.run("go on")).output == LATER_ANSWER
        self.requests = list(app.player.requests)
        rows = await app.sql(
            """SELECT body FROM ledger WHERE kind = 'usage_recorded' AND session_id = $1
               ORDER BY sequence""",
            session.id,
        )
        self.record = pb.BillingEvent.FromString(rows[0]["body"]).usage_recorded
        self.events = []
        for event in await app.events(session.id):
            self.events.append(event)
            if event.HasField("context_measured") or event.HasField("output_discarded"):
                break
        return self

    def of_first_call(self, kind):
        return [getattr(event, kind) for event in self.events if event.HasField(kind)]

    @property
    def sent_back(self):
        """Whatever the second request has of the first reply, in the form that recordings use."""
        request = self.requests[1]
        if "input" in request:
            return request["input"]
        blocks = []
        for message in request["messages"]:
            if message["role"] == "assistant":
                blocks += message.get("reasoning_details", ())
                if "reasoning_content" in message:
                    blocks.append(
                        {"type": "reasoning_content", "text": message["reasoning_content"]}
                    )
                blocks += message["content"] if isinstance(message["content"], list) else ()
        return blocks


async def check(app, api, body, expected):
    """`expected` is as `test_recorded_streams` describes it."""
    replay = await Replay().run(app, api, body)
    if expected["end"] == "error":
        _check_error(replay, expected)
    else:
        _check_output(replay, expected)
        _check_sent_back(replay, expected)
    _check_bill(replay, expected, is_in_us=b'"inference_geo":"us"' in body.replace(b" ", b""))
    if "reported_cost_usd" in expected:
        record = (await Replay().run(app, f"{api} listed", body)).record
        assert record.cost_micros == math.ceil(Decimal(str(expected["reported_cost_usd"])) * 10**6)
    return replay


def _check_error(replay, expected):
    assert replay.of_first_call("tool_called") == []
    assert replay.turn.output in ("", LATER_ANSWER)
    if expected["error"]["model_fault"]:
        assert replay.turn.output == LATER_ANSWER
    elif expected["error"].get("code") == "400" and replay.of_first_call("output_discarded"):
        # The request was at fault, and the account could read what had been streamed.
        assert (replay.record.outcome, replay.record.charged_micros > 0) == ("cut", True)
    else:
        assert (replay.record.outcome, replay.record.charged_micros) == ("failed", 0)


def _check_output(replay, expected):
    turn, text = replay.turn, expected["text"]
    messages = replay.of_first_call("message_completed")
    assert "".join(part.text for m in messages for part in m.content).strip() == text.strip()
    assert "".join(delta.text for delta in replay.of_first_call("text_delta")) == text
    calls = replay.of_first_call("tool_called")
    if expected["end"] == "builtin_call":
        # The model is told that there is no such tool.
        assert (len(calls), turn.output) == (len(expected["builtin_calls"]), LATER_ANSWER)
        return
    made = [{"name": call.name, "arguments": json.loads(call.arguments_json)} for call in calls]
    assert made == expected["tool_calls"]
    reasons = {"length": pb.STOP_REASON_TRUNCATED, "refusal": pb.STOP_REASON_REFUSED}
    assert turn.stop_reason == reasons.get(expected["end"], pb.STOP_REASON_ANSWERED)
    goes_on = expected["end"] in ("tool_calls", "pause") or (
        expected["end"] == "answer" and not text
    )
    assert (turn.output == LATER_ANSWER) == goes_on
    uses = expected.get("provider_tool_uses", {})
    assert len(replay.of_first_call("provider_tool_used")) == sum(uses.values())


def _check_sent_back(replay, expected):
    def has(block, wanted):
        return all(block.get(name) == value for name, value in wanted.items())

    rest = iter(replay.sent_back)
    for wanted in expected["send_back"]:
        assert any(has(block, wanted) for block in rest), f"a {wanted['type']} did not go back"
    for optional in expected.get("may_send_back", ()):
        alike = [block for block in replay.sent_back if block["type"] == optional["type"]]
        assert not alike or any(has(block, optional) for block in alike)


def _check_bill(replay, expected, is_in_us):
    record, tokens = replay.record, expected["usage"]
    if tokens is None:
        assert record.estimated or not record.usage.input_tokens
        return
    assert not record.estimated
    assert {name: getattr(record.usage, f"{name}_tokens") for name in tokens} == tokens
    billed, uses = Counter(), expected.get("provider_tool_uses", {})
    for line in record.line_items:
        billed[line.meter] += line.quantity
    runs_code = any("code_" in name or name == "shell" for name in uses)
    assert (billed["code_executions"] > 0) == runs_code
    assert billed["web_searches"] == expected.get("web_searches", 0)
    assert billed["file_searches"] == uses.get("file_search", 0)
    assert billed["generated_images"] == uses.get("image_generation", 0)
    cost = sum(count * Decimal(str(PRICE[name])) for name, count in tokens.items())
    cost *= Decimal("1.1") if is_in_us else 1
    cost += sum(billed[meter] * micros for meter, micros in FEE_MICROS.items())
    assert record.cost_micros == math.ceil(cost)
    assert record.charged_micros == record.cost_micros * (record.outcome != "failed")
