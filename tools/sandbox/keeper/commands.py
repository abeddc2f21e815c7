"""Running one command within its limits, and ending every process that it has started."""

import os
import resource
import select
import signal
import time
from contextlib import suppress
from typing import Any, NamedTuple

from . import namespaces, seccomp
from .wire import MIB, SCRATCH, SCRIPT

_LOOK_SECONDS = 0.02
# The keeper and bubblewrap have two each. Only one of the keeper's shows in its /proc.
_OWN_PROCESSES = 4
# What one process may have allocated, used or not. It only stands behind the limit on memory.
_LEAST_DATA_BYTES = 2048 * MIB
_OPEN_FILES = 1024


class Limits(NamedTuple):
    seconds: float
    memory_bytes: int
    processes: int
    output_bytes: int
    disk_bytes: int
    files: int


def run(script: bytes, bubblewrap: list[str], limits: Limits) -> tuple[dict[str, Any], bytes]:
    """Its exit code or the limit that it passed, its time, and its output."""
    with open(SCRIPT, "wb") as file:
        file.write(script)
    os.makedirs(SCRATCH, exist_ok=True)
    namespaces.mount_memory(SCRATCH, limits.disk_bytes, limits.files)
    for name in ("tmp", "shm"):
        os.mkdir(f"{SCRATCH}/{name}")
    started, output = time.monotonic(), bytearray()
    child, output_pipe, status_pipe = _start(bubblewrap, limits)
    passed, wait_status = _watch(child, output_pipe, output, limits)
    seconds = time.monotonic() - started
    _end_all_processes()
    namespaces.unmount(SCRATCH)
    with open(output_pipe, "rb") as rest, open(status_pipe, "rb") as status:
        output += rest.read()
        # Bubblewrap reports an exit code only for a command that it could start.
        has_run = b"exit-code" in status.read()
    passed = passed or _too_much_output(output, limits)
    if not (passed or has_run or os.WIFSIGNALED(wait_status)):
        raise OSError(output.decode(errors="replace").strip() or "bubblewrap failed")
    exit_code = os.waitstatus_to_exitcode(wait_status)
    outcome = {"exit_code": exit_code, "passed": passed, "seconds": min(seconds, limits.seconds)}
    return outcome, bytes(output[: limits.output_bytes])


def _start(bubblewrap: list[str], limits: Limits) -> tuple[int, int, int]:
    """The process, and the pipes for its output and for bubblewrap's reports."""
    output, status, rules = os.pipe(), os.pipe(), os.pipe()
    os.write(rules[1], seccomp.program())
    os.close(rules[1])
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for descriptor in (1, 2):
                os.dup2(output[1], descriptor)
            for descriptor in (status[1], rules[0]):
                os.set_inheritable(descriptor, True)
            _restrict(limits)
            pipes = ["--json-status-fd", str(status[1]), "--seccomp", str(rules[0])]
            os.execve(bubblewrap[0], [bubblewrap[0], *pipes, *bubblewrap[1:]], {})
        except OSError as error:
            os.write(2, f"{bubblewrap[0]}: {error.strerror}".encode())
        finally:
            os._exit(1)
    for descriptor in (output[1], status[1], rules[0]):
        os.close(descriptor)
    return child, output[0], status[0]


def _restrict(limits: Limits) -> None:
    os.nice(10)
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    for kind, most in (
        # One too many can start, so that the keeper sees the limit passed, and can say so.
        (resource.RLIMIT_NPROC, limits.processes + _OWN_PROCESSES + 1),
        (resource.RLIMIT_DATA, max(4 * limits.memory_bytes, _LEAST_DATA_BYTES)),
        (resource.RLIMIT_NOFILE, _OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        # The worker's own limit may be lower still.
        with suppress(ValueError):
            resource.setrlimit(kind, (most, most))


def _watch(child: int, pipe: int, output: bytearray, limits: Limits) -> tuple[str, int]:
    """Until bubblewrap exits or a limit is passed. Returns that limit, or else the wait status."""
    started, ended = time.monotonic(), namespaces.descriptor_of(child)
    next_look = started + _LOOK_SECONDS
    try:
        while True:
            ready, _, _ = select.select([0, pipe, ended], [], [], _LOOK_SECONDS)
            if 0 in ready:
                # A worker says nothing while it waits, so it has hung up or died.
                os._exit(0)
            if ended in ready:
                return "", os.waitpid(child, 0)[1]
            if pipe in ready:
                output += os.read(pipe, 2**16)
            passed, now = _too_much_output(output, limits), time.monotonic()
            if now - started > limits.seconds:
                passed = f"{limits.seconds:g} seconds"
            elif not passed and now >= next_look:
                passed, next_look = _too_much_use(limits), now + _LOOK_SECONDS
            if passed:
                return passed, 0
    finally:
        os.close(ended)


def _too_much_output(output: bytearray, limits: Limits) -> str:
    return f"{limits.output_bytes} bytes of output" * (len(output) > limits.output_bytes)


def _figures(process: str, file: str, *names: bytes) -> list[int]:
    """Those that a file under /proc has. None is left of a process that has just ended."""
    with suppress(OSError), open(f"/proc/{process}/{file}", "rb") as lines:
        return [int(line.split()[1]) for line in lines if line.startswith(names)]
    return []


def _too_much_use(limits: Limits) -> str:
    processes = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
    figures = [
        _figures(name, "status", b"RssAnon:", b"RssShmem:", b"Threads:") for name in processes
    ]
    if sum(found[-1] for found in figures if found) - 2 > limits.processes:
        return f"{limits.processes} processes and threads"
    # The quick figures count a page once for each process that shares it.
    if sum(sum(found[:-1]) for found in figures) * 1024 > limits.memory_bytes:
        shares = (_figures(name, "smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:") for name in processes)
        if sum(map(sum, shares)) * 1024 > limits.memory_bytes:
            return f"{limits.memory_bytes // MIB} MiB of memory"
    return ""


def _end_all_processes() -> None:
    """As process 1, the keeper can signal just its own, and inherits each orphan."""
    assert os.getpid() == 1
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
