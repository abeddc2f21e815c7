"""Usage and prices."""

from dataclasses import dataclass, field, fields
from decimal import Decimal

from . import pb

# Dollars per million units, by meter: which is also micros per unit.
Rates = dict[str, Decimal]


@dataclass(frozen=True, slots=True)
class Usage:
    """What a call used. No two meters overlap; reasoning is a part of output, and no meter."""

    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    output_tokens: int = 0
    web_searches: int = 0
    generated_images: int = 0
    reasoning_tokens: int = 0

    @property
    def prompt_tokens(self) -> int:
        writes = self.cache_write_tokens + self.cache_write_1h_tokens
        return self.input_tokens + self.cache_read_tokens + writes

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, name) + getattr(other, name) for name in _FIELDS))

    def message(self) -> pb.Usage:
        return pb.Usage(
            input_tokens=self.input_tokens,
            cache_read_tokens=self.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + self.cache_write_1h_tokens,
            output_tokens=self.output_tokens,
            reasoning_tokens=self.reasoning_tokens,
        )


_FIELDS = [usage_field.name for usage_field in fields(Usage)]
METERS = [name for name in _FIELDS if name != "reasoning_tokens"]


@dataclass(frozen=True, slots=True)
class Price:
    rates: Rates
    # A prompt of more tokens than a key reprices the whole call at that key's rates.
    long_context: dict[int, Rates] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Tariff:
    """All that is needed to price a call to one model."""

    # By service tier; the standard tier is "".
    prices: dict[str, Price]
    markup_percent: Decimal = Decimal(0)
    externally_billed: bool = False
    counts_tokens: bool = True


@dataclass(frozen=True, slots=True)
class Report:
    """What is known of a call that has ended."""

    usage: Usage
    estimated: bool = False
    response_id: str = ""
    served_model: str = ""
    service_tier: str = ""
