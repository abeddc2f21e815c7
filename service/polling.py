"""PollActions: handing calls of callers' tools to the workers that wait for them.

However many polls an account has open on a process, one task looks for calls on behalf of them
all: when Postgres says that there is a new one, when a poll arrives, and every few seconds.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from ..contracts import limits, pb
from ..contracts.errors import Invalid, Outage, OverLimit, Refusal
from ..db.queries import actions as stored_actions
from ..db.queries.actions import StoredAction, Unclaimed
from ..isolation.shares import working_for
from ..process.node import Node
from ..rules.tools import SAFE_NAME
from ..turns import actions
from . import checks
from .access import Authenticator, Caller
from .actions import lease_of
from .handlers import Handlers
from .watching import POLL_SECONDS

WAIT_SECONDS = 20
# Of one poll, and of all that wait on one board.
_MOST_NAMES = 1_000


@dataclass(eq=False, slots=True)
class _Poll:
    names: frozenset[str]
    most: int
    # It is given calls to try for. Another process, or a follower of their turns, may be quicker.
    offer: asyncio.Future[list[Unclaimed]] = field(default_factory=asyncio.Future)


class _Board:
    """One account's waiting polls, longest first."""

    def __init__(self, node: Node, account_id: str) -> None:
        self._node, self._account_id = node, account_id
        self.waiting: list[_Poll] = []
        # How many of them want each name.
        self._names: Counter[str] = Counter()
        # The ids of the calls that polls are trying for.
        self.offered: set[str] = set()
        self.news = asyncio.Event()

    async def serve(self) -> None:
        """Until it is cancelled."""
        node, key = self._node, actions.tool_calls_key(self._account_id)
        with (
            working_for(self._account_id),
            node.database.notifications.subscribe(key, self.news.set),
        ):
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self.news.wait()
                self.news.clear()
                with suppress(Outage):
                    await self._look()

    def add(self, poll: _Poll) -> None:
        if len(self._names.keys() | poll.names) > _MOST_NAMES:
            raise OverLimit(f"the account's open polls may have {_MOST_NAMES} tool names in all")
        self.waiting.append(poll)
        self._names.update(poll.names)
        self.news.set()

    def remove(self, poll: _Poll) -> None:
        self.waiting.remove(poll)
        self._names -= Counter(poll.names)

    def take_back(self, offer: Sequence[Unclaimed]) -> None:
        """Any of these that are still unclaimed are offered again."""
        self.offered.difference_update(call.id for call in offer)
        self.news.set()

    async def _look(self) -> None:
        if not (names := list(self._names)):
            return
        count = min(sum(poll.most for poll in self.waiting), limits.POLLED_ACTIONS)
        found = await stored_actions.unclaimed(
            self._node.pool, self._account_id, names, count, self.offered
        )
        # There may be more than were asked for.
        if len(found) == count:
            self.news.set()
        for poll in list(self.waiting):
            if share := _share_of(poll, [call for call in found if call.id not in self.offered]):
                self.offered.update(call.id for call in share)
                self.remove(poll)
                poll.offer.set_result(share)


def _share_of(poll: _Poll, calls: Sequence[Unclaimed]) -> list[Unclaimed]:
    share, size = list[Unclaimed](), 0
    for call in calls:
        if call.topic in poll.names and len(share) < poll.most and size < limits.PAGE_BYTES:
            share.append(call)
            size += call.size
    return share


