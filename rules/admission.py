"""Whether a call may start, and how much it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from ..contracts.config import TurnsConfig
from ..contracts.errors import FailureCode
from ..contracts.money import Shortfall
from ..contracts.turns import End, Wait, WaitReason
from .pricing import WorstCase

BALANCE = "the account's balance"
LEAST_OUTPUT_TOKENS = 256
LONGEST_RECHECK = timedelta(minutes=5)

Meter = Literal["cost", "tokens", "turns"]


@dataclass(frozen=True, slots=True)
class Budget:
    """A balance or a limit."""

    name: str
    meter: Meter
    # What is left, and the part of that which calls in flight have reserved.
    room: int
    held: int
    limit_id: str = ""
    resets: datetime | None = None
    # Whose calls count against it.
    scope: str = "account"
    subject: str = ""
    period: str = ""

    def short_by(self, amount: int) -> Shortfall:
        whose = (self.scope, self.subject, self.meter, self.period)
        return Shortfall(self.name, amount, self.resets, self.limit_id, *whose)


@dataclass(frozen=True, slots=True)
class Allowance:
    """The output cap that a call is given, and what it holds for that."""

    output_tokens: int
    hold_micros: int
    hold_tokens: int
    # The budget that lowered the cap, if any did.
    capped_by: str = field(default="", compare=False)


NO_ALLOWANCE = Allowance(0, 0, 0)


@dataclass(frozen=True, slots=True)
class Shortage:
    budget: Budget
    # The budget would do if other calls gave their holds back.
    only_held: bool
    # Otherwise, how much more it needs.
    lacking: int = 0
    # If it is only held: the call that would start once it is free.
    wanted: Allowance = NO_ALLOWANCE


@dataclass(frozen=True, slots=True)
class Waiter:
    """A turn that waits for other calls' holds: its subject in each scope, and what it will hold."""

    subjects: dict[str, str]
    hold_micros: int
    hold_tokens: int


def with_room_for(waiter: Waiter, budget: Budget) -> Budget:
    """The budget for a call that must not overtake the waiter."""
    if waiter.subjects[budget.scope] != budget.subject:
        return budget
    wanted = {"cost": waiter.hold_micros, "tokens": waiter.hold_tokens, "turns": 0}[budget.meter]
    return replace(budget, held=budget.held + wanted)


def admit(
    budgets: Sequence[Budget], needs: dict[Meter, WorstCase], most: int, least: int
) -> Allowance | Shortage:
    """Lower the output cap from `most` to what the budgets cover, but not below `least`."""
    cap, capped_by = most, ""
    for budget in budgets:
        if (affordable := needs[budget.meter].affordable(budget.room, cap)) < cap:
            cap, capped_by = affordable, budget.name
        if cap < min(least, most):
            return Shortage(budget, False, needs[budget.meter].at(min(least, most)) - budget.room)
    for budget in budgets:
        if needs[budget.meter].at(cap) > max(budget.room - budget.held, 0):
            return Shortage(budget, only_held=True, wanted=allowance(needs, cap))
    return replace(allowance(needs, cap), capped_by=capped_by)


def allowance(needs: dict[Meter, WorstCase], cap: int) -> Allowance:
    return Allowance(cap, needs["cost"].at(cap), needs["tokens"].at(cap))


def with_spare_room(budget: Budget) -> Budget:
    """The budget for a call that must never make a turn wait: a tenth of what is free."""
    return replace(budget, room=(budget.room - budget.held) // 10, held=0)


def collectable(budgets: Sequence[Budget], hold_micros: int, charge_micros: int) -> int:
    """How much of a call's charge its own hold and what is free in the budgets can cover."""
    free = min(budget.room - budget.held for budget in budgets if budget.meter == "cost")
    return min(charge_micros, hold_micros + max(free, 0))


@dataclass(frozen=True, order=True, slots=True)
class Contender:
    """An account that wants a provider's slots. The least is next in line."""

    open_calls: int
    last_admit_time: datetime
    account_id: str


def has_slot(account_id: str, contenders: Sequence[Contender], free_slots: int) -> bool:
    """Free slots go to the accounts that use the fewest, so that a flood starves nobody."""
    return account_id in [
        next_up.account_id for next_up in sorted(contenders)[: max(free_slots, 0)]
    ]


def wait_or_give_up(
    reason: WaitReason,
    detail: str,
    since: datetime,
    now: datetime,
    shortfall: Shortfall | None,
    config: TurnsConfig,
) -> Wait | End:
    """A refused turn is woken when room is made. This timer stands behind that."""
    if reason is WaitReason.BUDGET:
        code, patience = FailureCode.BUDGET_EXHAUSTED, config.budget_wait_seconds
    else:
        code, patience = FailureCode.CAPACITY_EXHAUSTED, config.capacity_wait_seconds
    deadline = since + timedelta(seconds=patience)
    if now >= deadline:
        return End.failed(code, f"waited {patience:g} s for {detail}", shortfall)
    resets = shortfall.resets if shortfall else None
    recheck = now + min(max((now - since) / 2, timedelta(seconds=15)), LONGEST_RECHECK)
    return Wait(reason, min(recheck, deadline, resets or deadline), detail)
