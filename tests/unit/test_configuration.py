"""What a configuration file means, and what is refused at start-up."""

import pytest

from support.deployment import model
from turngate.contracts.config import Config, load_config
from turngate.contracts.errors import SetupError
from turngate.contracts.money import Report, Usage
from turngate.providers.catalog import Catalog
from turngate.rules.pricing import bill
from turngate.tools.functions import load_functions


def test_configuration_from_a_windows_editor_reads_the_same_or_says_why_not(tmp_path):
    text = 'default_model = "caf\xe9"\n[turns]\nparallel_tools = 2\n'
    path = tmp_path / "turngate.toml"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    config = load_config(path)
    assert (config.default_model, config.turns.parallel_tools) == ("caf\xe9", 2)
    for encoding in ("utf-16", "cp1252"):
        path.write_bytes(text.encode(encoding))
        with pytest.raises(SetupError, match="not UTF-8"):
            load_config(path)


def test_with_no_file_the_vendors_models_have_catalog_prices_and_windows():
    catalog = Catalog(Config())
    sonnet = catalog.find("anthropic/claude-sonnet-4-5")
    assert (sonnet.context_window, sonnet.sampling) == (200_000, False)
    searched = Report(Usage(100, 100, 100, 100, 100), uses={"web_searches": 1})
    assert bill(sonnet.tariff, searched).cost_micros == 300 + 30 + 375 + 600 + 1500 + 10_000
    assert bill(sonnet.tariff, Report(Usage(200_001))).cost_micros == 200_001 * 6
    gpt, report = catalog.find("openai/gpt-5.4").tariff, Report(Usage(1000))
    flex = Report(Usage(1000), service_tier="flex")
    assert bill(gpt, flex).cost_micros < bill(gpt, report).cost_micros == 2500
    with pytest.raises(LookupError, match="has no price"):
        catalog.find("openai/not-a-model")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"price": None}, "has no price"),
        ({"context_window": None}, "no known window"),
        ({"provider": "nope"}, "unknown provider"),
        ({"provider_tools": {"s": {"type": "web_search"}}}, "no price for its provider tool"),
    ],
)
def test_a_model_is_never_free_or_boundless_by_accident(settings, problem):
    provider = {"api": "openai-chat", "base_url": "http://127.0.0.1:9/v1"}
    with pytest.raises(SetupError, match=problem):
        Catalog(Config(providers={"sim": provider}, models={"mine": model(**settings)}))


def test_a_worker_refuses_to_start_with_what_cannot_be_a_tool():
    config = Config(tools={"odd": {"function": "pathlib:Path"}})
    with pytest.raises(SetupError, match=r"tools\.odd: .*it is a class"):
        load_functions(config)
