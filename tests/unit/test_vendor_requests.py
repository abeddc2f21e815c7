"""Requests as real vendors want them: schemas, dialects and reasoning settings."""

import asyncio
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

import aiohttp
import anthropic
import pytest
from anthropic.resources.messages.messages import DEPRECATED_MODELS
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from support.deployment import model
from support.frames import chunk
from support.odd_schemas import BY_ID, BY_NAME, NUMBER, ODD_SCHEMAS, TEXT
from support.providers import APIS, MODEL, REQUEST, Wire, exchange
from support.recordings import sse
from turngate.contracts.config import Config, Effort
from turngate.contracts.models import ToolSpec
from turngate.providers import failures, schemas
from turngate.providers.catalog import Catalog
from turngate.providers.concessions import Concessions
from turngate.providers.dialects import dialect_at
from turngate.testing import Fault, Request, Simulator
from turngate.testing.simulator import vendors
from turngate.testing.simulator.conversations import Malformed

ROOT = Path(__file__).parents[2]


def check_as_vendor(api, request, dialect="generic"):
    """The body, which the simulator's rules for that vendor have passed."""
    sent = exchange(api, request, dialect=dialect)
    vendors.check(Request(api, "http", sent.body, 0, sent.headers, {}), dialect, True)
    return sent.body


def for_model(upstream, **changes):
    return replace(REQUEST, model=replace(MODEL, upstream=upstream), **changes)


@pytest.mark.parametrize("name", ODD_SCHEMAS)
def test_the_simulator_refuses_each_odd_schema_until_it_is_fitted(name):
    schema, refusals = ODD_SCHEMAS[name], 0
    for api in APIS:
        body = check_as_vendor(api, replace(REQUEST, tools=[ToolSpec("odd", "", schema)]))
        function = body["tools"][0].get("function", body["tools"][0])
        function["input_schema" if api == "anthropic" else "parameters"] = schema
        try:
            vendors.check(Request(api, "http", body, 0, {}, {}), "generic", True)
        except Malformed:
            refusals += 1
    assert refusals


