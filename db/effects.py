"""What follows a commit. A decision only lists these, and `dispatch` carries them out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .notifications import Channel


class Notify(NamedTuple):
    channel: Channel
    key: str


class Wake(NamedTuple):
    """Start or signal a turn's workflow. The fields are columns of `turns`."""

    id: str
    account_id: str
    session_id: str
    root_turn_id: str
    parent_turn_id: str | None
    model: str
    traceparent: str
    wake: int


class WakeLines(NamedTuple):
    """Wake the next turns in these lines of an account, or without any, all that wait for money."""

    account_id: str
    lines: Sequence[str] | None = None


class WakeProvider(NamedTuple):
    """Wake the next turn that waits for one of a provider's slots."""

    provider: str


class Measure(NamedTuple):
    """`record` is a counter's `add`, or a histogram's `record`."""

    record: Callable[[Any, Any], None]
    labels: Mapping[str, str] | None = None
    amount: float = 1


Effect = Notify | Wake | WakeLines | WakeProvider | Measure
