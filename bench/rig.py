"""The stack, the model and a Turngate at default settings, for benchmarks to measure."""

import asyncio
import os
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import asyncpg
import psutil

from turngate.client import AsyncClient, pb
from turngate.contracts.settings import Settings
from turngate.devstack.processes import Process
from turngate.devstack.stack import Stack, answers, free_port
from turngate.server.migration import prepare

BENCH = Path(__file__).resolve().parent
# See provider.py for what the names mean.
REFERENCE, PACED, SMALL_WINDOW = "3-200-0", "3-200-20", "1-50-0"
OTHER_MODELS = (
    "1-200-20-clock 1-3-20-clock 1-120-1000 1-75-2000 1-1-0 2-1-0 3-1-0 3-10-20 300-1-0 505-1-60"
)
WINDOWS = dict.fromkeys([REFERENCE, PACED, *OTHER_MODELS.split()], 10**6) | {SMALL_WINDOW: 2000}
# Long enough for the last turn's workflow to have closed.
REST_SECONDS = 0.1


def cpu_seconds(process):
    """Of a process and all that it has started."""
    root = psutil.Process(process.pid)
    return sum(sum(member.cpu_times()[:4]) for member in (root, *root.children(recursive=True)))


def percentile(values, rank):
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]


async def timed(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def many(work, count, width):
    """The seconds that each of `count` runs took, `width` at once."""
    slots = asyncio.Semaphore(width)

    async def one():
        async with slots:
            return await timed(work())

    return await asyncio.gather(*(one() for _ in range(count)))


async def interleaved_latency(*systems, count=40):
    """Of the reference turn alone on each system, at the median, in milliseconds."""
    seconds = {system: [] for system in systems}
    for _ in range(count):
        for system in systems:
            await asyncio.sleep(REST_SECONDS)
            seconds[system] += await system.load(REFERENCE, 1, 1)
    return [1000 * statistics.median(seconds[system]) for system in systems]


@dataclass
class Rig:
    folder: Path
    stack: Stack
    provider_url: str

    async def execute(self, statement):
        connection = await asyncpg.connect(self.stack.env["TURNGATE_DATABASE_URL"])
        await connection.execute(statement)
        await connection.close()

    async def new_database(self):
        server, name = self.stack.env["TURNGATE_DATABASE_URL"], f"bench_{secrets.token_hex(4)}"
        await self.execute(f"CREATE DATABASE {name}")
        return name, f"{server.rpartition('/')[0]}/{name}"


@asynccontextmanager
async def open_rig():
    with (
        tempfile.TemporaryDirectory(prefix="turngate-bench-") as name,
        Stack(Path(name), {}) as stack,
    ):
        stack.start()
        port = free_port()
        command = [sys.executable, BENCH / "provider.py", str(port)]
        provider = Process(
            "the model", command, Path(name, "model.log"), lambda: answers(port, "/")
        )
        provider.start()
        try:
            yield Rig(Path(name), stack, f"http://127.0.0.1:{port}/v1")
        finally:
            provider.stop()


class Turngate:
    """One API process and one worker, on a database of their own."""

    def __init__(self, rig, more_config=""):
        self.rig = rig
        self.more_config = more_config
        self.workers = []
        self.workspace = self.user = ""

    async def __aenter__(self):
        name, url = await self.rig.new_database()
        config = self.rig.folder / f"{name}.toml"
        terms = 'provider = "bench"\nprice = { input = 1, output = 5 }'
        config.write_text(
            f'[providers.bench]\napi = "openai-chat"\nbase_url = "{self.rig.provider_url}"\n'
            '[tools.lookup]\nfunction = "reference_tool:lookup"\n'
            + "".join(
                f"[models.{m}]\n{terms}\ncontext_window = {size}\n" for m, size in WINDOWS.items()
            )
            + self.more_config
        )
        self.address, self.http_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.env = self.rig.stack.env | {
            "TURNGATE_DATABASE_URL": url,
            "TURNGATE_TEMPORAL_TASK_QUEUE": name,
            "TURNGATE_CONFIG": str(config),
            "TURNGATE_LISTEN": self.address,
            "TURNGATE_HTTP_LISTEN": self.http_address,
            "TURNGATE_ADMIN_KEY": secrets.token_hex(16),
        }
        await prepare(Settings.from_env(self.env), create_bucket=True)
        self.api, _ = await asyncio.gather(self._spawn("api"), self.add_worker())
        self.sql = await asyncpg.connect(url)
        self.key = await self.new_account("bench")
        self.client = AsyncClient(self.address, self.key)
        return self

    async def new_account(self, account_id):
        """Its key."""
        account = {"account_id": account_id}
        async with AsyncClient(self.address, self.env["TURNGATE_ADMIN_KEY"]) as admin:
            await admin.call(admin.admin.CreateAccount, pb.CreateAccountRequest(**account))
            await admin.call(
                admin.admin.GrantCredit, pb.GrantCreditRequest(**account, amount_micros=10**15)
            )
            key = await admin.call(admin.admin.CreateApiKey, pb.CreateApiKeyRequest(**account))
        return key.secret

    async def set_limits(self):
        """Three that are never reached: on the account, the workspace `team` and the user `ada`."""
        for scope, subject in (("ACCOUNT", ""), ("WORKSPACE", "team"), ("USER", "ada")):
            limit = pb.Limit(scope=f"LIMIT_SCOPE_{scope}", subject=subject, amount=10**14)
            limit.meter, limit.period = pb.LIMIT_METER_COST, pb.LIMIT_PERIOD_MONTH
            await self.client.call(self.client.billing.SetLimit, pb.SetLimitRequest(limit=limit))

    async def __aexit__(self, *_):
        await self.client.close()
        await self.sql.close()
        await self.stop()

    async def stop(self):
        await asyncio.gather(*(asyncio.to_thread(p.stop) for p in (self.api, *self.workers)))

    async def _spawn(self, role):
        log = self.rig.folder / f"{role}-{secrets.token_hex(4)}.log"
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(BENCH)} | self.env
        command = [sys.executable, "-m", "turngate", role]
        process = Process(role, command, log, lambda: '"ready"' in log.read_text(), env)
        await asyncio.to_thread(process.start)
        return process

    async def add_worker(self):
        self.workers.append(await self._spawn("worker"))

    @property
    def processes(self):
        stack = self.rig.stack
        services = {"Postgres": stack.postgres, "Temporal": stack.temporal, "S3": stack.s3}
        return {"API": self.api, "worker": self.workers[0], **services}

    async def turn(self, model=REFERENCE):
        """A new session and one turn in it, with a watcher that reads every event."""
        session = await self.client.create_session(
            model=model, tools=["lookup"], workspace=self.workspace
        )
        turn = await session.run("go", user=self.user)
        assert turn.output == "word " * int(model.split("-")[1]), turn

    async def load(self, model, count, width):
        return await many(lambda: self.turn(model), count, width)
