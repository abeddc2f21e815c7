"""Usage and prices."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from decimal import Decimal
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from . import pb

# Dollars per million units, by meter: which is also micros per unit.
Rates = dict[str, Decimal]

PROMPT_METERS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens")
TOKEN_METERS = (*PROMPT_METERS, "output_tokens")
# Some vendors charge a fee for each call, beside its tokens.
REQUESTS = "requests"
TOOL_CALLS = "tool_calls"
SECONDS = "sandbox_seconds"


def dollars(micros: int) -> str:
    return f"{'-' * (micros < 0)}${Decimal(abs(micros)).scaleb(-6):,.6f}"


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens of a call. No two meters overlap; reasoning is a part of output, and no meter."""

    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    output_tokens: int = 0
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


@dataclass(frozen=True, slots=True)
class Price:
    rates: Rates
    # A prompt of more tokens than a key reprices the whole call at that key's rates.
    long_context: dict[int, Rates] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Tariff:
    """All that is needed to price a call to one model or tool."""

    # By service tier; the standard tier is "".
    prices: dict[str, Price]
    markup_percent: Decimal = Decimal(0)
    externally_billed: bool = False
    counts_tokens: bool = True
    # What the token rates are multiplied by, for each region where inference costs more.
    regions: dict[str, Decimal] = field(default_factory=dict)
    # The token rates are only the catalog's, so a cost that the vendor states overrules them.
    takes_stated_cost: bool = False
    # The account's plan has these rates of its own, in place of cost and markup.
    plan_rates: Rates = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Pass:
    """One run of a model. A call has several if the provider compacts or asks an advisor in it."""

    usage: Usage
    # Set if another model ran it than the one that was called, with that model's price if known.
    model: str = ""
    price: Price | None = None


@dataclass(frozen=True, slots=True)
class Report:
    """What is known of a call that has ended."""

    usage: Usage
    estimated: bool = False
    response_id: str = ""
    served_model: str = ""
    service_tier: str = ""
    # The uses of provider-run tools, by meter.
    uses: Mapping[str, int] = field(default_factory=dict)
    # Where the provider breaks `usage` down, its parts.
    passes: tuple[Pass, ...] = ()
    region: str = ""
    # In dollars.
    stated_cost: Decimal | None = None


@dataclass(frozen=True, slots=True)
class Bound:
    """The most that a call can use, beside its own output."""

    prompt_tokens: int
    # The uses of provider-run tools, by meter.
    uses: Mapping[str, int] = field(default_factory=dict)
    # The runs of other models that those tools can cause.
    passes: tuple[Pass, ...] = ()


@dataclass(frozen=True, slots=True)
class Shortfall:
    """A budget that cannot pay for a call. Without a limit's id, it is the balance."""

    budget: str
    short_by: int
    resets: datetime | None = None
    limit_id: str = ""
    scope: str = "account"
    subject: str = ""
    meter: str = "cost"
    period: str = ""

    def message(self) -> pb.BudgetShortfall:
        return pb.BudgetShortfall(
            budget=self.budget,
            limit_id=self.limit_id,
            subject=self.subject,
            short_by=self.short_by,
            reset_time=timestamp(self.resets),
            **limit_enums(self.scope, self.meter, self.period),
        )


def timestamp(time: datetime | None) -> Timestamp | None:
    if time is None:
        return None
    (message := Timestamp()).FromDatetime(time)
    return message


def limit_enums(scope: str, meter: str, period: str) -> dict[str, Any]:
    """These three fields of a message, from the words that are stored."""
    words = {"scope": scope, "meter": meter, "period": period or "unspecified"}
    return {name: f"LIMIT_{name}_{word}".upper() for name, word in words.items()}
