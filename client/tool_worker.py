"""A process that runs an account's caller tools, whichever sessions call them."""

import asyncio
import logging
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..contracts import limits, pb
from ..rules.signatures import name_of
from .claims import new_claimant, renewing, resolve
from .connection import Connection, TurngateError
from .handlers import Function, Handlers

log = logging.getLogger("turngate.client")
# How long a worker that is stopping tries to reach the service about its last poll.
_LAST_POLL_SECONDS = 5


class ToolWorker:
    def __init__(
        self,
        client: Connection,
        functions: Sequence[Function],
        concurrency: int,
        lease_seconds: float,
    ) -> None:
        self._names = [name_of(function) for function in functions]
        if not functions or len(set(self._names)) < len(functions):
            raise ValueError("`functions` must be one or more, each with a name of its own")
        if concurrency < 1 or lease_seconds <= 0:
            raise ValueError("`concurrency` and `lease_seconds` must be positive")
        self._client, self._concurrency, self._lease_seconds = client, concurrency, lease_seconds
        self._threads = ThreadPoolExecutor(concurrency, "turngate-tool")
        self._handlers = Handlers(functions, threads=self._threads)
        self._running: set[asyncio.Task[None]] = set()

    async def run(self, stop: asyncio.Event) -> None:
        """It outlasts any outage. If it is refused, it finishes its calls and raises TurngateError."""
        stopping = asyncio.create_task(stop.wait())
        try:
            try:
                while not stop.is_set():
                    if room := self._concurrency - len(self._running):
                        self._start(await self._next_calls(room, stopping))
                    else:
                        await asyncio.wait(
                            [stopping, *self._running], return_when="FIRST_COMPLETED"
                        )
            except TurngateError:
                await asyncio.gather(*self._running)
                raise
            await asyncio.gather(*self._running)
        finally:
            for task in (stopping, *self._running):
                task.cancel()
            self._threads.shutdown(wait=False)

    async def _next_calls(self, room: int, stopping: asyncio.Task[bool]) -> Sequence[pb.Action]:
        request = pb.PollActionsRequest(
            request_id=uuid.uuid4().hex,
            tool_names=self._names,
            claimant=new_claimant(),
            lease_seconds=self._lease_seconds,
            max_actions=min(room, limits.POLLED_ACTIONS),
        )
        polling = asyncio.create_task(self._poll(request))
        try:
            await asyncio.wait([polling, stopping], return_when="FIRST_COMPLETED")
            if polling.done():
                return polling.result()
        finally:
            polling.cancel()
        # The poll may have claimed calls just as it was hung up on.
        request.only_repeat = True
        with suppress(TurngateError, TimeoutError):
            async with asyncio.timeout(_LAST_POLL_SECONDS):
                return (await self._client.call(self._client.turns.PollActions, request)).actions
        return []

    async def _poll(self, request: pb.PollActionsRequest) -> Sequence[pb.Action]:
        while True:
            try:
                return (await self._client.call(self._client.turns.PollActions, request)).actions
            except TurngateError as error:
                if not error.may_pass:
                    raise
                log.warning("still polling for tool calls: %s", error)
                await asyncio.sleep(1)

    def _start(self, actions: Sequence[pb.Action]) -> None:
        for action in actions:
            self._running.add(task := asyncio.create_task(self._serve(action)))
            task.add_done_callback(self._running.discard)

    async def _serve(self, action: pb.Action) -> None:
        with renewing(self._client, action, self._lease_seconds):
            request = await self._handlers.answer(action)
            assert request
            try:
                await resolve(self._client, request)
            except TurngateError as error:
                log.warning("%s ran, but its result was not taken: %s", action.call.name, error)
