"""Models by name, with prices and windows from the configuration or else from genai-prices."""

import time
from dataclasses import replace
from decimal import Decimal
from urllib.parse import urlsplit

from ..contracts.config import Config, ModelConfig, OpenModelProfile, ProviderConfig
from ..contracts.errors import SetupError
from ..contracts.models import ChatTemplate, Model
from ..contracts.money import Price, Report, Tariff
from . import families, provider_tools
from .completions.jinja import BadTemplate
from .completions.templates import load_template
from .dialects import dialect_of
from .prices import Listing, configured, look_up, price_key

VENDORS = {
    "openai": ProviderConfig(
        api="openai-responses", base_url="https://api.openai.com/v1", api_key_env=["OPENAI_API_KEY"]
    ),
    "anthropic": ProviderConfig(
        api="anthropic", base_url="https://api.anthropic.com/v1", api_key_env=["ANTHROPIC_API_KEY"]
    ),
}
# Anthropic's surcharge. A workspace can choose the region for requests that name none.
_ANTHROPIC_REGIONS = {"us": Decimal("1.1")}


class Catalog:
    def __init__(self, config: Config) -> None:
        self.providers = VENDORS | config.providers
        self.names = list(config.models)
        only = self.names[0] if len(self.names) == 1 else ""
        self.default = config.default_model or only
        self._config = config
        self._resolved: dict[str, tuple[float, Model]] = {}
        self._templates = {name: self._template(name) for name in self.names}
        if not config.models:
            # Any request may name a vendor's model, and none should wait for the catalog to load.
            look_up(VENDORS["openai"], "")
        for name in filter(None, [*self.names, config.default_model, config.title_model]):
            try:
                self.find(name)
            except LookupError as error:
                choices = "" if name in self.names or not self.names else ", ".join(self.names)
                raise SetupError(f"{error}; use {choices}" if choices else str(error)) from None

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
        # Tenants read this, so it lists no models: some may be another's.
        raise LookupError(f"unknown model {name!r}" if name else "no default model is configured")

    def _template(self, name: str) -> ChatTemplate | None:
        settings = self._config.models[name]
        provider = self.providers.get(settings.provider)
        if not provider or provider.api != "openai-completions":
            for key in settings.model_fields_set & {"chat_template", "eos_token", "prefill"}:
                raise SetupError(f"models.{name}.{key}: only `openai-completions` uses it")
            return None
        if not settings.chat_template:
            raise SetupError(f"models.{name}.chat_template: `openai-completions` needs one")
        path = self._config.folder / settings.chat_template
        try:
            return load_template(path, settings.eos_token, settings.prefill)
        except BadTemplate as error:
            raise SetupError(f"models.{name}.chat_template: {path}: {error}") from None

    def _resolve(self, name: str, settings: ModelConfig) -> Model:
        if not (provider := self.providers.get(settings.provider)):
            raise LookupError(f"models.{name}.provider: unknown provider {settings.provider!r}")
        upstream, template = settings.upstream or name, self._templates.get(name)
        learns = bool(settings.profile and settings.profile.learn_context_window)
        learns |= dialect_of(provider) == "ollama"
        is_complete = _has_own_rates(settings) and (settings.context_window or learns)
        listing = Listing() if is_complete else look_up(provider, upstream)
        tariff = _tariff(name, settings, provider, listing)
        window = settings.context_window or listing.context_window
        if not window and not learns:
            raise LookupError(f"model {name!r} has no known window: set `context_window`")
        output_cap = settings.max_output_tokens or min(8192, (window or 8192) // 4)
        if window and output_cap >= window:
            raise LookupError(f"models.{name}.max_output_tokens: must be less than the window")
        sampling = _samples(provider, upstream) if settings.sampling is None else settings.sampling
        model = Model(
            name=name,
            provider=settings.provider,
            upstream=upstream,
            context_window=window or 0,
            max_output_tokens=output_cap,
            tariff=tariff,
            images=settings.images and not template,
            sampling=sampling,
            reasoning_effort=settings.reasoning_effort or "",
            native_output_schema=settings.native_output_schema,
            provider_tools=settings.provider_tools,
            extra_body=settings.extra_body,
            profile=settings.profile or (OpenModelProfile() if template else None),
            template=template,
            pdfs=not template
            and (
                _takes_pdfs(settings, provider, upstream)
                if settings.pdfs is None
                else settings.pdfs
            ),
        )
        _check_provider_tools(model, provider)
        return model

    def price_of(self, called: Model, upstream: str) -> Price | None:
        """For another model that ran within a call. None means the called model's own price."""
        provider = self.providers.get(called.provider)
        if not provider or upstream in ("", called.upstream):
            return None
        listing = look_up(provider, upstream)
        if listing.id and listing.id == look_up(provider, called.upstream).id:
            return None
        for name, settings in self._config.models.items():
            if (settings.provider, settings.upstream or name) == (called.provider, upstream):
                return self.find(name).tariff.prices[""]
        return listing.prices.get("")

    def priced(self, called: Model, report: Report) -> Report:
        """The report with a price for each pass of another model. This may load the catalog."""
        passes = (replace(run, price=self.price_of(called, run.model)) for run in report.passes)
        return replace(report, passes=tuple(passes))


def _has_own_rates(settings: ModelConfig) -> bool:
    return settings.price is not None and settings.price.input is not None


def _tariff(name: str, settings: ModelConfig, provider: ProviderConfig, listing: Listing) -> Tariff:
    listed = {} if _has_own_rates(settings) else listing.prices
    prices = dict(listed)
    for tier, given in {"": settings.price, **settings.service_tiers}.items():
        if given and (price := configured(given, listed.get(tier))):
            prices[tier] = price
        elif tier:
            raise LookupError(f"models.{name}.service_tiers.{tier}: set `input` and `output`")
    if "" not in prices:
        raise LookupError(f"model {name!r} has no price: the catalog lacks it, so set `price`")
    has_own_tiers = any(given.input is not None for given in settings.service_tiers.values())
    return Tariff(
        prices,
        externally_billed=settings.externally_billed,
        counts_tokens=settings.counts_toward_token_limits,
        regions=_ANTHROPIC_REGIONS if provider.api == "anthropic" else {},
        takes_stated_cost=not _has_own_rates(settings) and not has_own_tiers,
    )


def _check_provider_tools(model: Model, provider: ProviderConfig) -> None:
    tools = dict(model.provider_tools)
    if provider_tools.unasked_searches(provider, model):
        tools["built-in web search"] = {"type": "web_search"}
    if "tools" in provider.extra_body | model.extra_body:
        problem = "it would replace the agent's tools, and go unpriced; use `provider_tools`"
        raise LookupError(f"models.{model.name}: `tools` is in `extra_body`, where {problem}")
    for name, definition in tools.items():
        where = f"models.{model.name}.provider_tools.{name}"
        if model.template or provider_tools.needs_client(provider, definition):
            problem = (
                "the provider does not run this tool, but asks the client to run or approve it"
            )
            raise LookupError(f"{where}: {problem}")
        uses = definition.get("max_uses", 1)
        if type(uses) is not int or not 1 <= uses <= provider_tools.MOST_USES:
            raise LookupError(f"{where}.max_uses: must be from 1 to {provider_tools.MOST_USES}")
        kind = provider_tools.kind_defined(definition)
        is_priced = provider_tools.meter_of(kind) in model.tariff.prices[""].rates
        if provider_tools.needs_price(definition) and not is_priced:
            raise LookupError(
                f"model {model.name!r} has no price for its provider tool {name!r}: "
                f"set `price.{price_key(kind)}`, to 0 if it is free"
            )


def _samples(provider: ProviderConfig, upstream: str) -> bool:
    if urlsplit(provider.base_url).hostname == "api.openai.com":
        return not families.may_reason(upstream)
    return provider.api != "anthropic" and not families.is_openai_reasoner(upstream)


def _takes_pdfs(settings: ModelConfig, provider: ProviderConfig, upstream: str) -> bool:
    # Anthropic's own stand-in for Chat Completions ignores files, and gateways differ.
    has_files = provider.api != "openai-chat" or dialect_of(provider) in ("openai", "openrouter")
    return settings.images and has_files and families.reads_pdfs(upstream)
