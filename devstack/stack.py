"""The embedded stack: real Postgres, Temporal and S3, on loopback."""

import fcntl
import json
import os
import pwd
import random
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self

from ..contracts.errors import SetupError
from ..contracts.temporal import SEARCH_ATTRIBUTES
from ..contracts.text import one_line
from ..isolation.programs import BUBBLEWRAP, programs
from .processes import Process, as_user

HOST = "127.0.0.1"
_SQLITE_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL", "temp_store=MEMORY")
_TEMPORAL_SETTINGS = {
    # As in any deployment.
    "matching.enableFairness": True,
    "system.enableActivityEagerExecution": True,
    "frontend.enableCancelWorkerPollsOnShutdown": True,
    "system.forceSearchAttributesCacheRefreshOnRead": False,
    # This server is one shard on one machine. At the usual 20 polls, each turn would wait 50 ms.
    "history.transferProcessorMaxPollRPS": 500,
    "history.timerProcessorMaxTimeShift": "50ms",
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    # The UI's list is SQLite's dearest write. A turn that ends between two polls needs only one.
    "history.visibilityProcessorMaxPollRPS": 2,
}
_claims: list[socket.socket] = []
_chance = random.SystemRandom()

# Lists the addresses of the services that a stack has started.
EMBEDDED = "TURNGATE_EMBEDDED"
# What a stack sets for each service that it starts. The first is the address.
_SERVICE_VARIABLES = [
    ["TURNGATE_DATABASE_URL"],
    ["TURNGATE_TEMPORAL_ADDRESS", "TURNGATE_TEMPORAL_UI"],
    [f"TURNGATE_S3_{name}" for name in ("ENDPOINT", "REGION", "ACCESS_KEY", "SECRET_KEY")],
]


def free_port(*preferred: int) -> int:
    """The first of these that is free, or else one below the range of outgoing connections.

    Its server binds it only later. So that no stack takes it meanwhile, in this process or another,
    the UDP port of that number is held as a claim.
    """
    candidates = iter(preferred)
    while True:
        port = next(candidates, None) or _chance.randrange(10_000, 32_000)
        with suppress(OSError), socket.create_server((HOST, port)):
            with socket.socket(type=socket.SOCK_DGRAM) as claim:
                claim.bind((HOST, port))
                _claims.append(claim.dup())
            return port


def read_env(path: Path) -> dict[str, str]:
    lines = shlex.split(path.read_text()) if path.exists() else []
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def write_env(path: Path, variables: Mapping[str, str]) -> None:
    """Whole or not at all, and for its owner's eyes only."""
    draft = path.with_suffix(".new")
    draft.touch(mode=0o600)
    draft.write_text("".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items()))
    draft.rename(path)


def embedded_variables(environ: Mapping[str, str]) -> list[str]:
    """Those that a shell has read from an `env` file, and that name its embedded services.

    They must not be taken for services of the user's own, which would then not be started.
    """
    addresses = environ.get(EMBEDDED, "").split()
    services = [names for names in _SERVICE_VARIABLES if environ.get(names[0]) in addresses]
    return [name for names in [*services, [EMBEDDED]] for name in names if name in environ]


def answers(port: int, path: str, statuses: tuple[int, ...] = (200,)) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, port, timeout=2)) as http:
        http.request("GET", path)
        return http.getresponse().status in statuses
    return False


