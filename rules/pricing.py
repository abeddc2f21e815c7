"""What a call costs, and the most that it can cost."""

import math
from collections import Counter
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


@dataclass(frozen=True, slots=True)
class Bill:
    cost_micros: int
    charge_micros: int
    # Meter, quantity and the account's rate.
    lines: list[tuple[str, int, Decimal]]


def with_markup(rate: Decimal, tariff: Tariff) -> Decimal:
    return _EXACT.multiply(rate, _EXACT.add(tariff.markup_percent, 100)).scaleb(-2, _EXACT)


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


def _metered(tariff: Tariff, report: Report) -> Counter[tuple[str, Decimal]]:
    """The quantity for each meter and rate, at the tier and in the region that served the call."""
    own_price = tariff.prices.get(report.service_tier, tariff.prices[""])
    surcharge = tariff.regions.get(report.region, 1)
    quantities: Counter[tuple[str, Decimal]] = Counter()
    for run in report.passes or [Pass(report.usage)]:
        rates = _rates_at(run.price or own_price, run.usage.prompt_tokens)
        for meter in TOKEN_METERS:
            quantities[meter, _EXACT.multiply(rates[meter], surcharge)] += getattr(run.usage, meter)
    rates = _tool_rates(tariff, report.service_tier)
    for meter, uses in report.uses.items():
        quantities[meter, rates.get(meter, Decimal(0))] += uses
    if REQUESTS in rates and report.usage.tokens:
        quantities[REQUESTS, rates[REQUESTS]] = 1
    return +quantities


def bill(tariff: Tariff, report: Report) -> Bill:
    """Price a call, rounding up once."""
    lines = [(meter, count, rate) for (meter, rate), count in _metered(tariff, report).items()]
    if tariff.takes_stated_cost and report.stated_cost is not None:
        # The quantities stay on record, and the lines still add up to the cost.
        lines = [(meter, count, Decimal(0)) for meter, count, _ in lines]
        lines.append((STATED_COST, 1, report.stated_cost.scaleb(6, _EXACT)))
    cost = Decimal(0)
    for _, count, rate in lines:
        cost = _EXACT.fma(rate, count, cost)
    charge = 0 if tariff.externally_billed else math.ceil(with_markup(cost, tariff))
    charged_lines = [(meter, count, with_markup(rate, tariff)) for meter, count, rate in lines]
    return Bill(math.ceil(cost), charge, charged_lines)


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
    surcharge = Fraction(max(tariff.regions.values(), default=1))
    own_prices = [tariff.prices[""], tariff.prices.get(service_tier, tariff.prices[""])]

    def token_rates(prices: list[Price], prompt_tokens: int) -> tuple[Fraction, Fraction]:
        """The highest for a token of the prompt, and for one of the output."""
        possible = [
            rates
            for price in prices
            for threshold, rates in [(-1, price.rates), *price.long_context.items()]
            if prompt_tokens > threshold
        ]
        prompt = max(rates[meter] for rates in possible for meter in PROMPT_METERS)
        output = max(rates["output_tokens"] for rates in possible)
        return charged(prompt) * surcharge, charged(output) * surcharge

    def charged(rate: Decimal) -> Fraction:
        return Fraction(with_markup(rate, tariff))

    prompt_rate, per_output_token = token_rates(own_prices, bound.prompt_tokens)
    fixed = bound.prompt_tokens * prompt_rate
    for run in bound.passes:
        prompt_rate, output_rate = token_rates(
            [run.price] if run.price else own_prices, run.usage.prompt_tokens
        )
        fixed += run.usage.prompt_tokens * prompt_rate + run.usage.output_tokens * output_rate
    for meter, uses in {**bound.uses, REQUESTS: 1}.items():
        if rate := max(price.rates.get(meter, Decimal(0)) for price in own_prices):
            fixed += uses * charged(rate)
    return WorstCase(fixed, per_output_token)


def worst_tokens(tariff: Tariff, bound: Bound) -> WorstCase:
    if not tariff.counts_tokens:
        return NOTHING
    others = sum(run.usage.tokens for run in bound.passes)
    return WorstCase(Fraction(bound.prompt_tokens + others), Fraction(1))


def is_free(tariff: Tariff) -> bool:
    return tariff.externally_billed or not any(tariff.prices[""].rates.values())


def estimate(prompt: Usage, output_bytes: int) -> Usage:
    """Usage for a call that reported none, from its expected prompt and what it streamed."""
    return replace(prompt, output_tokens=math.ceil(output_bytes / BYTES_PER_TOKEN))
