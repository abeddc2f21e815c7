"""Other people's clients, with nothing changed but their address and key.

Each is imported in its test, because together they take seconds to load.
"""

import json

import openai
import pytest
from pydantic import BaseModel

from support.node import node_program
from support.responses import check_stream
from turngate.client import pb
from turngate.testing import Call, Reply

pytestmark = pytest.mark.usefixtures("valid_output")
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
QUESTION = "Weather in Oslo?"


class Report(BaseModel):
    weather: str


EXPECTED = Report(weather="cold in Oslo")


def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"cold in {city}"


def forecaster(request):
    """It calls the tool, and reports its result in whichever form it is asked to."""
    results = [message.text for message in request.messages if message.text.startswith("cold")]
    if not results and "weather" in request.tools:
        return Reply("", [Call("weather", {"city": "Oslo"})], "I need the tool.")
    report = {"weather": results[-1] if results else EXPECTED.weather}
    if tools := [name for name in request.tools if name in ("final_result", "Report")]:
        return Reply("", [Call(tools[0], report)])
    return json.dumps(report) if "JSON" in request.instructions else f"It is {report['weather']}."


@pytest.fixture
async def sdk(tenant):
    tenant.sim.respond = forecaster
    async with openai.AsyncOpenAI(
        base_url=f"{tenant.http_url}/v1", api_key=tenant.client.key, max_retries=0
    ) as sdk:
        yield sdk


async def states(app):
    return [
        pb.TurnState.Name(turn.state).removeprefix("TURN_STATE_")
        for turn in await app.client.list_turns()
    ]


@either_way
async def test_openai(tenant, sdk, stream):
    class Place(BaseModel):
        city: str

    async def ask(**more):
        tools = [openai.pydantic_function_tool(Place, name="weather")]
        settings = {"model": "sim", "tools": tools, "text_format": Report, **more}
        if not stream:
            return await sdk.responses.parse(**settings)
        async with sdk.responses.stream(**settings) as events:
            return await events.get_final_response()

    first = await ask(input=QUESTION, reasoning={"summary": "auto"})
    _, call = first.output
    output = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": weather(call.parsed_arguments.city),
    }
    assert (await ask(input=[output], previous_response_id=first.id)).output_parsed == EXPECTED
    assert await states(tenant) == ["COMPLETED"]


async def test_openai_polls_resumes_and_lists(sdk):
    made = await sdk.responses.create(model="sim", input=QUESTION, background=True)
    events = [event.to_dict() async for event in await sdk.responses.retrieve(made.id, stream=True)]
    assert check_stream(events)["status"] == "completed"
    rest = await sdk.responses.retrieve(made.id, stream=True, starting_after=2)
    assert [event.to_dict() async for event in rest] == events[3:]
    async with sdk.responses.stream(response_id=made.id, starting_after=2) as helper:
        assert (await helper.get_final_response()).output_text == "It is cold in Oslo."
    assert [item.content[0].text async for item in sdk.responses.input_items.list(made.id)] == [
        QUESTION
    ]
    assert [model.id async for model in sdk.models.list()] == ["sim"]


async def test_openai_raises_the_right_errors(sdk):
    for error, client, changes in [
        (openai.AuthenticationError, sdk.with_options(api_key="tg_wrong"), {}),
        (openai.NotFoundError, sdk, {"model": "unknown"}),
        (openai.BadRequestError, sdk, {"top_logprobs": 3}),
    ]:
        with pytest.raises(error):
            await client.responses.create(**{"model": "sim", "input": "go"} | changes)


async def test_openai_retries_a_lost_answer_without_a_second_turn(tenant):
    import httpx2

    class Losing(httpx2.AsyncHTTPTransport):
        has_lost = False

        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            if self.has_lost:
                return response
            self.has_lost = True
            await response.aclose()
            raise httpx2.ReadError("lost")

    where = {"base_url": f"{tenant.http_url}/v1", "api_key": tenant.client.key}
    async with openai.AsyncOpenAI(
        **where, http_client=httpx2.AsyncClient(transport=(transport := Losing()))
    ) as sdk:
        assert (await sdk.responses.create(model="sim", input="go")).output_text == "You said: go"
    assert (transport.has_lost, await states(tenant)) == (True, ["COMPLETED"])


