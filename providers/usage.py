"""Reading usage in OpenAI's convention, wherever a vendor puts each figure."""

import math
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from typing import Any

from ..contracts.money import Report, Usage
from .provider_tools import kind_of, meter_of

# Each figure under the names that vendors give it. The first that is not zero counts.
_PROMPT = ("prompt_tokens", "input_tokens")
_OUTPUT = ("completion_tokens", "output_tokens")
_CACHE_READ = (
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "prompt_cache_hit_tokens",
    "cache_read_input_tokens",
    "cached_tokens",
    "num_cached_tokens",
)
_CACHE_WRITE = (
    "prompt_tokens_details.cache_write_tokens",
    "input_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_creation_input_tokens",
    "cache_creation_input_tokens",
)
_LONG_CACHE_WRITE = (
    "prompt_tokens_details.cache_write_tokens_details.ttl_12h_tokens",
    "input_tokens_details.cache_write_tokens_details.ttl_12h_tokens",
)
_REASONING = (
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
    "reasoning_tokens",
)
_WEB_SEARCHES = (
    "server_tool_use_details.web_search_requests",
    "server_tool_use.web_search_requests",
    "num_search_queries",
)
_TICKS_PER_DOLLAR = 10**10
_MOST_DOLLARS = 10**6


def _at(figures: Any, path: str) -> Any:
    for name in path.split("."):
        figures = figures.get(name) if isinstance(figures, dict) else None
    return figures


def count(figures: Any, *paths: str) -> int:
    """The first of these figures that is there and not zero. A path has dots between its names."""
    for path in paths:
        if value := _at(figures, path):
            return min(max(int(value), 0), 10**10)
    return 0


def has_tokens(figures: Any) -> bool:
    return any(_at(figures, name) is not None for name in (*_PROMPT, *_OUTPUT))


def with_usage(report: Report | None, figures: Any) -> Report | None:
    """The report so far, updated by a frame's figures. They are totals, and zeros undo nothing."""
    if not has_tokens(figures):
        return report
    latest = Report(_tokens(figures), uses=_uses(figures), stated_cost=_stated_cost(figures))
    if report is None:
        return latest
    prompt = latest.usage if latest.usage.prompt_tokens else report.usage
    output = latest.usage if latest.usage.output_tokens else report.usage
    return replace(
        report,
        usage=replace(
            prompt, output_tokens=output.output_tokens, reasoning_tokens=output.reasoning_tokens
        ),
        uses={**report.uses, **latest.uses},
        stated_cost=latest.stated_cost or report.stated_cost,
    )


def _tokens(figures: Any) -> Usage:
    """The prompt's count includes its cached parts."""
    prompt, completion = count(figures, *_PROMPT), count(figures, *_OUTPUT)
    read = min(count(figures, *_CACHE_READ), prompt)
    written = min(count(figures, *_CACHE_WRITE), prompt - read)
    for_long = min(count(figures, *_LONG_CACHE_WRITE), written)
    # Gemini and xAI count reasoning in the total alone.
    output = max(completion, count(figures, "total_tokens") - prompt if prompt else 0)
    return Usage(
        input_tokens=prompt - read - written,
        cache_read_tokens=read,
        cache_write_tokens=written - for_long,
        cache_write_1h_tokens=for_long,
        output_tokens=output,
        reasoning_tokens=min(count(figures, *_REASONING) or output - completion, output),
    )


def _uses(figures: Any) -> Counter[str]:
    uses = Counter({meter_of("web_search"): count(figures, *_WEB_SEARCHES)})
    if by_tool := figures.get("server_side_tool_usage_details"):
        for name in by_tool:
            if name.endswith("_calls"):
                uses[meter_of(kind_of(name))] += count(by_tool, name)
        # These zeros are kept: xAI shows calls that failed, and counts only those that it bills.
        return uses
    return +uses


def _dollars(figures: Any, path: str) -> Decimal | None:
    value = _at(figures, path)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return Decimal(str(value)) if is_number and math.isfinite(value) and value >= 0 else None


def _stated_cost(figures: Any) -> Decimal | None:
    if (ticks := _dollars(figures, "cost_in_usd_ticks")) is not None:
        cost = ticks / _TICKS_PER_DOLLAR
    elif (total := _dollars(figures, "cost.total_cost")) is not None:
        cost = total
    elif (charged := _dollars(figures, "cost")) is None:
        return None
    elif not figures.get("is_byok"):
        cost = charged
    elif (upstream := _dollars(figures, "cost_details.upstream_inference_cost")) is not None:
        # On the operator's own vendor key, OpenRouter's `cost` is only its fee.
        cost = charged + upstream
    else:
        return None
    return cost if cost <= _MOST_DOLLARS else None
