"""Conversations and their items, through OpenAI's own SDK."""

import openai
import pytest

from support.responses import text_of
from turngate.testing import Call, Gate, Reply

pytestmark = pytest.mark.usefixtures("valid_output")
WEATHER = {"type": "function", "name": "weather", "parameters": None, "strict": False}
CALL = {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "call_1", "output": "cold"}


@pytest.fixture
async def sdk(tenant):
    """It validates what it is sent against its own types."""
    options = {"api_key": tenant.client.key, "max_retries": 0, "_strict_response_validation": True}
    async with openai.AsyncOpenAI(base_url=f"{tenant.http_url}/v1", **options) as client:
        yield client


def message(role, text):
    return {"type": "message", "role": role, "content": text}


async def listed(sdk, conversation, **query):
    found = [item async for item in sdk.conversations.items.list(conversation.id, **query)]
    return found, [item.content[0].text if item.type == "message" else item.type for item in found]


def shown(app):
    return [each.text or "call" for each in app.sim.requests[-1].messages]


async def test_a_conversation_is_a_session_whose_turns_are_its_responses(tenant, sdk):
    opening = [message("system", "Rhyme."), message("user", "Hi."), message("assistant", "Hello.")]
    conversation = await sdk.conversations.create(items=opening, metadata={"topic": "trip"})
    tenant.sim.script(Reply("Looking.", [Call("weather")]), "Cold.", "Over gRPC.")
    first = await sdk.responses.create(
        model="sim", conversation=conversation.id, input="Oslo?", tools=[WEATHER]
    )
    with pytest.raises(openai.BadRequestError, match="no output for the function call"):
        await sdk.responses.create(conversation=conversation.id, input="Never mind.")
    output = OUTPUT | {"call_id": first.output[1].call_id}
    second = await sdk.responses.create(conversation={"id": conversation.id}, input=[output])
    assert (second.conversation.id, tenant.sim.requests[-1].instructions) == (
        conversation.id,
        "Rhyme.",
    )
    session = tenant.client.session(conversation.id)
    await session.run("More.")
    expected = [
        "Rhyme.",
        "Hi.",
        "Hello.",
        "Oslo?",
        "Looking.",
        "function_call",
        "function_call_output",
    ]
    expected += ["Cold.", "More.", "Over gRPC."]
    for limit in (1, 3, 100):
        found, texts = await listed(sdk, conversation, order="asc", limit=limit)
        assert texts == (await listed(sdk, conversation, limit=limit))[1][::-1] == expected
    assert {item.id for item in first.output + second.output} < {item.id for item in found}
    for item in found:
        assert (
            await sdk.conversations.items.retrieve(item.id, conversation_id=conversation.id) == item
        )

    assert (await sdk.conversations.update(conversation.id, metadata={"a": "b"})).metadata == {
        "a": "b"
    }
    assert (await session.get()).labels == {"a": "b"}
    await sdk.responses.delete(first.id)
    await sdk.responses.delete(second.id)
    assert (await sdk.conversations.retrieve(conversation.id)).id == conversation.id
    assert (await sdk.conversations.delete(conversation.id)).deleted
    with pytest.raises(openai.NotFoundError):
        await sdk.responses.create(conversation=conversation.id, input="Hello?")


async def test_a_session_made_over_grpc_runs_its_own_agent(tenant):
    session = await tenant.session("echo", instructions="Help.")
    tenant.sim.script("Yes.")
    assert text_of(await tenant.http().create(model=None, conversation=session.id)) == "Yes."
    assert (tenant.sim.requests[-1].instructions, tenant.sim.requests[-1].tools) == (
        "Help.",
        ["echo"],
    )


async def test_added_items_are_checked_and_wait_for_no_turn(tenant, sdk):
    conversation = await sdk.conversations.create()
    add = lambda *items: sdk.conversations.items.create(conversation.id, items=items)  # noqa: E731
    added = await add(message("developer", "Rhyme."), message("user", "Oslo?"), CALL, OUTPUT)
    assert [item.id for item in added.data] == [
        item.id for item in (await listed(sdk, conversation, order="asc"))[0]
    ]
    # The same id again, which a vendor would refuse.
    again = await add(CALL, OUTPUT, message("system", "Be brief."))
    assert again.data[0].call_id == again.data[1].call_id != "call_1"
    for wrong in (CALL, OUTPUT):
        with pytest.raises(openai.BadRequestError) as refusal:
            await add(message("user", "Lost?"), wrong)
        assert refusal.value.param == "items[1]"
    tenant.sim.script(Reply("Cold.", gate=(gate := Gate())))
    await sdk.responses.create(conversation=conversation.id, input=[], background=True)
    await gate.reached()
    assert shown(tenant) == [
        "Oslo?",
        "call",
        "cold",
        "call",
        "cold",
        "[Note from the system] Be brief.",
    ]
    with pytest.raises(openai.ConflictError):
        await add(message("user", "Now?"))
    with pytest.raises(openai.ConflictError):
        await sdk.responses.create(conversation=conversation.id, input="Now?")


@pytest.mark.parametrize(
    ("index", "left"),
    [
        (1, ["Looking.", "cold", "Cold."]),
        (2, ["Oslo?", "call", "cold", "Cold."]),
        (3, ["Oslo?", "Looking.", "Cold."]),
        (4, ["Oslo?", "Looking.", "Cold."]),
        (5, ["Oslo?", "Looking.", "cold"]),
        (0, ["Oslo?", "Looking.", "cold", "Cold."]),
    ],
)
async def test_a_deleted_item_is_no_longer_shown_and_the_session_goes_on(tenant, sdk, index, left):
    said = [message("system", "Rhyme."), message("user", "Oslo?"), message("assistant", "Looking.")]
    conversation = await sdk.conversations.create(
        items=[*said, CALL, OUTPUT, message("assistant", "Cold.")]
    )
    item = (await listed(sdk, conversation, order="asc"))[0][index]
    await sdk.conversations.items.delete(item.id, conversation_id=conversation.id)
    with pytest.raises(openai.NotFoundError):
        await sdk.conversations.items.delete(item.id, conversation_id=conversation.id)
    tenant.sim.script("Fine.")
    await sdk.responses.create(conversation=conversation.id, input="So?")
    assert shown(tenant)[index == 1 : -1] == left
    assert tenant.sim.requests[-1].instructions == ("Rhyme." if index else "")
    exported = await tenant.client.session(conversation.id).history()
    assert (await tenant.client.create_session(history=exported)).id
