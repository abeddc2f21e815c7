"""Threads for blocking calls, which may never return."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from .shares import Shares

P = ParamSpec("P")
T = TypeVar("T")


class SharedThreads(ThreadPoolExecutor):
    """An executor for `run_in_executor`, in which each account has its share of the threads.

    A call that hangs keeps its thread, and so counts against its account, also after its caller
    has given up. The threads are daemons, so that such a call cannot keep the process from exiting.
    (It is a ThreadPoolExecutor only because asyncio takes no other kind as a loop's default.)
    """

    def __init__(self, name: str, shares: Shares) -> None:
        super().__init__()
        self._name = name
        self._shares = shares
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._starting: set[asyncio.Task[None]] = set()

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        result: Future[T] = Future()
        task = asyncio.create_task(self._start(partial(call, *args, **kwargs), result))
        self._starting.add(task)
        task.add_done_callback(self._starting.discard)
        # If the caller gives up while the call waits for its share, so does the task.
        result.add_done_callback(lambda _: _call_on(task.get_loop(), task.cancel))
        return result

    async def _start(self, call: Callable[[], Any], result: Future[Any]) -> None:
        share, loop = await self._shares.take(), asyncio.get_running_loop()
        result.add_done_callback(lambda _: _call_on(loop, share.release))
        if not self._idle.acquire(blocking=False):
            try:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            except RuntimeError as error:
                result.set_exception(error)
                return
        self._jobs.put((call, result))

    def _work(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, call: Callable[[], Any], result: Future[Any]) -> None:
        if not result.set_running_or_notify_cancel():
            self._idle.release()
            return
        try:
            finish = partial(result.set_result, call())
        except BaseException as error:
            finish = partial(result.set_exception, error)
        # First, so that the caller's next call finds this thread and starts no other.
        self._idle.release()
        finish()


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)


# For operators' tools, whether they block or pass work to `asyncio.to_thread` themselves.
BLOCKING_CALLS = SharedThreads("blocking", Shares(1024, each=256))