@either_way
@pytest.mark.parametrize("memory", ["stateless", "previous_response_id", "conversation", "session"])
async def test_openai_agents(tenant, sdk, stream, memory):
    import agents

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("sim", sdk)
    tools = [agents.function_tool(weather)]
    expert = agents.Agent(
        "expert", instructions="Forecast.", model=model, tools=tools, output_type=Report
    )
    triage = agents.Agent("triage", instructions="Route.", model=model, handoffs=[expert])
    tenant.sim.script(Reply("", [Call("transfer_to_expert")]))
    options = {
        "previous_response_id": {"auto_previous_response_id": True},
        "conversation": {"conversation_id": (await sdk.conversations.create()).id},
        "session": {"session": agents.OpenAIConversationsSession(openai_client=sdk)},
    }.get(memory, {})

    async def run(agent, text):
        if not stream:
            return await agents.Runner.run(agent, text, **options)
        result = agents.Runner.run_streamed(agent, text, **options)
        assert [event async for event in result.stream_events()]
        return result

    assert (await run(triage, QUESTION)).final_output == EXPECTED
    assert [request.instructions.split()[0] for request in tenant.sim.requests] == [
        "Route.",
        "Forecast.",
        "Forecast.",
    ]
    assert await states(tenant) == ["COMPLETED"]
    if memory in ("conversation", "session"):
        await run(expert, "And now?")
        assert [m.text for m in tenant.sim.requests[-1].messages if m.role == "user"] == [
            QUESTION,
            "And now?",
        ]


@either_way
@pytest.mark.parametrize("mode", ["ToolOutput", "NativeOutput", "PromptedOutput"])
async def test_pydantic_ai(tenant, sdk, stream, mode):
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel("sim", provider=OpenAIProvider(openai_client=sdk))
    output = getattr(pydantic_ai, mode)(Report)
    agent = pydantic_ai.Agent(model, system_prompt="Forecast.", tools=[weather], output_type=output)

    async def run(text, history=()):
        if not stream:
            result = await agent.run(text, message_history=history)
            return result.output, result.all_messages()
        async with agent.run_stream(text, message_history=history) as result:
            return await result.get_output(), result.all_messages()

    first, history = await run(QUESTION)
    assert first == (await run("And now?", history))[0] == EXPECTED
    assert [m.text for m in tenant.sim.requests[-1].messages if m.role == "user"] == [
        QUESTION,
        "And now?",
    ]
    assert "CANCELLED" not in await states(tenant)


@either_way
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
async def test_langchain(tenant, sdk, stream, method):
    from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(
        model="sim",
        base_url=str(sdk.base_url),
        api_key=sdk.api_key,
        use_responses_api=True,
        max_retries=0,
    )

    async def ask(runnable, messages):
        if not stream:
            return await runnable.ainvoke(messages)
        first, *rest = [chunk async for chunk in runnable.astream(messages)]
        return [first, *rest][-1] if isinstance(first, Report) else sum(rest, first)

    messages = [SystemMessage("Forecast."), HumanMessage(QUESTION)]
    messages.append(await ask(chat.bind_tools([weather]), messages))
    [call] = messages[-1].tool_calls
    messages.append(ToolMessage(weather(**call["args"]), tool_call_id=call["id"]))
    answer = await ask(chat.bind_tools([weather]), messages)
    assert (answer.text, answer.usage_metadata["output_tokens"] > 0) == (
        "It is cold in Oslo.",
        True,
    )
    assert await states(tenant) == ["COMPLETED"]
    assert await ask(chat.with_structured_output(Report, method=method), messages) == EXPECTED


async def test_openai_and_vercel_for_node(tenant, sdk):
    async with node_program("clients.ts", str(sdk.base_url).rstrip("/"), sdk.api_key) as printed:
        assert await printed() == [EXPECTED.model_dump()] * 4
    assert await states(tenant) == ["COMPLETED"] * 4