def test_a_fitted_schema_keeps_what_the_model_needs_to_know():
    either = schemas.tool_parameters(ODD_SCHEMAS["one_of"])
    assert (either["properties"], "required" in either) == ({"id": NUMBER, "name": TEXT}, False)
    assert "oneOf" in either["description"]
    assert schemas.tool_parameters(ODD_SCHEMAS["all_of"])["required"] == ["id", "name"]
    assert schemas.tool_parameters(ODD_SCHEMAS["draft_4"])["properties"] == {
        "n": NUMBER | {"exclusiveMinimum": 0},
        "pair": {"type": "array", "prefixItems": [TEXT, NUMBER], "items": {}},
    }
    assert "$filter" in schemas.anthropic_tool_parameters(ODD_SCHEMAS["odd_names"])["description"]
    plain = {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": BY_ID}}
    assert schemas.tool_parameters(plain) == schemas.anthropic_tool_parameters(plain) == plain


def test_a_native_output_schema_is_closed_or_else_not_sent():
    age = {"type": "integer", "minimum": 0}
    schema = {"type": "object", "properties": {"age": age, "name": TEXT | {"maxLength": 9}}}
    body = check_as_vendor("anthropic", replace(REQUEST, output_schema=schema))
    sent = body["output_config"]["format"]["schema"]
    assert (sent["additionalProperties"], [*sent["properties"]]) == (False, ["age", "name"])
    assert '"minimum": 0' in sent["properties"]["age"]["description"]
    for free in (
        {"type": "object"},
        {},
        {"$ref": "#"},
        {"type": "object", "additionalProperties": age},
    ):
        assert schemas.anthropic_output({"type": "object", "properties": {"a": free}}) is None
    listed = replace(REQUEST, output_schema={"type": "array", "items": TEXT})
    assert "response_format" not in check_as_vendor("openai-chat", listed)


JUNK = st.sampled_from([None, True, False, -1, 0, 2.5, "", "any", "(", [], {}, ["a", 1], {"a": 1}])
KEYWORDS = (
    "type enum const required minimum exclusiveMinimum multipleOf maxLength minItems pattern "
    "nullable description format uniqueItems dependencies id $schema $ref properties anyOf items"
)
TYPES = st.sampled_from(["object", "array", "string", "integer", ["string", "null"]])
REFERENCES = st.sampled_from(["#", "#/definitions/a", "#/properties/a", "#/anyOf/0", "#/nowhere"])


def nest(inner):
    members = st.lists(inner, min_size=1, max_size=2)
    named = st.dictionaries(st.sampled_from(["a", "b", "$c"]), inner, max_size=2)
    parts = {"type": TYPES, "properties": named, "definitions": named, "items": inner | members}
    parts |= {"anyOf": members, "oneOf": members, "allOf": members, "additionalProperties": inner}
    return st.fixed_dictionaries({}, optional=parts)


VALID_LEAVES = st.sampled_from([TEXT, NUMBER | {"minimum": 1}, {"enum": [1, "a"]}, BY_ID, {}])
LEAVES = (
    VALID_LEAVES
    | st.dictionaries(st.sampled_from(KEYWORDS.split()), JUNK, max_size=4)
    | st.fixed_dictionaries({"$ref": REFERENCES})
)


@given(st.recursive(LEAVES, nest, max_leaves=6), st.sampled_from(APIS))
def test_no_schema_makes_a_request_that_a_vendor_refuses(schema, api):
    before = json.dumps(schema)
    check_as_vendor(
        api, replace(REQUEST, tools=[ToolSpec("odd", "", schema)], output_schema=schema)
    )
    assert json.dumps(schema) == before


VALUES = st.recursive(
    st.sampled_from([0, 1, "a", None]),
    lambda inner: (
        st.dictionaries(st.sampled_from(["a", "b", "id"]), inner) | st.lists(inner, max_size=2)
    ),
    max_leaves=4,
)


@given(
    st.lists(st.dictionaries(st.sampled_from(["a", "b"]), VALID_LEAVES), min_size=1, max_size=3),
    st.sampled_from(["anyOf", "oneOf", "allOf"]),
    st.dictionaries(st.sampled_from(["a", "b"]), VALUES),
)
def test_fitting_never_forbids_arguments_that_the_original_allows(alternatives, keyword, arguments):
    closed = [{"properties": each, "additionalProperties": False} for each in alternatives]
    schema = {keyword: closed}
    is_allowed = Draft202012Validator(schema).is_valid(arguments)
    assert Draft202012Validator(schemas.tool_parameters(schema)).is_valid(arguments) >= is_allowed


@pytest.mark.parametrize(
    ("url", "dialect"),
    [
        ("https://api.eu.mistral.ai/v1", "mistral"),
        ("https://api.groq.com/openai/v1", "groq"),
        ("https://us.api.x.ai/v1", "xai"),
        ("https://api.grok.com/v1", "xai"),
        ("https://acme.openai.azure.com/openai/v1", "azure"),
        ("https://acme.services.ai.azure.com/openai/v1", "azure"),
        ("https://notmistral.ai/v1", "generic"),
    ],
)
def test_a_vendor_is_known_by_its_host(url, dialect):
    assert dialect_at(url) == dialect


CLAUDES = get_args(get_args(anthropic.types.Model)[0])


@pytest.mark.parametrize("upstream", CLAUDES)
def test_every_claude_takes_every_effort_at_any_output_cap(upstream):
    for effort in get_args(Effort):
        for cap in (300, 1024, 8192):
            request = for_model(upstream, reasoning_effort=effort, max_output_tokens=cap)
            assert check_as_vendor("anthropic", request)["max_tokens"] == cap


@pytest.mark.parametrize(
    ("upstream", "asked", "thinking", "effort"),
    [
        ("claude-haiku-4-5-20251001", "low", {"type": "enabled", "budget_tokens": 2048}, None),
        (
            "us.anthropic.claude-opus-4-5-v1:0",
            "max",
            {"type": "enabled", "budget_tokens": 6000},
            "high",
        ),
        ("claude-sonnet-4-20250514", "low", {"type": "enabled", "budget_tokens": 2048}, None),
        ("claude-sonnet-4-6", "xhigh", {"type": "adaptive", "display": "summarized"}, "high"),
        ("claude-sonnet-5", "none", {"type": "disabled"}, None),
        ("claude-sonnet-5-5", "none", {"type": "between_tools"}, None),
        ("claude-opus-5-5", "none", {"type": "adaptive", "display": "summarized"}, "low"),
    ],
)
def test_a_claude_gets_the_nearest_setting_that_it_has(upstream, asked, thinking, effort):
    body = exchange(
        "anthropic", for_model(upstream, reasoning_effort=asked, max_output_tokens=8000)
    ).body
    assert (body["thinking"], body.get("output_config", {}).get("effort")) == (thinking, effort)


@pytest.mark.parametrize(
    ("upstream", "asked", "sent"),
    [
        ("gpt-4.1", "high", None),
        ("o3", "none", "low"),
        ("gpt-5-mini", "none", "minimal"),
        ("gpt-5.4", "minimal", "low"),
        ("gpt-5.4", "max", "xhigh"),
        ("gpt-6-astra", "none", "low"),
        ("grok-4-fast-reasoning", "high", None),
        ("my-deployment", "max", "max"),
    ],
)
def test_other_models_get_the_nearest_effort_too(upstream, asked, sent):
    request = for_model(upstream, reasoning_effort=asked)
    body = check_as_vendor("openai-responses", request)
    assert body.get("reasoning", {}).get("effort") == sent
    assert ("include" in body) == (upstream != "gpt-4.1")
    assert check_as_vendor("openai-chat", request).get("reasoning_effort") == sent


def test_the_fast_tier_has_its_beta_header_beside_the_operators():
    fast = replace(REQUEST, service_tier="fast")
    sent = exchange("anthropic", fast, headers={"Anthropic-Beta": "mine"})
    assert sent.headers["anthropic-beta"] == "mine,fast-mode-2026-02-01"
    assert "anthropic-beta" not in exchange("anthropic").headers


async def test_a_gateway_to_openai_gets_the_output_cap_under_its_other_name():
    async with Wire("openai-chat") as wire:
        wire.sim.dialect = "openai"
        assert (await wire.failure()).resend
        await wire.call("Hi")
        assert wire.sim.requests.pop(0).rejected_field == "max_tokens"
        assert wire.sim.requests[0].body["max_completion_tokens"] == 1000
        assert not (await wire.failure(Fault("invalid"))).resend


def refusal(message, **fields):
    return failures.from_response(
        400, json.dumps({"error": {"message": message, **fields}}).encode(), {}
    )


def test_a_refused_value_is_left_out_only_for_that_value_and_model():
    concessions, body = Concessions(), {"model": "m", "reasoning_effort": "max", "temperature": 1}
    error = refusal("Unsupported value: 'max', whatever the temperature", param="reasoning_effort")
    assert concessions.learn("m", body, body, error)
    assert concessions.apply("m", body) == {"model": "m", "temperature": 1}
    lower = body | {"reasoning_effort": "low"}
    assert (concessions.apply("m", lower), concessions.apply("other", body)) == (lower, body)
    assert not concessions.learn("m", lower, lower, refusal("The temperature is too high."))


@pytest.mark.parametrize("api", APIS)
def test_a_schema_that_is_still_refused_moves_into_its_tools_description(api):
    tools = [ToolSpec("plain", "", BY_ID), ToolSpec("temperature", "Measure.", BY_NAME)]
    concessions, body = (
        Concessions(),
        exchange(api, replace(REQUEST, tools=tools, temperature=1)).body,
    )
    error = refusal(
        "tools.1.custom.input_schema: a rule of next year"
        if api == "anthropic"
        else "Invalid schema for function 'temperature': a rule of next year"
    )
    assert concessions.learn("m", body, body, error)
    sent = concessions.apply("m", body)
    function = sent["tools"][1].get("function", sent["tools"][1])
    assert (sent["tools"][0], sent["temperature"]) == (body["tools"][0], 1)
    assert json.dumps(BY_NAME) in function["description"]
    assert function.get("parameters", function.get("input_schema"))["properties"] == {}
    assert concessions.learn("m", body, sent, error)
    assert not concessions.learn("m", body, concessions.apply("m", body), error)


@pytest.mark.parametrize(
    ("path", "body", "problem"),
    [
        ("messages", {"speed": "fast"}, "speed"),
        ("messages", {"model": "claude-haiku-4-5", "thinking": {"type": "adaptive"}}, "thinking"),
        ("messages", {"output_config": {"format": {"schema": BY_ID}}}, "additionalProperties"),
        ("chat/completions", {"max_tokens": 9}, "max_completion_tokens"),
    ],
)
async def test_the_simulator_refuses_what_the_vendor_does(path, body, problem):
    usual = {
        "model": "m",
        "stream": True,
        "max_tokens": 9,
        "messages": [{"role": "user", "content": "hi"}],
    }
    with Simulator() as sim:
        sim.dialect = "azure"
        async with (
            aiohttp.ClientSession(headers={"anthropic-version": "1"}) as http,
            http.post(f"{sim.url}/{path}", json=usual | body) as refused,
        ):
            assert (refused.status, problem in await refused.text()) == (400, True)


def test_a_reasoning_model_gets_no_sampling_settings_at_any_host():
    azure = {"api": "openai-chat", "base_url": "https://acme.openai.azure.com/openai/v1"}
    models = {name: model() for name in ("gpt-5.4", "o3", "gpt-4.1", "gpt-oss-120b")}
    catalog = Catalog(Config(providers={"sim": azure}, models=models))
    assert [catalog.find(name).sampling for name in models] == [False, False, True, True]


def test_the_models_that_the_docs_name_are_current_and_priced():
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("infra/**/*.*")]
    files += [*ROOT.glob("examples/**/*.toml"), *ROOT.glob("examples/**/*.py")]
    texts = [file.read_text() for file in files]
    named = {name for text in texts for name in re.findall(r"claude-[a-z]+-\d[\w-]*", text)}
    assert named and named <= set(CLAUDES) - set(DEPRECATED_MODELS)
    for name in named:
        assert Catalog(Config()).find(f"anthropic/{name}").tariff.prices[""].rates["output_tokens"]


