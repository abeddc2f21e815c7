"""Prices, as the operator gives them and as genai-prices lists them."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from ..contracts.config import PriceConfig, ProviderConfig
from ..contracts.money import REQUESTS, Price, Rates
from ..rules.pricing import with_cache_rates
from .dialects import dialect_at
from .provider_tools import kind_of, meter_of

_MILLION = Decimal(1_000_000)
# For each meter: the catalog's key, and what turns its price into dollars per million.
_CATALOG_KEYS = {
    "input_tokens": ("input_mtok", 1),
    "cache_read_tokens": ("cache_read_mtok", 1),
    "cache_write_tokens": ("cache_write_mtok", 1),
    "cache_write_1h_tokens": ("cache_write_1h_mtok", 1),
    "output_tokens": ("output_mtok", 1),
    meter_of("web_search"): ("web_searches_kcount", 1000),
    meter_of("file_search"): ("storage_searches_kcount", 1000),
    REQUESTS: ("requests_kcount", 1000),
}
_PRICE_KEYS = {
    "web_search": "web_search",
    "file_search": "file_search",
    "code_execution": "code_execution",
    "image_generation": "generated_image",
}
# The catalog's ids for the vendors of which it does not know every host.
_CATALOG_IDS = {"xai": "x-ai", "mistral": "mistral", "openrouter": "openrouter"}


@dataclass(frozen=True, slots=True)
class Listing:
    """A model in the catalog. It is empty for one that is not there."""

    id: str = ""
    context_window: int | None = None
    # By service tier.
    prices: dict[str, Price] = field(default_factory=dict)


def _complete(rates: dict[str, Decimal | None]) -> Rates:
    return with_cache_rates({meter: rate for meter, rate in rates.items() if rate is not None})


def price_key(kind: str) -> str:
    """Where the operator gives the price of this kind of provider-run tool."""
    return _PRICE_KEYS.get(kind, f"other_tools.{kind}")


def _fees(given: PriceConfig) -> Rates:
    """The rates that are not for tokens."""
    by_kind = {kind: getattr(given, key) for kind, key in _PRICE_KEYS.items()} | given.other_tools
    dollars = {meter_of(kind_of(kind)): each for kind, each in by_kind.items()}
    dollars[REQUESTS] = given.request
    return {meter: each * _MILLION for meter, each in dollars.items() if each is not None}


def configured(given: PriceConfig, listed: Price | None) -> Price | None:
    """The operator's price. One without token rates only adds its fees to the catalog's."""
    fees = _fees(given)
    if given.input is None:
        return listed and Price(
            listed.rates | fees,
            {start: rates | fees for start, rates in listed.long_context.items()},
        )
    rates = {
        "input_tokens": given.input,
        "output_tokens": given.output,
        "cache_read_tokens": given.cache_read,
        "cache_write_tokens": given.cache_write,
        "cache_write_1h_tokens": given.cache_write_1h,
    }
    return Price(_complete(rates) | fees)


def look_up(provider: ProviderConfig, upstream: str) -> Listing:
    # Loading the catalog takes a second, which a fully configured process is spared.
    from genai_prices.data_snapshot import get_snapshot

    vendor = provider.catalog or _CATALOG_IDS.get(dialect_at(provider.base_url))
    try:
        _, listed = get_snapshot().find_provider_model(
            upstream, None, vendor, None if vendor else provider.base_url
        )
    except LookupError:
        return Listing()
    contexts: dict[str, Any] = {"": None}
    for variant in listed.price_variants or ():
        if tier := variant.when.get("service_tier") or variant.when.get("speed"):
            contexts[str(tier)] = variant.when
    now = datetime.now(UTC)
    prices = {tier: _listed(vars(listed.get_prices(now, when))) for tier, when in contexts.items()}
    known = {tier: price for tier, price in prices.items() if price}
    return Listing(listed.id, listed.context_window, known)


def _listed(listed: dict[str, Any]) -> Price | None:
    if listed.get("input_mtok") is None or listed.get("output_mtok") is None:
        return None

    def rate(price: Any, above: int) -> Decimal | None:
        if price is None or isinstance(price, Decimal):
            return price
        passed = [price.base, *(tier.price for tier in price.tiers if tier.start <= above)]
        return Decimal(passed[-1])

    def rates(above: int) -> Rates:
        found = {m: (rate(listed.get(key), above), n) for m, (key, n) in _CATALOG_KEYS.items()}
        return _complete({meter: value and value * n for meter, (value, n) in found.items()})

    starts = {tier.start for price in listed.values() for tier in getattr(price, "tiers", ())}
    return Price(rates(-1), {start: rates(start) for start in starts})
