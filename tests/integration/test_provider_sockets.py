"""The choice of transport for Responses, and when a delta is sent."""

from turngate.testing import Call, Fault, Reply

STEP = Reply("Looking. ", [Call("lookup", {"key": "a"})], reasoning="Hm.")


def is_delta(request):
    return "previous_response_id" in request.body


async def test_request_bytes_stay_flat_over_thirty_steps(deploy):
    app = await deploy("openai-responses", providers={"sim": {"transport": "ws-delta"}})
    await app.run(*[STEP] * 30, "Done", tools=["lookup"], instructions="Always sent.")
    first, *rest = app.sim.requests
    assert (is_delta(first), len(rest), len({request.size for request in rest})) == (False, 30, 1)
    assert all(request.body["instructions"] == "Always sent." for request in rest)
    assert len(rest[-1].messages) == 61


async def test_each_resend_is_admitted_and_none_waits(deploy):
    app = await deploy("openai-responses")
    app.sim.forgets_responses = True
    turn = await app.run(STEP, Fault("drop"), "Done", tools=["lookup"])
    sent = [(request.transport, is_delta(request)) for request in app.sim.requests]
    assert sent == [
        ("websocket", False),
        ("websocket", True),
        ("websocket", False),
        ("http", False),
    ]
    assert [record.outcome for record in await app.usage()] == [
        "completed",
        "failed",
        "failed",
        "completed",
    ]
    assert (turn.output, turn.execution_generation) == ("Done", 1)
