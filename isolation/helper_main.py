"""The program of a helper process. Jobs and their results are pickles on its standard input."""

import importlib
import os
import pickle
import resource
import signal
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..contracts.errors import TooCostly

HEADER = struct.Struct("!Q")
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


def main() -> None:
    for module in sys.argv[1:]:
        importlib.import_module(module)
    # The parent's event loop comes first when cores are short.
    os.nice(5)
    # macOS has no such limit.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _interrupt)
    parent = socket.socket(fileno=os.dup(0))
    jobs = parent.makefile("rb")
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        while header := jobs.read(HEADER.size):
            answer = _outcome(jobs.read(HEADER.unpack(header)[0]))
            parent.sendall(HEADER.pack(len(answer)) + answer)


if __name__ == "__main__":
    main()
