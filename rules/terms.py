"""The terms that a turn is accepted with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal

from ..contracts import pb
from ..contracts.models import Model
from ..contracts.turns import TurnTerms

DEFAULT_MAX_STEPS = 100


@dataclass(frozen=True, slots=True)
class Payer:
    """What changes an account's calls from those in the configuration."""

    markup_percent: Decimal
    # The providers for which it has keys of its own.
    own_providers: tuple[str, ...] = ()

    def version_of(self, model: Model) -> Model:
        is_own = model.provider in self.own_providers
        is_external = is_own or model.tariff.externally_billed
        tariff = replace(
            model.tariff, markup_percent=self.markup_percent, externally_billed=is_external
        )
        return replace(model, tariff=tariff, has_customer_key=is_own)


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
        output_schema_json=output_schema_json or agent.output_schema_json,
    )
