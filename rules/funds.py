"""An account's money, as a decision sees it."""

from datetime import date, datetime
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
    # Tools' calls are not counted here.
    open_calls: int
    credit_line_micros: int
    low_balance_micros: int
    max_concurrent_calls: int
    # Turns may be waiting for the account's holds or slots.
    is_contended: bool
    # False if the account has never had a limit.
    has_limits: bool
    # The grant that is spent first, and the balance at which it will have run out.
    first_grant_id: str | None = None
    floor_micros: int = 0
    # The part of the balance that has expired, and that only calls from before then may draw on.
    expiring_micros: int = 0
    # From this time on, its grants must be brought up to date before these figures are used.
    due_time: datetime | None = None
    # Of its newest billing event. Without a lock it means nothing.
    last_sequence: int = 0

    @property
    def room_micros(self) -> int:
        """What new calls could spend, if none were in flight."""
        return self.balance_micros + self.credit_line_micros - self.expiring_micros

    @property
    def free_micros(self) -> int:
        return max(self.room_micros - self.held_micros, 0)

    def has_one_payer_for(self, charge_micros: int) -> bool:
        """Whether the first grant, or without one the credit line, pays all of it and has more."""
        if self.expiring_micros:
            return False
        if self.first_grant_id:
            return self.balance_micros - charge_micros > self.floor_micros
        return self.highest_balance_micros <= 0


class Released(NamedTuple):
    """What a call gives back when it is settled: its hold, and a model call's slot."""

    micros: int = 0
    calls: int = 0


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
    if seen.first_grant_id:
        drop = min(drop, max(seen.balance_micros - seen.floor_micros, 0) // 2)
    elif seen.balance_micros <= 0:
        highest = min(highest, 0)
    spare_calls = max(seen.max_concurrent_calls - seen.open_calls, 0) // 2
    return seen._replace(
        balance_micros=seen.balance_micros - drop,
        highest_balance_micros=highest,
        held_micros=seen.held_micros + margin,
        open_calls=seen.open_calls + spare_calls if seen.max_concurrent_calls else _NO_BOUND,
    )


def with_hold(funds: Funds, micros: int, calls: int) -> Funds:
    return funds._replace(
        held_micros=funds.held_micros + micros, open_calls=funds.open_calls + calls
    )


def after_event(funds: Funds, amount_micros: int, released: Released) -> Funds:
    return with_hold(funds, -released.micros, -released.calls)._replace(
        balance_micros=funds.balance_micros + amount_micros,
        highest_balance_micros=funds.highest_balance_micros + amount_micros,
        last_sequence=funds.last_sequence + 1,
    )


def falls_low(before: Funds, after: Funds) -> bool:
    """Whether the balance may have fallen to the account's threshold from above it."""
    return after.balance_micros <= before.low_balance_micros < before.highest_balance_micros
