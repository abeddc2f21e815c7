"""The choice of transport for Responses, and when a delta is sent."""

from dataclasses import replace

import pytest

from support.providers import Wire, results_for
from support.waiting import until
from turngate.contracts.history import Step, Text, UserMessage
from turngate.contracts.models import FailureClass
from turngate.testing import Call, Fault, Reply

STEP = Reply("Looking. ", [Call("lookup", {"key": "a"})], reasoning="Hm.")


async def first_step(wire):
    step = Step("", "", (await wire.call(STEP)).blocks)
    return [*wire.request.items, step, *results_for(step)]


def is_delta(request):
    return "previous_response_id" in request.body


@pytest.mark.parametrize(
    "change",
    [
        lambda items: {"instructions": "Other."},
        lambda items: {"max_output_tokens": 999},
        lambda items: {"tools_off": True},
        lambda items: {"cache_key": "another account's session"},
        lambda items: {"items": [UserMessage((Text("edited"),)), *items[1:]]},
        lambda items: {
            "items": [items[0], replace(items[1], blocks=items[1].blocks[1:]), *items[2:]]
        },
    ],
)
async def test_any_other_change_sends_everything(change):
    async with Wire("ws-delta") as wire:
        items = await first_step(wire)
        await wire.call("ok", **({"items": items} | change(items)))
        assert (is_delta(wire.sim.requests[1]), len(wire.sim.requests[1].messages)) == (False, 3)


@pytest.mark.parametrize(
    ("transport", "ability", "expected"),
    [
        ("auto", "delta", ("websocket", True)),
        ("ws-delta", "full", ("websocket", False)),
        ("ws-full", "delta", ("websocket", False)),
        ("ws-delta", "none", ("http", False)),
        ("http-sse", "delta", ("http", False)),
    ],
)
async def test_the_transport_is_narrowed_to_what_the_provider_can_do(transport, ability, expected):
    async with Wire(transport) as wire:
        wire.configure(websocket=ability)
        await wire.call("ok", items=await first_step(wire))
        assert (wire.sim.requests[1].transport, is_delta(wire.sim.requests[1])) == expected


async def test_auto_falls_back_at_once_and_comes_back_after_its_cool_down():
    async with Wire("auto") as wire:
        wire.sim.accepts_websockets = False
        await wire.call("by SSE")
        wire.sim.accepts_websockets = True
        await wire.call("still by SSE")
        assert [request.transport for request in wire.sim.requests] == ["http", "http"]
        wire.configure(websocket_cooldown_seconds=0.05)
        assert (await wire.failure(Fault("drop"))).resend

        async def is_back():
            await wire.call("ok")
            return wire.sim.requests[-1].transport == "websocket"

        await until(is_back)


async def test_a_pinned_socket_fails_rather_than_fall_back():
    async with Wire("ws-delta") as wire:
        wire.sim.accepts_websockets = False
        assert (await wire.failure()).refused
        wire.sim.accepts_websockets = True
        failure = await wire.failure(Fault("drop"))
        assert (failure.kind, failure.resend) == (FailureClass.TRANSIENT, False)
        await wire.call("ok")
        assert {request.transport for request in wire.sim.requests} == {"websocket"}
