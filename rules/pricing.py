"""What a call costs, and the most that it can cost."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from fractions import Fraction

from ..contracts.money import (
    PROMPT_METERS,
    REQUESTS,
    TOKEN_METERS,
    Bound,
    Pass,
    Price,
    Rates,
    Report,
    Tariff,
    Usage,
)

_EXACT = Context(prec=100)
STATED_COST = "stated_cost"
BYTES_PER_TOKEN = 4
_ZERO = Decimal(0)
_REFINES = {
    "cache_read_tokens": "input_tokens",
    "cache_write_tokens": "input_tokens",
    "cache_write_1h_tokens": "cache_write_tokens",
}


@dataclass(frozen=True, slots=True)
class Bill:
    cost_micros: int
    charge_micros: int
    # Meter, quantity and the account's rate.
    lines: list[tuple[str, int, Decimal]]


def _with_markup(rate: Decimal, tariff: Tariff) -> Decimal:
    return _EXACT.multiply(rate, _EXACT.add(tariff.markup_percent, 100)).scaleb(-2, _EXACT)


def charged_rate(tariff: Tariff, meter: str, cost: Decimal, service_tier: str = "") -> Decimal:
    """The account's rate, where the operator's is `cost`.

    The caller chooses the tier, so a plan's rate must not sell a dearer one at a loss.
    """
    usual = _with_markup(cost, tariff)
    if (own := tariff.plan_rates.get(meter)) is None:
        return usual
    return max(own, usual) if service_tier and service_tier in tariff.prices else own


def with_cache_rates(rates: Rates) -> Rates:
    """A class of tokens without a rate of its own costs what the class that it refines does."""
    rates = dict(rates)
    for meter, refined in _REFINES.items():
        if refined in rates:
            rates.setdefault(meter, rates[refined])
    return rates


def plain(rate: Decimal) -> str:
    """A decimal without exponent or trailing zeros."""
    return format(rate.normalize(_EXACT), "f")


def _rates_at(price: Price, prompt_tokens: int) -> Rates:
    passed = [threshold for threshold in price.long_context if prompt_tokens > threshold]
    return price.long_context[max(passed)] if passed else price.rates


def _tool_rates(tariff: Tariff, service_tier: str) -> Rates:
    """A tier that has no price of its own for a tool pays the standard one."""
    standard = tariff.prices[""]
    return standard.rates | tariff.prices.get(service_tier, standard).rates


def _without_plan(tariff: Tariff) -> Tariff:
    """For another model that runs within a call. The plan's rates are only for the one called."""
    return replace(tariff, plan_rates={})


def _metered(tariff: Tariff, report: Report) -> Counter[tuple[str, Decimal, Decimal]]:
    """The quantity for each meter, cost and charged rate, at the tier and in the region that served."""
    tier = report.service_tier
    own_price = tariff.prices.get(tier, tariff.prices[""])
    surcharge = tariff.regions.get(report.region, 1)
    quantities: Counter[tuple[str, Decimal, Decimal]] = Counter()
    for run in report.passes or [Pass(report.usage)]:
        rates = _rates_at(run.price or own_price, run.usage.prompt_tokens)
        terms = _without_plan(tariff) if run.price else tariff
        for meter in TOKEN_METERS:
            cost = _EXACT.multiply(rates.get(meter, _ZERO), surcharge)
            rate = charged_rate(terms, meter, cost, tier)
            quantities[meter, cost, rate] += getattr(run.usage, meter)
    rates, uses = _tool_rates(tariff, tier), dict(report.uses)
    if report.usage.tokens and (REQUESTS in rates or REQUESTS in tariff.plan_rates):
        uses[REQUESTS] = 1
    for meter, count in uses.items():
        cost = rates.get(meter, _ZERO)
        quantities[meter, cost, charged_rate(tariff, meter, cost, tier)] += count
    return +quantities


def _total(lines: Iterable[tuple[int, Decimal]]) -> int:
    total = _ZERO
    for count, rate in lines:
        total = _EXACT.fma(rate, count, total)
    return math.ceil(total)


