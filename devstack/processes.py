"""Child processes that never outlive their parent, even if it is killed."""

import os
import pwd
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..contracts.errors import SetupError
from ..contracts.text import one_line

# The program replaces the shell, and so keeps its id. A watcher in the same process group waits
# for the parent's end of a pipe to close, and then stops the group.
_LEASH = """
exec 3<&0
( (trap '' INT TERM QUIT HUP; read _ <&3; kill -s CONT 0; kill -s "$0" 0) & )
exec "$@" </dev/null 3<&-
"""


@dataclass
class Process:
    name: str
    command: Sequence[str | Path]
    log: Path
    is_ready: Callable[[], bool] = lambda: True
    env: Mapping[str, str] | None = None
    stop_signal: signal.Signals = signal.SIGTERM
    # More arguments for Popen.
    options: Mapping[str, Any] = field(default_factory=dict)
    _child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        assert self._child
        return self._child.pid

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def launch(self) -> None:
        leash = ["/bin/sh", "-c", _LEASH, self.stop_signal.name.removeprefix("SIG")]
        with self.log.open("ab") as log:
            self._child = subprocess.Popen(
                [*leash, *self.command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self.env,
                start_new_session=True,
                **self.options,
            )

    def wait_until_ready(self, seconds: float = 90) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_ready():
            if not self.is_running or time.monotonic() > deadline:
                last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise SetupError(
                    f"{self.name} did not start ({one_line(last, 200)}); see {self.log}"
                )
            time.sleep(0.05)

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def send(self, number: signal.Signals) -> None:
        if self._child:
            self._child.send_signal(number)

    def stop(self, number: signal.Signals | None = None, seconds: float = 40) -> int | None:
        """Returns the exit status."""
        child, self._child = self._child, None
        if child is None:
            return None
        child.send_signal(number or self.stop_signal)
        child.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
        # The watcher keeps the group's id from being reused until now.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        assert child.stdin
        child.stdin.close()
        return child.wait()


def as_user(user: pwd.struct_passwd) -> list[str]:
    """The start of a command that runs the rest as another user.

    Popen's own `user` would fork this process, which gRPC's threads do not always survive.
    """
    script = (
        f"import os, sys; os.setgroups([]); os.setgid({user.pw_gid}); os.setuid({user.pw_uid}); "
        "os.chdir('/'); os.execv(sys.argv[1], sys.argv[1:])"
    )
    return [sys.executable, "-I", "-S", "-c", script]
