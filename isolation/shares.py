"""Dividing a resource of this process among accounts.

A request or an attempt declares once whose work it is, with `working_for`. Whatever it then takes
from any `Shares` counts against that account, however deep in the call stack.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

# The service's own work, such as upkeep, belongs to no account and may use all that is free.
SERVICE = ""
_account: ContextVar[str] = ContextVar("account", default=SERVICE)


def current_account() -> str:
    return _account.get()


@contextmanager
def working_for(account_id: str) -> Iterator[None]:
    """Tasks that are created inside the block work for the account too."""
    token = _account.set(account_id)
    try:
        yield
    finally:
        _account.reset(token)


@dataclass(slots=True)
class Share:
    """An amount that an account holds, until the end of the `with` block or `release`."""

    _shares: "Shares"
    _account_id: str
    amount: int

    def shrink_to(self, amount: int) -> None:
        if (surplus := self.amount - amount) > 0:
            self.amount = amount
            self._shares._give_back(self._account_id, surplus)

    def release(self) -> None:
        self.shrink_to(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Shares:
    """A semaphore that no account can exhaust.

    An account may hold up to `each`, and up to `greed` times what it leaves free of the `total`.
    With a greed of 1, a lone account gets half, and two get a third each: a newcomer finds room.
    When room comes back, the waiting account that holds the least is served first.
    """

    def __init__(self, total: float = math.inf, *, each: float = math.inf, greed: int = 1) -> None:
        self._free = total
        self._each = each
        self._greed = greed
        # Anything larger counts as this much, so that it can be had at all.
        self._largest = min(each, max(total * greed / (greed + 1), 1))
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[tuple[int, asyncio.Future[Share]]]] = {}

    def try_take(self, amount: int = 1) -> Share | None:
        """None if the current account would have to wait."""
        account_id, amount = current_account(), int(min(amount, self._largest))
        if account_id in self._waiting or not self._has_room(account_id, amount):
            return None
        return self._grant(account_id, amount)

    async def take(self, amount: int = 1) -> Share:
        if share := self.try_take(amount):
            return share
        granted: asyncio.Future[Share] = asyncio.get_running_loop().create_future()
        line = self._waiting.setdefault(current_account(), deque())
        line.append((int(min(amount, self._largest)), granted))
        try:
            return await granted
        except asyncio.CancelledError:
            if granted.cancelled():
                self._serve_waiters()
            else:
                granted.result().release()
            raise

    def _has_room(self, account_id: str, amount: int) -> bool:
        held, left = self._held[account_id], self._free - amount
        if account_id == SERVICE or not held:
            return left >= 0
        return held + amount <= min(self._each, self._greed * left)

    def _grant(self, account_id: str, amount: int) -> Share:
        self._free -= amount
        if amount:
            self._held[account_id] += amount
        return Share(self, account_id, amount)

    def _give_back(self, account_id: str, amount: int) -> None:
        self._free += amount
        self._held[account_id] -= amount
        if not self._held[account_id]:
            del self._held[account_id]
        self._serve_waiters()

    def _serve_waiters(self) -> None:
        while account_ids := self._ready_accounts():
            account_id = min(account_ids, key=self._held.__getitem__)
            line = self._waiting.pop(account_id)
            amount, granted = line.popleft()
            granted.set_result(self._grant(account_id, amount))
            if line:
                # It goes to the back, so that accounts which hold the same take turns.
                self._waiting[account_id] = line

    def _ready_accounts(self) -> list[str]:
        """Those whose next waiter can be served. Waiters that have given up are dropped."""
        ready = []
        for account_id, line in list(self._waiting.items()):
            while line and line[0][1].cancelled():
                line.popleft()
            if not line:
                del self._waiting[account_id]
            elif self._has_room(account_id, line[0][0]):
                ready.append(account_id)
        return ready
