"""Which reasoning settings a model takes, as far as its name tells.

A model that is not known here is sent what the agent asked for. If the provider refuses that,
`concessions` leaves it out.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, get_args

from ..contracts.config import Dialect, Effort

_LEVELS: tuple[str, ...] = get_args(Effort)


def _span(least: Effort, most: Effort) -> tuple[str, ...]:
    return _LEVELS[_LEVELS.index(least) : _LEVELS.index(most) + 1]


# OpenAI's models that do not reason. Fine-tuned ones have the prefix `ft:`.
_PLAIN_OPENAI = r"(ft:)?(gpt-[34]|chatgpt-|gpt-5-chat)"
# Patterns for the start of a name. The first that matches counts.
_EFFORTS: dict[str, tuple[str, ...]] = {
    _PLAIN_OPENAI: (),
    r"o\d": _span("low", "high"),
    r"gpt-5-pro": ("high",),
    r"gpt-5\.\d-pro": _span("medium", "xhigh"),
    r"gpt-5\.\d-chat": ("medium",),
    r"gpt-5(\.1)?-codex": _span("low", "high"),
    r"gpt-5\.\d-codex": _span("low", "xhigh"),
    r"gpt-5(-|$)": _span("minimal", "high"),
    r"gpt-5\.1": ("none", *_span("low", "high")),
    r"gpt-5\.\d": ("none", *_span("low", "xhigh")),
    r"gpt-6(\.\d)?-astra|gpt-6\.\d-sol": _span("low", "max"),
    r"gpt-6": ("none", *_span("low", "max")),
    r"grok-3-mini": ("low", "high"),
    r"grok-4\.3(-|$)": ("none", *_span("low", "xhigh")),
    r"grok-4\.[5-7](-|$)|grok-.*multi-agent": _span("low", "xhigh"),
    r"grok-([34](-|$)|4\.20|code|build)": (),
}
# Open models take what their host lets them.
_HOSTED_EFFORTS: dict[Dialect, dict[str, tuple[str, ...]]] = {
    "groq": {r"gpt-oss": _span("low", "high"), r"llama": ()},
    "mistral": {r"mistral-(small|medium)|magistral": ("none", "high")},
}


def _own_name(upstream: str) -> str:
    """Without a gateway's prefix, such as `openai/`."""
    return upstream.lower().rpartition("/")[2]


def nearest(effort: str, accepted: Sequence[str]) -> str:
    """The accepted effort that is closest to this one, or "" if there is none."""
    if not effort or not accepted:
        return ""

    def distance(one: str, other: str) -> int:
        return abs(_LEVELS.index(one) - _LEVELS.index(other))

    return min(accepted, key=lambda level: (distance(level, effort), distance(level, "medium")))


@lru_cache(maxsize=1024)
def effort_for(upstream: str, dialect: Dialect, effort: str) -> str:
    """What to send on OpenAI's protocols. OpenRouter translates efforts itself."""
    known = {} if dialect == "openrouter" else _HOSTED_EFFORTS.get(dialect, {}) | _EFFORTS
    for pattern, accepted in known.items():
        if re.match(pattern, _own_name(upstream)):
            return nearest(effort, accepted)
    return effort


def may_reason(upstream: str) -> bool:
    return not re.match(_PLAIN_OPENAI, _own_name(upstream))


def is_openai_reasoner(upstream: str) -> bool:
    return may_reason(upstream) and bool(re.match(r"o\d|gpt-\d", _own_name(upstream)))


def is_mistral(upstream: str) -> bool:
    return bool(re.search(r"(mi|magi|dev|code|mini)stral|[mp]ixtral", upstream.lower()))


@dataclass(frozen=True, slots=True)
class Claude:
    # `enabled` thinks within a budget of tokens. With `adaptive`, the effort says how much.
    thinking: Literal["", "enabled", "adaptive"]
    efforts: tuple[str, ...]
    # The thinking type that turns it off, if the model has one.
    off: Literal["", "disabled", "between_tools"] = "disabled"


_CLAUDE = re.compile(r"claude-(?:([a-z]+)-)?(\d+)(?:[-.](\d)(?!\d))?")


def claude(upstream: str) -> Claude:
    """For any model on Anthropic's protocol. Clouds put prefixes and suffixes around the name."""
    every = _span("low", "max")
    if not (named := _CLAUDE.search(upstream.lower())):
        return Claude("adaptive", every)
    line, version = named[1], (int(named[2]), int(named[3] or 0))
    if version < (3, 7):
        return Claude("", (), off="")
    if version < (4, 6):
        return Claude(
            "enabled", _span("low", "high") if (line, version) == ("opus", (4, 5)) else ()
        )
    if version == (4, 6):
        return Claude("adaptive", (*_span("low", "high"), "max"))
    if (line, version) == ("sonnet", (5, 5)):
        return Claude("adaptive", every, off="between_tools")
    can_stop = line == "haiku" or (version < (5, 5) and line in ("opus", "sonnet"))
    return Claude("adaptive", every, off="disabled" if can_stop else "")


def can_force_claude(upstream: str) -> bool:
    """The newest models answer a `tool_choice` of `any` or `tool` with a 400."""
    if not (named := _CLAUDE.search(upstream.lower())):
        return True
    version = (int(named[2]), int(named[3] or 0))
    return version < ((5, 1) if named[1] in ("fable", "mythos") else (5, 5))


def reads_pdfs(upstream: str) -> bool:
    """Another model's server may drop a PDF without a word, so its name has to vouch for it."""
    is_openais = re.match(
        r"(ft:)?(gpt-(4o|4\.\d|[5-9])|o[134](?!-mini)|o4-mini)", _own_name(upstream)
    )
    return bool(is_openais or _CLAUDE.search(upstream.lower()))
