"""Carrying out the effects of a commit. Nobody waits for them, and a lost one only causes delay.

Money that is added wakes all of an account's waiting turns. A hold or a slot that comes back wakes
only the next in line, and each of those passes the wake on, so a crowd is not woken for one place.
"""

from collections import Counter
from collections.abc import Iterable

from ..db.database import Database
from ..db.effects import Effect, Measure, Notify, Wake, WakeLines, WakeProvider
from ..db.queries import lines as waiting
from ..db.queries import reconciling
from ..rules import lines
from .workflows import Workflows

# Wakes of one account that this process has yet to deliver.
_MAX_PENDING = 5_000


class Dispatcher:
    def __init__(self, database: Database, workflows: Workflows | None) -> None:
        """Wakes that it cannot deliver, as without `workflows`, are left to the reconciler."""
        self._database = database
        self._workflows = workflows
        self._pending: Counter[str] = Counter()

    def publish(self, effects: Iterable[Effect]) -> None:
        spawn = self._database.background.spawn
        for effect in effects:
            match effect:
                case Notify(channel, key):
                    self._database.notifications.send(channel, key)
                case Measure(record, labels, amount):
                    record(amount, labels)
                case Wake() if self._workflows and self._pending[effect.account_id] < _MAX_PENDING:
                    self._pending[effect.account_id] += 1
                    spawn("wake", self._deliver(self._workflows, effect))
                case WakeLines():
                    spawn("wake waiters", self._wake_lines(effect))
                case WakeProvider(provider):
                    spawn("wake waiters", self._wake_for_provider(provider))

    async def _deliver(self, workflows: Workflows, wake: Wake) -> None:
        try:
            if await workflows.wake(wake) is False:
                # Its workflow has been terminated, so the reconciler must end the turn.
                await reconciling.check_now(self._database.pool, wake.id)
        finally:
            self._pending -= Counter([wake.account_id])

    async def _wake_lines(self, effect: WakeLines) -> None:
        pool, account_id = self._database.pool, effect.account_id
        if effect.lines is None:
            own = [
                n for n in await waiting.of_account(pool, account_id) if not lines.provider_of(n)
            ]
            self.publish(await waiting.wake(pool, account_id, own, None))
        else:
            self.publish(await waiting.wake(pool, account_id, effect.lines, 2))

    async def _wake_for_provider(self, provider: str) -> None:
        async with self._database.begin() as connection:
            contenders, _ = await waiting.lock_provider(connection, provider, None)
            if not contenders:
                return
            line = lines.for_provider(provider)
            woken = await waiting.wake(connection, min(contenders).account_id, [line], 1)
        self.publish(woken)