class Polling(Handlers):
    def __init__(self, node: Node, authenticator: Authenticator) -> None:
        super().__init__(node, authenticator)
        # By account: its board, the task that serves it, and how many polls use it.
        self._boards: dict[str, tuple[_Board, asyncio.Task[None]]] = {}
        self._open: Counter[str] = Counter()

    async def poll_actions(
        self, request: pb.PollActionsRequest, caller: Caller
    ) -> pb.PollActionsResponse:
        _check(request)
        if (earlier := await self._repeat(request, caller.account_id)) or request.only_repeat:
            return pb.PollActionsResponse(actions=earlier)
        deadline = asyncio.get_running_loop().time() + WAIT_SECONDS
        with self._board(caller.account_id) as board:
            caller.step_aside()
            while offer := await self._wait(board, request, deadline):
                if claimed := await self._claim(board, offer, request, caller):
                    return pb.PollActionsResponse(actions=[each.action for each in claimed])
        return pb.PollActionsResponse()

    async def _repeat(self, request: pb.PollActionsRequest, account_id: str) -> list[pb.Action]:
        """What an earlier try of this request claimed, with the claims renewed."""
        if not request.request_id:
            return []
        found, which = [], (account_id, request.request_id, request.claimant)
        for action_id, turn_id in await stored_actions.of_poll(self.pool, *which):
            renew = partial(
                actions.renew_for_poll,
                poll_id=request.request_id,
                action_id=action_id,
                claimant=request.claimant,
                lease=lease_of(request),
            )
            with suppress(Refusal):
                found.append(await self.writer.change_turn(turn_id, renew, account_id))
        return found

    @contextmanager
    def _board(self, account_id: str) -> Iterator[_Board]:
        if self._open[account_id] >= limits.OPEN_POLLS:
            raise OverLimit(f"the account already has {limits.OPEN_POLLS} polls open")
        if account_id not in self._boards:
            board = _Board(self.node, account_id)
            serving = self.node.database.background.spawn("serve polls", board.serve())
            self._boards[account_id] = (board, serving)
        self._open[account_id] += 1
        try:
            yield self._boards[account_id][0]
        finally:
            self._open[account_id] -= 1
            if not self._open[account_id]:
                del self._open[account_id]
                self._boards.pop(account_id)[1].cancel()

    async def _wait(
        self, board: _Board, request: pb.PollActionsRequest, deadline: float
    ) -> list[Unclaimed]:
        """Empty if the time is up."""
        poll = _Poll(frozenset(request.tool_names), request.max_actions or 1)
        board.add(poll)
        try:
            await asyncio.wait([poll.offer], timeout=deadline - asyncio.get_running_loop().time())
        except asyncio.CancelledError:
            board.take_back(poll.offer.result() if poll.offer.done() else [])
            raise
        finally:
            if not poll.offer.done():
                board.remove(poll)
        return poll.offer.result() if poll.offer.done() else []

    async def _claim(
        self, board: _Board, offer: list[Unclaimed], request: pb.PollActionsRequest, caller: Caller
    ) -> list[StoredAction]:
        """If the caller hangs up meanwhile, the claims are undone, so that no call is left to lapse."""
        account_id, spawn = caller.account_id, self.node.database.background.spawn

        async def claim_all() -> list[StoredAction]:
            with working_for(account_id):
                try:
                    tries = await asyncio.gather(
                        *(self._try(c, request, account_id) for c in offer)
                    )
                finally:
                    board.take_back(offer)
            return [claimed for claimed in tries if claimed]

        async def undo() -> None:
            for claimed in await claiming:
                with suppress(Refusal):
                    release = partial(actions.release, claimed=claimed)
                    await self.writer.change_turn(claimed.action.turn_id, release)

        try:
            # The key may have been revoked while the poll waited.
            await self.authenticator.identify(caller.secret)
        except BaseException:
            board.take_back(offer)
            raise
        claiming = spawn("claim for a poll", claim_all())
        try:
            return await asyncio.shield(claiming)
        except asyncio.CancelledError:
            spawn("undo a poll's claims", undo())
            raise

    async def _try(
        self, call: Unclaimed, request: pb.PollActionsRequest, account_id: str
    ) -> StoredAction | None:
        claim = partial(
            actions.claim_for_poll,
            action_id=call.id,
            claimant=request.claimant,
            lease=lease_of(request),
            poll_id=request.request_id or None,
        )
        with suppress(Refusal):
            return await self.writer.change_turn(call.turn_id, claim, account_id)
        return None


def _check(request: pb.PollActionsRequest) -> None:
    checks.required(request, "tool_names", "claimant")
    checks.at_most("tool_names", request.tool_names, _MOST_NAMES)
    for index, name in enumerate(request.tool_names):
        if not SAFE_NAME.fullmatch(name):
            raise Invalid(f"tool_names[{index}]", f"must match {SAFE_NAME.pattern}")
    checks.between("max_actions", request.max_actions, 0, limits.POLLED_ACTIONS)
    lease_of(request)
