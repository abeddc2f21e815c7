"""A provider on one protocol and transport, with the simulator behind it."""

import json
import os
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from turngate.contracts.config import ProviderConfig
from turngate.contracts.history import Text, ToolOutput, UserMessage
from turngate.contracts.models import Model, ModelRequest, ProviderFailure, ToolSpec
from turngate.contracts.money import Tariff
from turngate.providers.exchange import PROTOCOLS, Exchange
from turngate.providers.http import http_client
from turngate.providers.provider import Provider
from turngate.testing import Simulator

APIS = ["openai-chat", "openai-responses", "anthropic"]
WIRES = ["openai-chat", "anthropic", "http-sse", "ws-full", "ws-delta"]
LOOKUP = ToolSpec(
    "lookup", "Look up.", {"type": "object", "properties": {"key": {"type": "string"}}}
)
MODEL = Model("name", "provider", "upstream", 100_000, 1000, Tariff({}))
REQUEST = ModelRequest(
    MODEL, "Be brief.", [UserMessage((Text("hi"),))], 1000, "mc", "cache", tools=[LOOKUP]
)


def results_for(step):
    return [ToolOutput(call.wire_id, (Text("result"),)) for call in step.calls]


def exchange(api, request=REQUEST, emit=lambda delta: None, **settings):
    config = ProviderConfig(**{"api": api, "base_url": "http://127.0.0.1:9/v1", **settings})
    return Exchange(config, request, PROTOCOLS[api].body(config, request), "", emit)


def decode(api, frames, request=REQUEST, emit=lambda delta: None, **settings):
    """The reply that these frames add up to."""
    conversation = exchange(api, request, emit, **settings)
    conversation._take([f if isinstance(f, str) else json.dumps(f) for f in frames], 0)
    assert conversation.builder.finish
    return conversation.builder.build()


class Wire:
    key = "sk-secret-key"

    def __init__(self, name):
        self.request, self.deltas, self.rest = REQUEST, [], lambda: None
        self.transport = "websocket" if name.startswith("ws") or name == "auto" else "http"
        self._settings = (
            {"api": name} if name in APIS else {"api": "openai-responses", "transport": name}
        )
        self._cleanup = AsyncExitStack()

    async def __aenter__(self):
        self.sim = self._cleanup.enter_context(Simulator())
        self._cleanup.enter_context(mock.patch.dict(os.environ, SIM_KEY=self.key))
        self._http = await self._cleanup.enter_async_context(http_client())
        self.configure(base_url=self.sim.url, api_key_env="SIM_KEY")
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()
        assert [request.rejection for request in self.sim.requests if request.rejection] == []

    def configure(self, **settings):
        self._settings |= settings
        self.provider = Provider(ProviderConfig(**self._settings), Path(), self._http)
        self._cleanup.push_async_callback(self.provider.close)

    async def call(self, *script, **changes):
        self.sim.script(*script)
        self.deltas.clear()
        request = replace(self.request, **changes)
        return await self.provider.call(request, self.deltas.append, self.rest)

    async def failure(self, *script, **changes):
        with pytest.raises(ProviderFailure) as caught:
            await self.call(*script, **changes)
        return caught.value

    def streamed(self, reasoning=False):
        return "".join(delta.text for delta in self.deltas if delta.is_reasoning == reasoning)
