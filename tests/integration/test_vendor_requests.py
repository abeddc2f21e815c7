"""Requests as real vendors want them: schemas, dialects and reasoning settings."""

import json

import pytest

from support.odd_schemas import ODD_SCHEMAS, TEXT
from support.providers import APIS
from turngate.testing import Call, Reply


@pytest.mark.parametrize("api", APIS)
async def test_odd_tools_fail_no_turn_and_calls_are_checked_against_the_original(deploy, api):
    app = await deploy(api)
    tools = [{"name": name, "parameters_json": json.dumps(s)} for name, s in ODD_SCHEMAS.items()]
    tools.pop([*ODD_SCHEMAS].index("look_ahead"))
    turn = await app.run(Reply(calls=[Call("one_of", {"id": 1, "name": "x"})]), caller_tools=tools)
    assert "do not fit the tool's schema" in turn.output
    assert [request.tools for request in app.sim.requests] == [[t["name"] for t in tools]] * 2


@pytest.mark.parametrize("dialect", ["mistral", "groq", "xai", "azure"])
async def test_a_tool_round_trip_passes_each_dialects_rules(deploy, dialect):
    app = await deploy(providers={"sim": {"dialect": dialect}})
    app.sim.dialect = dialect
    calls = [Call("screenshot"), Call("lookup", {"key": "a"}, id="Ab3De6Gh9")]
    turn = await app.run(Reply(calls=calls), "Done", tools=["lookup", "screenshot"])
    assert (turn.output, len(app.sim.requests)) == ("Done", 2)
    assert app.sim.requests[1].messages[1].calls[1].id == "Ab3De6Gh9"


@pytest.mark.parametrize("transport", ["http-sse", "ws-delta"])
async def test_an_organisation_without_summaries_is_refused_once_and_never_again(deploy, transport):
    app = await deploy("openai-responses", providers={"sim": {"transport": transport}})
    app.sim.is_verified = False
    turns = [await app.run("Hi", reasoning_effort="high") for _ in range(2)]
    assert [(turn.output, turn.execution_generation) for turn in turns] == [("Hi", 1)] * 2
    assert [request.body["reasoning"] for request in app.sim.requests] == [
        {"effort": "high", "summary": "auto"},
        *[{"effort": "high"}] * 2,
    ]
    app.sim.requests.clear()


async def test_the_hold_covers_a_schema_that_grows_when_it_is_fitted(app):
    nested = TEXT | {"description": "x" * 5000}
    for _ in range(12):
        nested = {"type": "array", "items": nested}
    references = {f"r{n}": {"$ref": "#/properties/a" + "/items" * n} for n in range(12)}
    schema = json.dumps({"properties": {"a": nested, **references}})
    await app.run("Hi", caller_tools=[{"name": "mine", "parameters_json": schema}])
    [call] = await app.sql("SELECT hold_tokens FROM model_calls")
    sent = app.sim.requests[0]
    assert 2 * len(schema) < sent.size < min(4 * len(schema), call["hold_tokens"])
