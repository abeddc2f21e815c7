"""Helper processes, for work whose cost a tenant's input decides, such as a schema or an image.

Unlike a thread, a process can be stopped and its memory can be capped, and it never holds up the
event loop. Helpers start on first use, and end when their parent does.
"""

import asyncio
import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..contracts.errors import TooCostly
from .helper_main import HEADER, ORDER_BYTES
from .shares import Share, Shares

T = TypeVar("T")

_MOST_HELPERS = 4
# A longer job may leave memory behind that the next would lack, so its helper is replaced.
_LIGHT_JOB_SECONDS = 0.05


class _Forker:
    """The process that helpers are forked from."""

    def __init__(self) -> None:
        self._orders, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.helper_main"],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # Ctrl-C reaches a whole process group, and the service still drains after it.
                start_new_session=True,
            )
        atexit.register(self._stop)

    def _stop(self) -> None:
        """Left alone, it and its helpers would end only some time after this process."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def fork(self, modules: set[str]) -> "_Helper":
        ours, theirs = socket.socketpair()
        with theirs:
            order = " ".join(modules).ljust(ORDER_BYTES).encode()
            socket.send_fds(self._orders, [order], [theirs.fileno()])
        return _Helper(ours)


class _Helper:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.setblocking(False)

    async def exchange(self, job: bytes) -> bytearray:
        """Raises OSError if the process has ended."""
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(self._socket, HEADER.pack(len(job)))
        await loop.sock_sendall(self._socket, job)
        [size] = HEADER.unpack(await self._receive(HEADER.size))
        return await self._receive(size)

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            chunk = await asyncio.get_running_loop().sock_recv(
                self._socket, min(size - len(data), 2**20)
            )
            if not chunk:
                raise ConnectionResetError
            data += chunk
        return data

    def dismiss(self) -> None:
        """It exits once it has no job."""
        self._socket.close()


class _Pool:
    def __init__(self) -> None:
        self._shares = Shares(_MOST_HELPERS)
        self._forker: _Forker | None = None
        self._idle: list[_Helper] = []
        self._running: set[asyncio.Task[bytearray]] = set()
        # The modules of the jobs so far, which the forker imports once for all helpers.
        self._modules: set[str] = set()

    async def run(self, function: Callable[..., T], arguments: Any, cpu_seconds: float) -> T:
        if function.__module__ not in self._modules:
            self._modules.add(function.__module__)
            while self._idle:
                self._idle.pop().dismiss()
        share = await self._shares.take()
        # A job goes on if its caller gives up, and still counts against the account.
        task = asyncio.create_task(self._run(share, (function, arguments, cpu_seconds)))
        self._running.add(task)
        task.add_done_callback(self._finished)
        error, result = pickle.loads(await asyncio.shield(task))
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _finished(self, task: asyncio.Task[bytearray]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()

    async def _run(self, share: Share, job: object) -> bytearray:
        with share:
            pickled = pickle.dumps(job)
            # Something else may end a helper, such as a signal to every process of the service.
            with suppress(OSError):
                return await self._exchange(
                    self._idle.pop() if self._idle else self._new(), pickled
                )
            with suppress(OSError):
                return await self._exchange(self._new(), pickled)
        if self._forker and self._forker.process.poll() is not None:
            raise RuntimeError("helper processes cannot be started")
        raise TooCostly("it takes more time or memory than is allowed")

    async def _exchange(self, helper: _Helper, job: bytes) -> bytearray:
        started = time.monotonic()
        try:
            answer = await helper.exchange(job)
        except BaseException:
            helper.dismiss()
            raise
        if time.monotonic() - started < _LIGHT_JOB_SECONDS:
            self._idle.append(helper)
        else:
            helper.dismiss()
        return answer

    def _new(self) -> _Helper:
        if self._forker is None or self._forker.process.poll() is not None:
            self._forker = _Forker()
        return self._forker.fork(self._modules)


_pool = _Pool()


async def run(function: Callable[..., T], *arguments: Any, cpu_seconds: float) -> T:
    """Call a module-level function without side effects in a helper, within the account's share.

    Raises what the function raises, or TooCostly. The limit is on CPU time, so that the verdict
    does not depend on how busy the machine is.
    """
    return await _pool.run(function, arguments, cpu_seconds)
