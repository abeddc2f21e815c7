"""Work that nobody awaits."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

import structlog

from ..contracts.errors import Outage, StorageUnavailable
from .shares import SERVICE, working_for

T = TypeVar("T")
log = structlog.get_logger()


class Background:
    """Owns tasks, logs their failures, and ends them when the process stops."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loops: set[asyncio.Task[Any]] = set()

    def spawn(
        self, name: str, work: Coroutine[Any, Any, T], *, account_id: str = SERVICE
    ) -> asyncio.Task[T]:
        """A task may serve many accounts, so it waits for the share of one only if that is named."""
        with working_for(account_id):
            task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def repeat(
        self,
        name: str,
        work: Callable[[], Awaitable[object]],
        seconds: float = 0,
        *,
        after_failure: float | None = None,
    ) -> None:
        """Run `work` again and again, with a rest in between, whatever it raises."""

        async def loop() -> None:
            # A library may swallow a cancellation, or raise another error in its place.
            while not task.cancelling():
                rest = seconds
                try:
                    await work()
                except Exception as error:
                    self._log(name, error)
                    rest = after_failure or seconds
                await asyncio.sleep(rest)

        task = asyncio.create_task(loop(), name=name, context=Context())
        self._loops.add(task)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._log(task.get_name(), error)

    def _log(self, name: str, error: BaseException) -> None:
        if isinstance(error, Outage | StorageUnavailable):
            log.warning("a dependency is unavailable", during=name, error=repr(error))
        else:
            log.error("background work failed", during=name, exc_info=error)

    async def close(self, grace_seconds: float = 0) -> None:
        if self._tasks and grace_seconds:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        tasks = self._tasks | self._loops
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
