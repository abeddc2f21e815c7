"""The program that forks helper processes, so that a new one is ready in milliseconds.

Each order on its standard input names modules to import, and brings a socket. The helper reads
pickled jobs from that socket, and writes their results back.
"""

import importlib
import os
import pickle
import resource
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..contracts.errors import TooCostly

HEADER = struct.Struct("!Q")
ORDER_BYTES = 1024
# For all of the process's data, the interpreter's own included.
MEMORY_BYTES = 400 * 10**6


class _OutOfTime(BaseException):
    """No `except Exception` in a job can swallow this."""


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def _call(function: Callable[..., Any], arguments: Any, cpu_seconds: float) -> Any:
    # The second timer ends the process, in case the job is in C code that ignores the first.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds + 2)
    try:
        return function(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _outcome(job: bytes) -> bytes:
    """An exception and a result, one of which is None."""
    function, arguments, cpu_seconds = pickle.loads(job)
    failure: Exception
    try:
        return pickle.dumps((None, _call(function, arguments, cpu_seconds)))
    except _OutOfTime:
        failure = TooCostly(f"it takes more than {cpu_seconds:g} s of CPU time")
    except MemoryError:
        failure = TooCostly(f"it takes more than {MEMORY_BYTES // 10**6} MB of memory")
    except Exception as error:
        failure = error.with_traceback(None)
    return pickle.dumps((failure, None))


def _help(parent: socket.socket) -> None:
    # macOS has no such limit.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _interrupt)
    jobs = parent.makefile("rb")
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        while header := jobs.read(HEADER.size):
            answer = _outcome(jobs.read(HEADER.unpack(header)[0]))
            parent.sendall(HEADER.pack(len(answer)) + answer)


def main() -> None:
    # The service's event loop comes first when cores are short.
    os.nice(5)
    # Nobody waits for a helper's status.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=0)
    while (order := socket.recv_fds(orders, ORDER_BYTES, 1))[0]:
        modules, [descriptor], *_ = order
        for module in modules.decode().split():
            importlib.import_module(module)
        if not os.fork():
            try:
                orders.close()
                _help(socket.socket(fileno=descriptor))
            finally:
                os._exit(0)
        os.close(descriptor)


if __name__ == "__main__":
    main()
