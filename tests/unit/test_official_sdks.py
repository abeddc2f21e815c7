"""The vendors' own SDKs judge the simulator's frames and our requests."""

import json
from collections.abc import Iterable
from dataclasses import replace

import aiohttp
import anthropic
import openai
import pytest
from anthropic._constants import ANTHROPIC_API_VERSION
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses import ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from support.providers import APIS, Wire, results_for
from turngate.contracts.history import Artifact, Step, Text, UserMessage
from turngate.contracts.models import InlineImage
from turngate.providers.anthropic import API_VERSION
from turngate.testing import Call, Reply, Simulator

REPLY = Reply(
    "Two words", [Call("lookup", {"key": "a"})], reasoning="Hm.", search=["https://example.com"]
)
HI = [{"role": "user", "content": "hi"}]
REQUEST_TYPES = {
    "openai-chat": CompletionCreateParamsStreaming,
    "openai-responses": ResponseCreateParamsStreaming,
    "anthropic": MessageCreateParamsStreaming,
}


def test_the_openai_sdk_parses_chat_and_responses_frames():
    with (
        Simulator(REPLY, REPLY, REPLY) as sim,
        openai.OpenAI(base_url=sim.url, api_key="none") as sdk,
    ):
        with sdk.chat.completions.stream(model="m", messages=HI) as stream:
            for event in stream:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
            message = stream.get_final_completion().choices[0].message
        assert (message.content, message.tool_calls[0].function.arguments) == (
            "Two words",
            '{"key": "a"}',
        )
        with sdk.responses.stream(model="m", input=HI) as stream:
            assert stream.get_final_response().output_text == "Two words"
        with sdk.responses.connect() as socket:
            socket.response.create(model="m", input=HI)
            adapter = TypeAdapter(ResponseStreamEvent)
            while (
                event := adapter.validate_json(socket.recv_bytes())
            ).type != "response.completed":
                pass
        assert event.response.output[-1].arguments == '{"key": "a"}'


def test_the_anthropic_sdk_parses_messages_frames():
    with Simulator(REPLY) as sim:
        sdk = anthropic.Anthropic(base_url=sim.url.removesuffix("/v1"), api_key="none")
        with sdk, sdk.messages.stream(model="m", max_tokens=99, messages=HI) as stream:
            message = stream.get_final_message()
    anthropic.types.Message.model_validate(message.to_dict())
    kinds = ["thinking", "server_tool_use", "web_search_tool_result", "text", "tool_use"]
    assert ([block.type for block in message.content], message.content[-1].input) == (
        kinds,
        {"key": "a"},
    )
    assert API_VERSION == ANTHROPIC_API_VERSION


def solid(value):
    """Pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, anthropic.BaseModel):
        assert not value.model_extra
        return value.to_dict()
    if isinstance(value, dict):
        return {name: solid(item) for name, item in value.items()}
    return (
        [solid(item) for item in value]
        if isinstance(value, Iterable) and not isinstance(value, str)
        else value
    )


@pytest.mark.parametrize("api", APIS)
async def test_our_requests_fit_the_sdks_types(api):
    async with Wire("http-sse" if api == "openai-responses" else api) as wire:
        wire.configure(dialect="openai")
        step = Step(
            "",
            "",
            (
                await wire.call(replace(REPLY, reasoning="" if api == "openai-chat" else "Hm."))
            ).blocks,
        )
        shown = UserMessage((Text("See:"), Artifact("art", "image/png", 1, "")))
        await wire.call(
            "ok",
            items=[*wire.request.items, step, *results_for(step), shown],
            images={"art": InlineImage("image/png", "AAAA")},
            tools_off=True,
            reasoning_effort="high",
            service_tier="priority",
            output_schema={"type": "object"},
        )
    body = wire.sim.requests[1].body
    for item in body.get("input", ()):
        assert "id" not in item
        # The SDK's type is for items that the provider has stored, and so demands their id.
        item.update({"id": "placeholder"} if item["type"] == "reasoning" else {})
    # Unknown keys would be dropped, and so show as a difference.
    assert solid(TypeAdapter(REQUEST_TYPES[api]).validate_python(body)) == body


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([*HI, {"role": "tool", "tool_call_id": "x", "content": ""}], "no call precedes"),
        (
            [
                *HI,
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "x", "function": {"name": "f", "arguments": "{}"}}],
                },
                *HI,
            ],
            "no results",
        ),
        ([*HI, {"role": "assistant", "content": None}], "needs content"),
        ([], "at least one"),
    ],
)
async def test_the_simulator_refuses_a_malformed_conversation(messages, problem):
    with Simulator() as sim:
        body = {"model": "m", "stream": True, "messages": messages}
        async with (
            aiohttp.ClientSession() as http,
            http.post(f"{sim.url}/chat/completions", json=body) as response,
        ):
            assert (response.status, problem in json.dumps(await response.json())) == (400, True)
