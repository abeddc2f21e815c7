"""Models by name, with prices and windows from the configuration or else from genai-prices."""

import time
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from ..contracts.config import Config, ModelConfig, PriceConfig, ProviderConfig
from ..contracts.errors import SetupError
from ..contracts.models import Model
from ..contracts.money import Price, Rates, Tariff

VENDORS = {
    "openai": ProviderConfig(
        api="openai-responses", base_url="https://api.openai.com/v1", api_key_env=["OPENAI_API_KEY"]
    ),
    "anthropic": ProviderConfig(
        api="anthropic", base_url="https://api.anthropic.com/v1", api_key_env=["ANTHROPIC_API_KEY"]
    ),
}
_MILLION = Decimal(1_000_000)
# For each meter: the catalog's key, and what turns its price into dollars per million.
_CATALOG_KEYS = {
    "input_tokens": ("input_mtok", 1),
    "cache_read_tokens": ("cache_read_mtok", 1),
    "cache_write_tokens": ("cache_write_mtok", 1),
    "cache_write_1h_tokens": ("cache_write_1h_mtok", 1),
    "output_tokens": ("output_mtok", 1),
    "web_searches": ("web_searches_kcount", 1000),
}


def meter_of(provider_tool: dict[str, Any]) -> str | None:
    """The meter that a provider-run tool is billed on, beside tokens."""
    kind = str(provider_tool.get("type", ""))
    if kind.startswith("web_search"):
        return "web_searches"
    return "generated_images" if kind == "image_generation" else None


class Catalog:
    def __init__(self, config: Config) -> None:
        self.providers = VENDORS | config.providers
        self.names = list(config.models)
        only = self.names[0] if len(self.names) == 1 else ""
        self.default = config.default_model or only
        self._config = config
        self._resolved: dict[str, tuple[float, Model]] = {}
        if not config.models:
            # Any request may name a vendor's model, and none should wait for the catalog to load.
            _look_up(VENDORS["openai"], "")
        for name in filter(None, [*self.names, config.default_model, config.title_model]):
            try:
                self.find(name)
            except LookupError as error:
                raise SetupError(str(error)) from None

    def find(self, name: str) -> Model:
        """Raises LookupError, saying why the model cannot be used."""
        name = name or self.default
        # Catalog prices can change with the date and the time of day.
        minute = time.time() // 60
        if name not in self._resolved or self._resolved[name][0] != minute:
            model = self._resolve(name, self._settings_of(name))
            if len(self._resolved) > 1000:
                self._resolved.clear()
            self._resolved[name] = (minute, model)
        return self._resolved[name][1]

    def _settings_of(self, name: str) -> ModelConfig:
        config = self._config
        if name in config.models:
            return config.models[name]
        vendor, _, upstream = name.partition("/")
        is_allowed = not config.models or name in (config.default_model, config.title_model)
        if is_allowed and upstream and vendor in VENDORS:
            return ModelConfig(provider=vendor, upstream=upstream)
        choices = ", ".join(self.names) or "openai/<model> or anthropic/<model>"
        problem = f"unknown model {name!r}" if name else "no default model is configured"
        raise LookupError(f"{problem}; use {choices}")

    def _resolve(self, name: str, settings: ModelConfig) -> Model:
        if not (provider := self.providers.get(settings.provider)):
            raise LookupError(f"models.{name}.provider: unknown provider {settings.provider!r}")
        upstream = settings.upstream or name
        learns = bool(settings.profile and settings.profile.learn_context_window)
        window = settings.context_window
        prices: dict[str, Price] = {}
        if not settings.price or not (window or learns):
            listed_window, prices = _look_up(provider, upstream)
            window = window or listed_window
        if settings.price:
            prices = {"": _configured(settings.price)}
        prices |= {tier: _configured(price) for tier, price in settings.service_tiers.items()}
        if "" not in prices:
            raise LookupError(f"model {name!r} has no price: the catalog lacks it, so set `price`")
        if not window and not learns:
            raise LookupError(f"model {name!r} has no known window: set `context_window`")
        for tool, definition in settings.provider_tools.items():
            if (meter := meter_of(definition)) and meter not in prices[""].rates:
                raise LookupError(f"model {name!r} has no price for its provider tool {tool!r}")
        output_cap = settings.max_output_tokens or min(8192, (window or 8192) // 4)
        if window and output_cap >= window:
            raise LookupError(f"models.{name}.max_output_tokens: must be less than the window")
        return Model(
            name=name,
            provider=settings.provider,
            upstream=upstream,
            context_window=window or 0,
            max_output_tokens=output_cap,
            tariff=Tariff(
                prices,
                externally_billed=settings.externally_billed,
                counts_tokens=settings.counts_toward_token_limits,
            ),
            images=settings.images,
            sampling=_samples(provider, upstream)
            if settings.sampling is None
            else settings.sampling,
            reasoning_effort=settings.reasoning_effort or "",
            native_output_schema=settings.native_output_schema,
            provider_tools=settings.provider_tools,
            extra_body=settings.extra_body,
            profile=settings.profile,
        )


def _samples(provider: ProviderConfig, upstream: str) -> bool:
    if urlsplit(provider.base_url).hostname == "api.openai.com":
        return upstream.startswith(("gpt-3", "gpt-4"))
    return provider.api != "anthropic"


def _complete(rates: dict[str, Decimal | None]) -> Rates:
    """A class of tokens without a rate of its own costs what the class that it refines does."""
    known = {meter: rate for meter, rate in rates.items() if rate is not None}
    known.setdefault("cache_read_tokens", known["input_tokens"])
    known.setdefault("cache_write_tokens", known["input_tokens"])
    known.setdefault("cache_write_1h_tokens", known["cache_write_tokens"])
    return known


def _configured(price: PriceConfig) -> Price:
    rates = {
        "input_tokens": price.input,
        "output_tokens": price.output,
        "cache_read_tokens": price.cache_read,
        "cache_write_tokens": price.cache_write,
        "cache_write_1h_tokens": price.cache_write_1h,
        "web_searches": price.web_search and price.web_search * _MILLION,
        "generated_images": price.generated_image and price.generated_image * _MILLION,
    }
    return Price(_complete(rates))


def _look_up(provider: ProviderConfig, upstream: str) -> tuple[int | None, dict[str, Price]]:
    # Loading the catalog takes a second, which a fully configured process is spared.
    from genai_prices.data_snapshot import get_snapshot

    url = None if provider.catalog else provider.base_url
    try:
        _, listed = get_snapshot().find_provider_model(upstream, None, provider.catalog, url)
    except LookupError:
        return None, {}
    contexts: dict[str, Any] = {"": None}
    for variant in listed.price_variants or ():
        if tier := variant.when.get("service_tier") or variant.when.get("speed"):
            contexts[str(tier)] = variant.when
    now = datetime.now(UTC)
    prices = {tier: _listed(vars(listed.get_prices(now, when))) for tier, when in contexts.items()}
    return listed.context_window, {tier: price for tier, price in prices.items() if price}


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
