"""What a call costs, and the most that it can cost."""

import math
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from fractions import Fraction

from ..contracts.money import METERS, Price, Rates, Tariff, Usage

_EXACT = Context(prec=100)
_PROMPT_METERS = (
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
)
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


def bill(tariff: Tariff, usage: Usage, service_tier: str = "") -> Bill:
    """Price a call at the tier that served it, rounding up once."""
    rates = _rates_at(tariff.prices.get(service_tier, tariff.prices[""]), usage.prompt_tokens)
    cost, lines = Decimal(0), []
    for meter in METERS:
        if quantity := getattr(usage, meter):
            rate = rates.get(meter, Decimal(0))
            cost = _EXACT.fma(rate, quantity, cost)
            lines.append((meter, quantity, with_markup(rate, tariff)))
    charge = 0 if tariff.externally_billed else math.ceil(with_markup(cost, tariff))
    return Bill(math.ceil(cost), charge, lines)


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


def worst_charge(tariff: Tariff, bound: Usage, service_tier: str = "") -> WorstCase:
    """`bound` is the most input and provider tools. Any class, and either tier, may be billed."""
    if tariff.externally_billed:
        return NOTHING
    possible = [
        rates
        for price in (tariff.prices[""], tariff.prices.get(service_tier, tariff.prices[""]))
        for threshold, rates in [(-1, price.rates), *price.long_context.items()]
        if bound.prompt_tokens > threshold
    ]

    def highest(*meters: str) -> Fraction:
        rate = max(rates.get(meter, Decimal(0)) for rates in possible for meter in meters)
        return Fraction(with_markup(rate, tariff))

    fixed = bound.prompt_tokens * highest(*_PROMPT_METERS)
    for meter in ("web_searches", "generated_images"):
        if quantity := getattr(bound, meter):
            fixed += quantity * highest(meter)
    return WorstCase(fixed, highest("output_tokens"))


def worst_tokens(tariff: Tariff, bound: Usage) -> WorstCase:
    if not tariff.counts_tokens:
        return NOTHING
    return WorstCase(Fraction(bound.prompt_tokens), Fraction(1))


def is_free(tariff: Tariff) -> bool:
    return tariff.externally_billed or not any(tariff.prices[""].rates.values())


def estimate(prompt: Usage, output_bytes: int) -> Usage:
    """Usage for a call that reported none, from its expected prompt and what it streamed."""
    return replace(prompt, output_tokens=math.ceil(output_bytes / BYTES_PER_TOKEN))
