"""Processes forked from one that has done the imports, which take longer than most tests."""

import asyncio
import atexit
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from turngate.devstack.processes import Process

from .waiting import until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [f"turngate.server.{name}" for name in ("serving", "api_role", "worker_role")]
    + ["turngate.cli.main", "turngate.client", "turngate.tools.mcp_connection"]
    + ["boto3", "mcp.server.mcpserver"]
)


def _run(command, env, folder, stdin, stdout, stderr):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, (path, mode) in enumerate([(stdin, "rb"), (stdout, "ab"), (stderr, "ab")]):
        with open(path, mode) as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdin = os.fdopen(0)
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    sys.argv = list(command)
    try:
        runpy.run_module(command[0], run_name="__main__")
    finally:
        # A forked process would end without them.
        atexit._run_exitfuncs()


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


async def run_forked(command, env, folder, stdin):
    """The exit status, standard output and standard error of `python -m` with this command."""
    with tempfile.TemporaryDirectory() as scratch:
        given, output, errors = (Path(scratch, name) for name in ("in", "out", "err"))
        given.write_bytes(stdin)
        child = _context.Process(target=_run, args=(command, env, folder, given, output, errors))
        await asyncio.to_thread(child.start)
        try:
            await until(lambda: not child.is_alive())
        finally:
            child.kill()
        return child.exitcode, output.read_bytes().decode(), errors.read_bytes().decode()


class Forked(Process):
    """Its command is what would follow `python -m`."""

    def launch(self):
        self.log.touch()
        arguments = (
            self.command,
            dict(self.env),
            self.options["cwd"],
            os.devnull,
            self.log,
            self.log,
        )
        child = _context.Process(target=_run, args=arguments)
        child.start()
        self._child = child

    @property
    def is_running(self):
        return self._child is not None and self._child.is_alive()

    def send(self, number):
        if self.is_running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def stop(self, number=None, seconds=40):
        if self._child is None:
            return None
        self.send(number or self.stop_signal)
        self.send(signal.SIGCONT)
        self._child.join(seconds)
        self.send(signal.SIGKILL)
        self._child.join()
        child, self._child = self._child, None
        return child.exitcode