class Stack:
    """A service whose `TURNGATE_*` address is in `environ` is used instead of started."""

    def __init__(
        self, folder: Path, environ: Mapping[str, str] = os.environ, *, usual_ports: bool = False
    ) -> None:
        self.folder = folder.resolve()
        self.postgres: Process | None = None
        self.temporal: Process | None = None
        self.s3: Process | None = None
        self.env: dict[str, str] = {}
        self._given = {k: v for k, v in environ.items() if k.startswith("TURNGATE_") and v}
        self._cleanup = ExitStack()
        self._usual_ports = usual_ports

    def __enter__(self) -> Self:
        try:
            (self.folder / "logs").mkdir(parents=True, exist_ok=True)
            lock = self._cleanup.enter_context((self.folder / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"{self.folder} is in use by another `turngate dev`") from None
        except OSError as error:
            raise SetupError(f"cannot use {self.folder}: {error.strerror}") from None
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup, ThreadPoolExecutor() as threads:
            list(threads.map(lambda process: process.stop(seconds=10), self.processes))

    @property
    def processes(self) -> list[Process]:
        return [process for process in (self.postgres, self.temporal, self.s3) if process]

    def start(self) -> dict[str, str]:
        """Returns the variables that reach the services."""
        kept = read_env(self.folder / "secret") or {"SECRET": secrets.token_hex(16)}
        write_env(self.folder / "secret", kept)
        if "TURNGATE_S3_ENDPOINT" not in self._given:
            self.s3 = self._s3(kept["SECRET"])
            self.s3.launch()
        if "TURNGATE_TEMPORAL_ADDRESS" not in self._given:
            self.temporal = self._temporal()
            self.temporal.launch()
        if "TURNGATE_DATABASE_URL" not in self._given:
            self.postgres = self._postgres(kept["SECRET"])
            self.postgres.launch()
        for process in self.processes:
            process.wait_until_ready()
        if sys.platform == "linux":
            given = self._given.get("TURNGATE_BWRAP")
            self.env["TURNGATE_BWRAP"] = given or str(programs(BUBBLEWRAP) / "bwrap")
        services = ("TURNGATE_DATABASE_", "TURNGATE_TEMPORAL_", "TURNGATE_S3_")
        self.env = {k: v for k, v in self._given.items() if k.startswith(services)} | self.env
        return dict(self.env)

    @property
    def embedded_addresses(self) -> str:
        """The value for `EMBEDDED`."""
        names = (names[0] for names in _SERVICE_VARIABLES)
        return " ".join(self.env[name] for name in names if name not in self._given)

    def port(self, usual: int) -> int:
        """It stays the same across restarts if it can, since shells have read it from `env`."""
        if not self._usual_ports:
            return free_port()
        kept, name = read_env(self.folder / "ports"), f"PORT_{usual}"
        port = free_port(int(kept.get(name, usual)), usual)
        write_env(self.folder / "ports", kept | {name: str(port)})
        return port

    def _postgres(self, password: str) -> Process:
        tools, port = programs(), self.port(5432)
        runner: list[str] = []
        options: dict[str, Any] = {}
        home = self.folder / "postgres"
        home.mkdir(exist_ok=True)
        reachable = home
        if os.geteuid() == 0:
            # Postgres refuses root. `nobody` reaches the folder through a descriptor, so the
            # folder may lie under root's home.
            runner = as_user(nobody := pwd.getpwnam("nobody"))
            os.chown(home, nobody.pw_uid, nobody.pw_gid)
            descriptor = fcntl.fcntl(
                opened := os.open(home, os.O_RDONLY), fcntl.F_DUPFD_CLOEXEC, 20
            )
            os.close(opened)
            self._cleanup.callback(os.close, descriptor)
            options["pass_fds"], reachable = [descriptor], Path(f"/proc/self/fd/{descriptor}")
        if not (home / "data").exists():
            shutil.rmtree(home / "new", ignore_errors=True)
            flags = [
                "-U",
                "postgres",
                "-A",
                "scram-sha-256",
                "-E",
                "UTF8",
                "--no-locale",
                "--no-sync",
                # Stretching adds nothing to a random password, and costs each connection 20 ms.
                "--set=scram_iterations=1",
            ]
            (home / "password").write_text(password)
            os.chmod(home / "password", 0o644)
            command: list[str | Path] = [
                *runner,
                tools / "initdb",
                "-D",
                reachable / "new",
                f"--pwfile={reachable}/password",
                *flags,
            ]
            made = subprocess.run(command, capture_output=True, text=True, check=False, **options)
            (home / "password").unlink()
            if made.returncode:
                raise SetupError(f"initdb failed: {one_line(made.stderr)}")
            (home / "new").rename(home / "data")
        settings = {
            "listen_addresses": HOST,
            "port": port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "shared_buffers": "256MB",
        }
        probe: list[str | Path] = [
            tools / "pg_isready",
            "-q",
            "-h",
            HOST,
            "-p",
            str(port),
            "-U",
            "postgres",
        ]
        self.env["TURNGATE_DATABASE_URL"] = (
            f"postgresql://postgres:{password}@{HOST}:{port}/postgres"
        )
        return Process(
            "Postgres",
            [
                *runner,
                tools / "postgres",
                "-D",
                reachable / "data",
                *(f"--{k}={v}" for k, v in settings.items()),
            ],
            self.folder / "logs" / "postgres.log",
            lambda: subprocess.run(probe, check=False).returncode == 0,
            stop_signal=signal.SIGINT,
            options=options,
        )

    def _temporal(self) -> Process:
        port, ui_port, http_port = self.port(7233), self.port(8233), free_port()
        flags = [
            f"--ip={HOST}",
            f"--port={port}",
            f"--ui-port={ui_port}",
            f"--http-port={http_port}",
            f"--db-filename={self.folder / 'temporal.db'}",
            *(f"--sqlite-pragma={pragma}" for pragma in _SQLITE_PRAGMAS),
            *(f"--dynamic-config-value={k}={json.dumps(v)}" for k, v in _TEMPORAL_SETTINGS.items()),
            *(f"--search-attribute={key.name}=Keyword" for key in SEARCH_ATTRIBUTES),
            "--log-level=error",
        ]
        namespace = self._given.get("TURNGATE_TEMPORAL_NAMESPACE", "default")
        self.env["TURNGATE_TEMPORAL_ADDRESS"] = f"{HOST}:{port}"
        self.env["TURNGATE_TEMPORAL_UI"] = f"http://{HOST}:{ui_port}"
        return Process(
            "Temporal",
            [programs() / "temporal", "server", "start-dev", f"--namespace={namespace}", *flags],
            self.folder / "logs" / "temporal.log",
            lambda: answers(http_port, f"/api/v1/namespaces/{namespace}/workflow-count"),
            env={"GOGC": "400", "HOME": str(self.folder)},
        )

    def _s3(self, secret: str) -> Process:
        (data := self.folder / "s3").mkdir(exist_ok=True)
        port = self.port(8333)
        ports = {"s3.port": port, "s3.port.grpc": free_port()}
        for part in ("master", "volume", "filer"):
            ports |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
        flags = [
            f"-dir={data}",
            f"-ip={HOST}",
            f"-ip.bind={HOST}",
            *(f"-{name}={number}" for name, number in ports.items()),
            "-s3",
            "-s3.port.iceberg=0",
            # By default these are in /tmp, where another user's leftovers would stop the server.
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
            "-master.peers=none",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=0",
            "-volume.preStopSeconds=0",
        ]
        for part in ("s3", "master", "volume", "filer"):
            leftover = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            self._cleanup.callback(leftover.unlink, missing_ok=True)
        self.env |= {
            "TURNGATE_S3_ENDPOINT": f"http://{HOST}:{port}",
            "TURNGATE_S3_REGION": "us-east-1",
            "TURNGATE_S3_ACCESS_KEY": "turngate",
            "TURNGATE_S3_SECRET_KEY": secret,
        }
        return Process(
            "SeaweedFS",
            [programs() / "weed", "-logtostderr", "server", *flags],
            self.folder / "logs" / "s3.log",
            lambda: answers(port, "/", (200, 403)),
            env={
                "AWS_ACCESS_KEY_ID": "turngate",
                "AWS_SECRET_ACCESS_KEY": secret,
                "HOME": str(data),
            },
            options={"cwd": data},
        )
