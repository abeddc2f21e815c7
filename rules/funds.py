"""An account's money, as a decision sees it."""

from datetime import date
from typing import NamedTuple

_NO_BOUND = 2**63 - 1


class Funds(NamedTuple):
    """Exact if the account's row is locked, and otherwise a worst case that the commit verifies."""

    account_id: str
    # The real balance lies between these two.
    balance_micros: int
    highest_balance_micros: int
    # The real figures are at most these.
    held_micros: int
    open_calls: int
    credit_line_micros: int
    low_balance_micros: int
    max_concurrent_calls: int
    # Turns may be waiting for the account's holds or slots.
    is_contended: bool
    # False if the account has never had a limit.
    has_limits: bool

    @property
    def free_micros(self) -> int:
        return self.balance_micros + self.credit_line_micros - self.held_micros


class Room(NamedTuple):
    """What must be free, on each meter, under every limit on these subjects."""

    account_id: str
    day: date
    scopes: tuple[str, ...]
    subjects: tuple[str, ...]
    cost: int
    tokens: int
    turns: int


def worst_case(seen: Funds) -> Funds:
    """Bounds that the account is likely to stay within, although all of its turns keep changing it.

    They give up half of what is free. A call that fits in them fits in the real account, so most
    admissions and settlements need no lock while they are decided.
    """
    margin, threshold = seen.free_micros // 4, seen.low_balance_micros
    if seen.balance_micros > threshold:
        drop, highest = min(margin, (seen.balance_micros - threshold) // 2), _NO_BOUND
    else:
        drop, highest = margin, threshold
    spare_calls = max(seen.max_concurrent_calls - seen.open_calls, 0) // 2
    return seen._replace(
        balance_micros=seen.balance_micros - drop,
        highest_balance_micros=highest,
        held_micros=seen.held_micros + margin,
        open_calls=seen.open_calls + spare_calls if seen.max_concurrent_calls else _NO_BOUND,
    )


def moved(funds: Funds, amount_micros: int = 0, held_micros: int = 0, calls: int = 0) -> Funds:
    return funds._replace(
        balance_micros=funds.balance_micros + amount_micros,
        highest_balance_micros=funds.highest_balance_micros + amount_micros,
        held_micros=funds.held_micros + held_micros,
        open_calls=funds.open_calls + calls,
    )


def falls_low(before: Funds, after: Funds) -> bool:
    """Whether the balance may have fallen to the account's threshold from above it."""
    return after.balance_micros <= before.low_balance_micros < before.highest_balance_micros
