"""The terms that a turn is accepted with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

from ..contracts import pb
from ..contracts.config import Config
from ..contracts.models import Model
from ..contracts.money import Rates, Tariff
from ..contracts.turns import TurnTerms
from . import pricing, tool_prices
from .access import agent_tree

DEFAULT_MAX_STEPS = 100


@dataclass(frozen=True, slots=True)
class Payer:
    """What changes an account's calls from those in the configuration."""

    markup_percent: Decimal
    # The providers for which it has keys of its own.
    own_providers: tuple[str, ...] = ()
    # Its plan's own rates by model, and its prices for tools.
    rates: Mapping[str, Rates] = field(default_factory=dict)
    tool_prices: Mapping[str, Decimal] = field(default_factory=dict)

    def on_plan(self, plan: pb.Plan) -> "Payer":
        def decimals(texts: Mapping[str, str]) -> dict[str, Decimal]:
            return {name: Decimal(text) for name, text in texts.items()}

        rates = {
            name: pricing.with_cache_rates(decimals(r.rates)) for name, r in plan.rates.items()
        }
        return replace(self, rates=rates, tool_prices=decimals(plan.tool_prices))

    def version_of(self, model: Model) -> Model:
        is_own = model.provider in self.own_providers
        tariff = replace(
            model.tariff,
            markup_percent=self.markup_percent,
            externally_billed=is_own or model.tariff.externally_billed,
            plan_rates=self.rates.get(model.name, {}),
        )
        return replace(model, tariff=tariff, has_customer_key=is_own)

    def tool_tariffs(self, config: Config, agent: pb.Agent) -> dict[str, Tariff]:
        names = sorted({ref.name for _, member in agent_tree(agent) for ref in member.tools})
        return tool_prices.tariffs(config, names, self.markup_percent, self.tool_prices)


def terms_for(
    agent: pb.Agent,
    find_model: Callable[[str], Model],
    payer: Payer,
    output_schema_json: str = "",
    title_model: str | None = None,
) -> TurnTerms:
    """`title_model` is None if no title is wanted, and empty for the summary model."""

    def priced(name: str) -> Model:
        return payer.version_of(find_model(name))

    return TurnTerms(
        models=tuple(priced(name) for name in (agent.model, *agent.fallback_models)),
        summary_model=priced(agent.summary_model) if agent.summary_model else None,
        title_model=None
        if title_model is None
        else priced(title_model or agent.summary_model or agent.model),
        max_steps=agent.max_steps or DEFAULT_MAX_STEPS,
        markup_percent=payer.markup_percent,
        own_providers=payer.own_providers,
        delegate_rates=dict(payer.rates) if agent.sub_agents else {},
        output_schema_json=output_schema_json or agent.output_schema_json,
    )


def terms_for_delegate(
    agent: pb.Agent, find_model: Callable[[str], Model], parent: TurnTerms
) -> TurnTerms:
    """A delegate is billed as a part of the turn that the caller started."""
    payer = Payer(parent.markup_percent, parent.own_providers, parent.delegate_rates)
    terms = terms_for(agent, find_model, payer)
    return replace(terms, agent_name=parent.agent_name, tool_tariffs=parent.tool_tariffs)