async def test_a_kept_connection_that_the_server_has_given_up_is_replaced_at_once():
    body = sse([chunk("stop", content="Hi"), "[DONE]"])

    async def answer_only_once(reader, writer):
        await reader.readuntil(b'"hi"}]}')
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        await reader.read(1)
        writer.close()

    server = await asyncio.start_server(answer_only_once, "127.0.0.1", 0)
    async with server, Wire("openai-chat") as wire:
        wire.configure(base_url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await wire.call(tools=())
        assert (await wire.failure(tools=())).resend
        assert (await wire.call(tools=())).blocks[0].text == "Hi"


async def test_one_accounts_refusal_changes_nothing_for_another():
    async with Wire("http-sse") as wire:
        wire.sim.is_verified = False
        assert (await wire.failure(reasoning_effort="high", account_id="first")).resend
        wire.sim.reset()
        for account_id in ("first", "second"):
            await wire.call("Hi", reasoning_effort="high", account_id=account_id)
        assert ["summary" in request.body["reasoning"] for request in wire.sim.requests] == [
            False,
            True,
        ]


@pytest.mark.parametrize(
    ("message", "asked", "then"),
    [
        ("`reasoning_effort` must be one of `none` or `default`", "low", None),
        ("reasoning_effort is not enabled for this model", "low", None),
        ("Invalid reasoning_effort: max. Valid values are: high, low", "max", None),
        ("Function tools are not supported here. Or set reasoning_effort to 'none'.", "", "none"),
    ],
)
def test_an_effort_that_a_host_refuses_fails_no_turn(message, asked, then):
    concessions = Concessions()
    body = exchange("openai-chat", replace(REQUEST, reasoning_effort=asked)).body
    assert concessions.learn("m", body, body, refusal(message))
    assert concessions.apply("m", body).get("reasoning_effort") == then


def test_fitting_compiles_no_pattern_and_keeps_plain_ones(monkeypatch):
    plain, costly = r"^(?:[a-z]+\.)\d{2}$", "(?i)" + "[ -\uffff]" * 50
    monkeypatch.delattr(re, "compile")
    sent = schemas.tool_parameters(
        {"properties": {"a": {"pattern": plain}, "b": {"pattern": costly}}}
    )
    monkeypatch.undo()
    assert [form.get("pattern") for form in sent["properties"].values()] == [plain, None]


def test_a_reference_to_an_anchor_keeps_its_target():
    schema = {"properties": {"a": {"$ref": "#n"}}, "$defs": {"b": NUMBER | {"$anchor": "n"}}}
    sent = schemas.tool_parameters(schema)
    assert sent["$defs"][sent["properties"]["a"]["$ref"].rpartition("/")[2]] == NUMBER
