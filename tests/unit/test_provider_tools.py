"""Tools that the provider runs: each has a price, a cap on its uses, and a hold that covers them."""

from dataclasses import replace

import pytest

from support.deployment import model
from support.providers import MODEL, REQUEST, exchange
from turngate.contracts.config import Config, ProviderConfig
from turngate.contracts.errors import SetupError
from turngate.contracts.money import Report, Usage
from turngate.providers import provider_tools
from turngate.providers.catalog import Catalog
from turngate.rules import pricing

SEARCH = {"type": "web_search_20260318", "name": "web_search"}


def catalog_of(api="openai-responses", url="http://127.0.0.1:9/v1", **settings):
    provider = {"api": api, "base_url": url}
    return Catalog(Config(providers={"sim": provider}, models={"mine": model(**settings)}))


@pytest.mark.parametrize(
    ("api", "dialect", "given", "tools", "cap"),
    [
        ("anthropic", None, [SEARCH], [SEARCH | {"max_uses": 5}], {}),
        (
            "anthropic",
            None,
            [
                {"type": "web_fetch_20260318", "max_uses": 2},
                {"type": "code_execution_20260521", "max_uses": 2},
            ],
            [
                {"type": "web_fetch_20260318", "max_uses": 2, "max_content_tokens": 20_000},
                {"type": "code_execution_20260521"},
            ],
            {},
        ),
        (
            "openai-responses",
            None,
            [{"type": "web_search", "max_uses": 2}, {"type": "file_search"}],
            [{"type": "web_search"}, {"type": "file_search"}],
            {"max_tool_calls": 7},
        ),
        (
            "openai-responses",
            "xai",
            [{"type": "x_search"}],
            [{"type": "x_search"}],
            {"max_turns": 5},
        ),
        (
            "openai-chat",
            "openrouter",
            [{"type": "openrouter:web_search"}],
            [{"type": "openrouter:web_search", "parameters": {"max_uses": 5}}],
            {"max_tool_calls": 5},
        ),
    ],
)
def test_each_vendor_gets_its_own_cap(api, dialect, given, tools, cap):
    body = exchange(api, replace(REQUEST, tools=(), provider_tools=given), dialect=dialect).body
    caps = {name: body[name] for name in ("max_tool_calls", "max_turns") if name in body}
    assert (body["tools"], caps) == (tools, cap)


def test_a_cap_in_the_extra_body_is_what_is_held_for():
    config = ProviderConfig(api="openai-responses", base_url="http://127.0.0.1:9/v1")
    generous = replace(MODEL, extra_body={"max_tool_calls": 30})
    request = replace(REQUEST, model=generous, provider_tools=[{"type": "web_search"}])
    bound = provider_tools.bound(config, request, 100, window=50_000)
    assert (bound.uses, bound.prompt_tokens) == (
        {"web_searches": 30},
        100 + 21_100 + 41_100 + 28 * 50_000,
    )


def test_an_advisor_is_held_for_at_its_own_price():
    advisor = {"type": "advisor_20260301", "model": "claude-fable-5-1", "max_uses": 1}
    catalog = Catalog(Config())
    haiku = catalog.find("anthropic/claude-haiku-4-5")
    request = replace(REQUEST, model=haiku, provider_tools=[advisor])
    bound = provider_tools.bound(
        catalog.providers["anthropic"], request, 100, 200_000, lambda n: catalog.price_of(haiku, n)
    )
    assert pricing.worst_charge(haiku.tariff, bound).at(0) > 4000 * 50 + 5100 * 10
    assert "advisor-tool" in exchange("anthropic", request).headers["anthropic-beta"]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"provider_tools": {"t": {"type": "file_search"}}}, "set `price.file_search`"),
        ({"provider_tools": {"t": {"type": "code_interpreter"}}}, "set `price.code_execution`"),
        ({"provider_tools": {"t": {"type": "code_execution_20260521"}}}, "`price.code_execution`"),
        ({"provider_tools": {"t": {"type": "openrouter:web_search"}}}, "set `price.web_search`"),
        ({"provider_tools": {"t": {"type": "x_search"}}}, "set `price.other_tools.x_search`"),
        ({"upstream": "groq/compound"}, "set `price.web_search`"),
        ({"provider": "openai", "provider_tools": {"t": {"type": "mcp"}}}, "run or approve it"),
        ({"upstream": "some/model:online"}, "set `price.web_search`"),
        ({"extra_body": {"plugins": [{"id": "web"}]}}, "set `price.web_search`"),
        ({"extra_body": {"tools": [{"type": "web_search"}]}}, "use `provider_tools`"),
        ({"provider_tools": {"t": {"type": "apply_patch"}}}, "does not run this tool"),
        ({"provider_tools": {"t": {"type": "bash_20250124"}}}, "does not run this tool"),
        ({"provider_tools": {"t": {"type": "web_fetch", "max_uses": "3"}}}, "max_uses: must be"),
    ],
)
def test_a_provider_tool_that_could_not_be_billed_or_run_is_an_error_at_start_up(settings, problem):
    with pytest.raises(SetupError, match=problem):
        catalog_of(**settings)


def test_tool_prices_add_to_the_catalogs_and_hold_in_every_tier():
    tools = {
        name: {"type": name}
        for name in ("file_search", "code_interpreter", "x_search", "tool_search")
    }
    settings = {"provider": "openai", "upstream": "gpt-5.4", "provider_tools": tools}
    fees = {"code_execution": 0.03, "other_tools": {"x_search": 0.005}}
    tariff = Catalog(Config(models={"mine": settings | {"price": fees}})).find("mine").tariff
    uses = {"file_searches": 2, "code_executions": 1, "x_search_uses": 1, "tool_search_uses": 9}
    costs = [
        pricing.bill(tariff, Report(Usage(1000), service_tier=tier, uses=uses)).cost_micros
        for tier in ("", "priority")
    ]
    assert costs == [2500 + 40_000, 5000 + 40_000]


def test_a_fee_for_each_call_is_billed_and_held():
    tariff = (
        catalog_of("openai-chat", "https://api.perplexity.ai", upstream="sonar", price=None)
        .find("mine")
        .tariff
    )
    assert pricing.bill(tariff, Report(Usage(10))).cost_micros == 10 + 12_000
    assert pricing.bill(tariff, Report(Usage())).cost_micros == 0
