"""What follows a commit. A decision only lists these, and `dispatch` carries them out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .notifications import Channel


@dataclass(frozen=True, slots=True)
class Notify:
    channel: Channel
    key: str


@dataclass(frozen=True, slots=True)
class Wake:
    """Start or signal a turn's workflow. The fields are columns of `turns`."""

    id: str
    account_id: str
    session_id: str
    root_turn_id: str
    parent_turn_id: str | None
    model: str
    traceparent: str
    wake: int


@dataclass(frozen=True, slots=True)
class WakeLines:
    """Wake the next turns in these lines of an account, or without any, all that wait for money."""

    account_id: str
    lines: Sequence[str] | None = None


@dataclass(frozen=True, slots=True)
class WakeProvider:
    """Wake the next turn that waits for one of a provider's slots."""

    provider: str


@dataclass(frozen=True, slots=True)
class Measure:
    """`record` is a counter's `add`, or a histogram's `record`."""

    record: Callable[[Any, Any], None]
    labels: Mapping[str, str] = field(default_factory=dict)
    amount: float = 1


Effect = Notify | Wake | WakeLines | WakeProvider | Measure
