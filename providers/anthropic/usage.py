"""Anthropic's usage, in which the prompt's cached parts are counted beside its input."""

from ...contracts.money import Pass, Report, Usage
from ..protocol import Json, without_empty
from ..provider_tools import meter_of
from ..usage import count

_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def updated(figures: Json, later: Json | None) -> Json:
    """The figures are totals so far, but some servers send 0 for those that they sent before."""
    given = without_empty(later or {})
    if tokens(figures | given).prompt_tokens < tokens(figures).prompt_tokens:
        given = {name: value for name, value in given.items() if value or name not in _PROMPT}
    for name in ("output_tokens", "cache_creation", "server_tool_use"):
        value = given.get(name)
        if name in figures and not (any(value.values()) if isinstance(value, dict) else value):
            given.pop(name, None)
    return figures | given


def tokens(figures: Json) -> Usage:
    for_an_hour = count(figures, "cache_creation.ephemeral_1h_input_tokens")
    for_minutes = count(figures, "cache_creation.ephemeral_5m_input_tokens")
    written = count(figures, "cache_creation_input_tokens") or for_an_hour + for_minutes
    output = count(figures, "output_tokens")
    return Usage(
        input_tokens=count(figures, "input_tokens"),
        cache_read_tokens=count(figures, "cache_read_input_tokens"),
        cache_write_tokens=max(written - for_an_hour, 0),
        cache_write_1h_tokens=min(for_an_hour, written),
        output_tokens=output,
        reasoning_tokens=min(count(figures, "output_tokens_details.thinking_tokens"), output),
    )


def report(figures: Json) -> Report | None:
    if "input_tokens" not in figures:
        return None
    passes = _passes(figures)
    total = sum((run.usage for run in passes), Usage()) if passes else tokens(figures)
    thinking = count(figures, "output_tokens_details.thinking_tokens")
    # Iterations do not say how much of their output was thinking.
    total += Usage(
        reasoning_tokens=max(min(thinking, total.output_tokens) - total.reasoning_tokens, 0)
    )
    uses = {
        meter_of(name.removesuffix("_requests")): count(figures, f"server_tool_use.{name}")
        for name in figures.get("server_tool_use", ())
    }
    return Report(
        total,
        service_tier="fast" if figures.get("speed") == "fast" else figures.get("service_tier", ""),
        uses=uses,
        passes=passes,
        region=str(figures.get("inference_geo", "")),
    )


def _passes(figures: Json) -> tuple[Pass, ...]:
    """The top-level figures leave out compactions and advisors. `iterations` has them all."""
    iterations = figures.get("iterations", ())
    own = [e for e in iterations if e.get("type", "message") in ("message", "fallback_message")]
    if iterations and not any(tokens(entry).prompt_tokens for entry in own):
        iterations = [*(entry for entry in iterations if entry not in own), figures]
    return tuple(Pass(tokens(entry), str(entry.get("model") or "")) for entry in iterations)
