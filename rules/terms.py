"""The terms that a turn is accepted with."""

from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

from ..contracts import pb
from ..contracts.models import Model
from ..contracts.turns import TurnTerms

DEFAULT_MAX_STEPS = 100


def marked_up(model: Model, markup_percent: Decimal) -> Model:
    return replace(model, tariff=replace(model.tariff, markup_percent=markup_percent))


def terms_for(
    agent: pb.Agent,
    find_model: Callable[[str], Model],
    markup_percent: Decimal,
    output_schema_json: str = "",
    title_model: str | None = None,
) -> TurnTerms:
    """`title_model` is None if no title is wanted, and empty for the summary model."""

    def priced(name: str) -> Model:
        return marked_up(find_model(name), markup_percent)

    return TurnTerms(
        models=tuple(priced(name) for name in (agent.model, *agent.fallback_models)),
        summary_model=priced(agent.summary_model) if agent.summary_model else None,
        title_model=None
        if title_model is None
        else priced(title_model or agent.summary_model or agent.model),
        max_steps=agent.max_steps or DEFAULT_MAX_STEPS,
        markup_percent=markup_percent,
        output_schema_json=output_schema_json or agent.output_schema_json,
    )