def bill(tariff: Tariff, report: Report) -> Bill:
    """Price a call, rounding up once."""
    metered = _metered(tariff, report)
    costs = [(count, cost) for (_, cost, _), count in metered.items()]
    lines = [(meter, count, rate) for (meter, _, rate), count in metered.items()]
    if tariff.takes_stated_cost and report.stated_cost is not None:
        costs = [(1, stated := report.stated_cost.scaleb(6, _EXACT))]
        if not tariff.plan_rates:
            # The quantities stay on record, and the lines still add up to the charge.
            lines = [(meter, count, _ZERO) for meter, count, _ in lines]
            lines.append((STATED_COST, 1, _with_markup(stated, tariff)))
    charge = 0 if tariff.externally_billed else _total((count, rate) for _, count, rate in lines)
    return Bill(_total(costs), charge, lines)


@dataclass(frozen=True, slots=True)
class WorstCase:
    """The most that a call can take from a budget, as its output cap varies."""

    fixed: Fraction
    per_output_token: Fraction

    def at(self, output_tokens: int) -> int:
        return math.ceil(self.fixed + self.per_output_token * output_tokens)

    def affordable(self, room: int, most: int) -> int:
        """The highest cap up to `most` that `room` covers. Negative if not even the input fits."""
        room = max(room, 0)
        if room < self.fixed:
            return -1
        if not self.per_output_token:
            return most
        return min(most, math.floor((room - self.fixed) / self.per_output_token))


NOTHING = WorstCase(Fraction(0), Fraction(0))


def worst_charge(tariff: Tariff, bound: Bound, service_tier: str = "") -> WorstCase:
    """Any class of prompt token may be billed, in any region, at this tier or the standard one."""
    if tariff.externally_billed:
        return NOTHING
    surcharge = max(tariff.regions.values(), default=Decimal(1))
    own_prices = [(tier, tariff.prices[tier]) for tier in {"", service_tier} & tariff.prices.keys()]

    def token_rates(run: Pass) -> tuple[Fraction, Fraction]:
        """The highest for a token of the prompt, and for one of the output."""
        terms = _without_plan(tariff) if run.price else tariff
        possible = [
            (tier, rates)
            for tier, price in ([("", run.price)] if run.price else own_prices)
            for threshold, rates in [(-1, price.rates), *price.long_context.items()]
            if run.usage.prompt_tokens > threshold
        ]

        def highest(*meters: str) -> Fraction:
            costs = ((t, m, rates.get(m, _ZERO)) for t, rates in possible for m in meters)
            return Fraction(
                max(charged_rate(terms, m, _EXACT.multiply(c, surcharge), t) for t, m, c in costs)
            )

        return highest(*PROMPT_METERS), highest("output_tokens")

    prompt_rate, per_output_token = token_rates(Pass(Usage(bound.prompt_tokens)))
    fixed = bound.prompt_tokens * prompt_rate
    for run in bound.passes:
        prompt_rate, output_rate = token_rates(run)
        fixed += run.usage.prompt_tokens * prompt_rate + run.usage.output_tokens * output_rate
    for meter, uses in {**bound.uses, REQUESTS: 1}.items():
        costs = ((tier, _tool_rates(tariff, tier).get(meter, _ZERO)) for tier, _ in own_prices)
        if rate := max(charged_rate(tariff, meter, cost, tier) for tier, cost in costs):
            fixed += uses * Fraction(rate)
    return WorstCase(fixed, per_output_token)


def worst_tokens(tariff: Tariff, bound: Bound) -> WorstCase:
    if not tariff.counts_tokens:
        return NOTHING
    others = sum(run.usage.tokens for run in bound.passes)
    return WorstCase(Fraction(bound.prompt_tokens + others), Fraction(1))


def is_free(tariff: Tariff) -> bool:
    return tariff.externally_billed or not any(standard_rates(tariff).values())


def standard_rates(tariff: Tariff) -> Rates:
    """As the account pays them."""
    costs = dict.fromkeys(tariff.plan_rates, _ZERO) | tariff.prices[""].rates
    return {meter: charged_rate(tariff, meter, cost) for meter, cost in costs.items()}


def estimate(prompt: Usage, output_bytes: int) -> Usage:
    """Usage for a call that reported none, from its expected prompt and what it streamed."""
    return replace(prompt, output_tokens=math.ceil(output_bytes / BYTES_PER_TOKEN))
