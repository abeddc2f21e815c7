"""`turngate dev` as a child process."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from ..devstack.processes import Process
from ..devstack.stack import read_env


class DevServer:
    """Runs while it is entered. `env` then has `TURNGATE_ADDRESS`, the keys and the rest."""

    def __init__(
        self, folder: Path, config: Path, *flags: str, environ: Mapping[str, str] = os.environ
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.env: dict[str, str] = {}
        self._env_file = folder / "env"
        options = ["--config", str(config), "--data-dir", str(folder), *flags]
        self._process = Process(
            "turngate dev",
            [sys.executable, "-m", "turngate", "dev", *options],
            folder / "dev.log",
            self._env_file.exists,
            env={
                "TURNGATE_LISTEN": "127.0.0.1:0",
                "TURNGATE_HTTP_LISTEN": "127.0.0.1:0",
                **environ,
            },
        )

    def __enter__(self) -> Self:
        self._env_file.unlink(missing_ok=True)
        self._process.launch()
        try:
            # The first start installs the stack.
            self._process.wait_until_ready(600)
        except BaseException:
            self._process.stop()
            raise
        self.env = read_env(self._env_file)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.stop()

    @property
    def address(self) -> str:
        return self.env["TURNGATE_ADDRESS"]

    @property
    def http_url(self) -> str:
        return self.env["TURNGATE_HTTP_URL"]

    @property
    def api_key(self) -> str:
        return self.env["TURNGATE_API_KEY"]

    @property
    def admin_key(self) -> str:
        return self.env["TURNGATE_ADMIN_KEY"]
