"""Changes, and the draft on which a decision collects them. Nothing here does I/O."""

import hashlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ..contracts.ids import id_at
from ..rules.credit import Credit
from ..rules.funds import Funds, Room, worst_case
from .effects import Effect
from .pool import Connection
from .queries.accounts import lock_funds
from .snapshots import Read, Snapshot
from .statements import Write

T = TypeVar("T")
P = ParamSpec("P")


class Changes(NamedTuple):
    writes: tuple[Write, ...]
    effects: tuple[Effect, ...]
    # The worst case that the decision took the account to be in, if it had no lock on it.
    assumed_funds: Funds | None = None
    # What it then took to be free under the account's limits, without having read them.
    assumed_room: Room | None = None


class Unread(Exception):
    """The snapshot lacks these facts, or without any, its locks. This never leaves a decision."""

    def __init__(self, reads: Iterable[Read] = ()) -> None:
        self.reads = tuple(dict.fromkeys(reads))


class Draft:
    """A decision's scratch pad. If the decision is cut short, its draft is simply dropped."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.now, self.is_locked = snapshot.now, snapshot.is_locked
        self._snapshot = snapshot
        self._writes: list[Write] = []
        self._effects: list[Effect] = []
        self._funds: dict[str, Funds] = {}
        self._assumed_funds: Funds | None = None
        self._assumed_room: Room | None = None
        self._draws = 0
        # By account: its grants with this draft's changes, once the draft has needed them.
        self.credit: dict[str, Credit] = {}
        # The snapshot's funds with this draft's changes, for whoever caches the outcome.
        self.seen_funds = snapshot.funds

    def read(
        self,
        query: Callable[Concatenate[Connection, P], Awaitable[T]],
        *arguments: P.args,
        **_: P.kwargs,
    ) -> T:
        """The query's answer from the snapshot, which does not show this draft's own writes.

        If the snapshot lacks it, it is read under the locks and the decision starts again.
        """
        read = Read(query, arguments)
        if read not in self._snapshot.facts:
            raise Unread([read])
        fact: T = self._snapshot.facts[read]
        return fact

    def for_each(self, items: Iterable[T], decide: Callable[[T], Any]) -> None:
        """A loop whose missing facts are all read at once, so that it starts again only once."""
        reads: list[Read] = []
        is_complete = True
        for item in items:
            try:
                decide(item)
            except Unread as unread:
                reads += unread.reads
                is_complete = False
        if not is_complete:
            raise Unread(reads)

    def require_locks(self) -> None:
        """What follows needs the account's exact funds, and not just their worst case."""
        if not self.is_locked:
            raise Unread

    def funds(self, account_id: str) -> Funds:
        """With this draft's changes. Every write to an account's money must ask for these first."""
        if account_id not in self._funds:
            if self._snapshot.funds and not self.is_locked:
                self._funds[account_id] = self._assumed_funds = worst_case(self._snapshot.funds)
            else:
                self._funds[account_id] = self.read(lock_funds, account_id)
        return self._funds[account_id]

    def lock_account(self, account_id: str) -> Funds:
        """Its exact funds. What is read of its ledger or limits after this stays so until the commit."""
        self.require_locks()
        return self.funds(account_id)

    def assume_room(self, room: Room) -> None:
        """Leave it to the commit to verify this. If it is not so, the decision is made under locks."""
        assert self._assumed_funds and not self._assumed_room
        self._assumed_room = room

    def change_funds(self, account_id: str, change: Callable[[Funds], Funds]) -> Funds:
        self._funds[account_id] = after = change(self.funds(account_id))
        if self.seen_funds and self.seen_funds.account_id == account_id:
            self.seen_funds = after if self.is_locked else change(self.seen_funds)
        return after

    def write_first(self, write: Write) -> None:
        """For a row that other writes refer to. They may be in an earlier statement otherwise."""
        self._writes.insert(0, write)

    def write(self, *writes: Write) -> None:
        self._writes += writes

    def after_commit(self, *effects: Effect) -> None:
        self._effects += effects

    def _noise(self) -> bytes:
        self._draws += 1
        return hashlib.blake2b(b"%d" % self._draws, key=self._snapshot.seed, digest_size=8).digest()

    def new_id(self, prefix: str) -> str:
        return id_at(prefix, self.now, self._noise())

    def random_id(self) -> int:
        return int.from_bytes(self._noise()) >> 1

    def jitter(self) -> float:
        """From 0 to 1."""
        return self.random_id() / 2**63

    def changes(self) -> Changes:
        return Changes(
            tuple(self._writes), tuple(self._effects), self._assumed_funds, self._assumed_room
        )
