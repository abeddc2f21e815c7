"""Helper processes, for work whose cost a tenant's input decides, such as a schema or an image.

Unlike a thread, a process can be stopped and its memory can be capped, and it never holds up the
event loop. Helpers start on first use, and end when their parent does.
"""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ..contracts.errors import TooCostly
from .helper_main import HEADER
from .shares import Share, Shares

T = TypeVar("T")

_MOST_HELPERS = 4
# Once a job has run this long, a spare helper is started for whoever comes next.
_SLOW_JOB_SECONDS = 0.2


class _Helper:
    def __init__(self, preloaded: set[str]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.helper_main", *preloaded],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # Ctrl-C reaches a whole process group, and the parent still drains after it.
                start_new_session=True,
            )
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

    def stop(self) -> int:
        self._socket.close()
        self._process.kill()
        return self._process.wait()


class _Pool:
    def __init__(self) -> None:
        self._shares = Shares(_MOST_HELPERS)
        self._idle: list[_Helper] = []
        self._running: set[asyncio.Task[bytearray]] = set()
        # The modules of the jobs so far, which a new helper imports before it is needed.
        self._modules: set[str] = set()

    async def run(self, function: Callable[..., T], arguments: Any, cpu_seconds: float) -> T:
        self._modules.add(function.__module__)
        share = await self._shares.take()
        # A job goes on if its caller gives up. Otherwise cancelling would cost a new process.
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
        timer = asyncio.get_running_loop().call_later(_SLOW_JOB_SECONDS, self._start_spare)
        with share:
            try:
                return await self._exchange(pickle.dumps(job))
            finally:
                timer.cancel()

    async def _exchange(self, job: bytes, tries: int = 2) -> bytearray:
        helper = self._idle.pop() if self._idle else _Helper(self._modules)
        try:
            answer = await helper.exchange(job)
        except OSError:
            status = helper.stop()
            # Something else may have ended it, such as a signal to every process of the service.
            if tries > 1 and status != -signal.SIGVTALRM:
                return await self._exchange(job, tries - 1)
            if status > 0:
                raise RuntimeError(f"a helper process exited with status {status}") from None
            raise TooCostly("it takes more time or memory than is allowed") from None
        except BaseException:
            helper.stop()
            raise
        self._idle.append(helper)
        return answer

    def _start_spare(self) -> None:
        if not self._idle and len(self._running) < _MOST_HELPERS:
            self._idle.append(_Helper(self._modules))


_pool = _Pool()


async def run(function: Callable[..., T], *arguments: Any, cpu_seconds: float) -> T:
    """Call a module-level function without side effects in a helper, within the account's share.

    Raises what the function raises, or TooCostly. The limit is on CPU time, so that the verdict
    does not depend on how busy the machine is.
    """
    return await _pool.run(function, arguments, cpu_seconds)
