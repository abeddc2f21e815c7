"""Server processes forked from one that has done the imports, which take longer than most tests."""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
from contextlib import suppress

from turngate.devstack.processes import Process

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [f"turngate.server.{name}" for name in ("serving", "api_role", "worker_role")]
    + ["turngate.cli.main", "turngate.tools.mcp_connection", "boto3"]
)


def _run(command, env, folder, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    sys.argv = list(command)
    runpy.run_module(command[0], run_name="__main__")


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


class Forked(Process):
    """Its command is what would follow `python -m`."""

    def launch(self):
        self.log.touch()
        arguments = (self.command, dict(self.env), self.options["cwd"], self.log)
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
