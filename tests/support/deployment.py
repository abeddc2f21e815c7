"""A Turngate of a test's own on the shared stack: a database, a task queue and a simulated model."""

import asyncio
import copy
import json
import os
import re
import secrets
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

from temporalio.service import RPCError

from turngate.activities.sweep import Sweep
from turngate.client import AsyncClient, pb
from turngate.contracts.config import load_config
from turngate.contracts.settings import Settings
from turngate.db.commit import commit
from turngate.db.connector import Connector
from turngate.db.snapshots import Snapshot
from turngate.devstack.stack import answers, free_port
from turngate.ops.stored_data import breaches
from turngate.server.serving import running
from turngate.testing import Simulator
from turngate.turns.writer import decide_locked

from .forking import Forked, run_forked
from .waiting import until

TESTS = Path(__file__).parent.parent
ADMIN_KEY = "the admin key of the tests"
SECRET_KEY = "the-secret-key-of-the-tests-0123456789"
DOLLAR = 1_000_000
PRICE = {"input": 1.0, "output": 5.0, "cache_read": 0.1, "cache_write": 1.25}
CRASH = "an attempt crashed|a request crashed|background work failed"
FUNCTIONS = ("lookup", "effect", "explode", "screenshot", "long_output", "whoami", "echo")


def merged(base, changes):
    result = dict(base)
    for name, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(name), dict)
        result[name] = merged(base[name], value) if both else value
    return {name: value for name, value in result.items() if value is not None}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def model(**settings):
    usual = {
        "provider": "sim",
        "context_window": 100_000,
        "max_output_tokens": 1000,
        "price": PRICE,
    }
    return merged(usual, settings)


def clean_environ():
    """Nothing of the developer's own reaches a test."""
    foreign = ("TURNGATE_", "OPENAI_", "ANTHROPIC_", "AWS_", "OTEL_")
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(foreign) or name == "TURNGATE_CACHE_DIR"
    }


class Deployment:
    def __init__(self, stack, folder):
        self.stack = stack
        self.folder = folder
        self.name = f"test_{secrets.token_hex(6)}"
        self.config_file = folder / "turngate.toml"
        self.processes = []
        self.account_id = "acme"
        # Of the billing feed. Empty for every account's.
        self._billed = ""
        self.allows_breaches = False
        self._cleanup = AsyncExitStack()

    async def start(self, api="openai-chat", *, worker=True, **config):
        """The API runs in this process, and so does a worker unless that is turned off."""
        self.sim = self._cleanup.enter_context(Simulator())
        server_url = self.stack.env["TURNGATE_DATABASE_URL"]
        await execute(server_url, f"CREATE DATABASE {self.name} TEMPLATE {self.stack.template}")
        self._cleanup.push_async_callback(execute, server_url, f"DROP DATABASE {self.name} (FORCE)")
        self.env = self.stack.env | {
            "TURNGATE_DATABASE_URL": with_database(server_url, self.name),
            "TURNGATE_TEMPORAL_TASK_QUEUE": self.name,
            "TURNGATE_ADMIN_KEY": ADMIN_KEY,
            "TURNGATE_SECRET_KEYS": SECRET_KEY,
            "TURNGATE_LISTEN": "127.0.0.1:0",
            "TURNGATE_HTTP_LISTEN": "127.0.0.1:0",
            "TURNGATE_CONFIG": str(self.config_file),
        }
        self.config = {
            "default_model": "sim",
            "providers": {"sim": {"api": api, "base_url": self.sim.url}},
            "models": {"sim": model()},
            "tools": {name: {"function": f"support.tools:{name}"} for name in FUNCTIONS},
            "turns": {"retry_base_seconds": 0.01, "drain_seconds": 0.05},
        }
        self.configure(**config)
        self.node = await self.start_node("api", *["worker"] * worker)
        self.env["TURNGATE_ADDRESS"] = f"127.0.0.1:{self.node.api_port}"
        self.http_url = f"http://127.0.0.1:{self.node.http_port}"
        self._cleanup.push_async_callback(self.stop_processes)
        self.admin = self.connect(ADMIN_KEY)
        self.client = await self.new_account("acme", 100 * DOLLAR)
        self.env["TURNGATE_API_KEY"] = self.client.key
        return self

    @asynccontextmanager
    async def tenant(self):
        """This deployment as a new account sees it, with a fresh script for the model."""
        tenant = copy.copy(self)
        tenant.account_id = tenant._billed = f"tenant-{secrets.token_hex(4)}"
        tenant._cleanup = AsyncExitStack()
        tenant.client = await tenant.new_account(tenant.account_id, 100 * DOLLAR)
        self.sim.reset()
        tenant._cleanup.push_async_callback(tenant._leave)
        try:
            yield tenant
        finally:
            await tenant.close()

    async def _leave(self):
        """No turn of one test may go on to take a reply from the next one's script."""
        for session in await self.client.list_all(
            self.client.turns.ListSessions, pb.ListSessionsRequest(), "sessions"
        ):
            await self.call("DeleteSession", session_id=session.id)

        async def is_quiet():
            return not await self.sql("SELECT FROM turns WHERE attempt_open")

        await until(is_quiet)

    def configure(self, **changes):
        self.config = merged(self.config, changes)
        self.config_file.write_text("".join(f"{k} = {toml(v)}\n" for k, v in self.config.items()))

    async def reload(self, **changes):
        self.configure(**changes)
        await self.node.reload(self.config_file)

    @property
    def settings(self):
        return Settings.from_env(self.env)

    def node_for(self, *roles, **settings):
        config = load_config(self.config_file)
        return running(Settings.from_env(self.env, **settings), config, *roles)

    async def start_node(self, *roles, **settings):
        return await self._cleanup.enter_async_context(self.node_for(*roles, **settings))

    def connect(self, key, address=None, **options):
        client = AsyncClient(address or self.env["TURNGATE_ADDRESS"], key, **options)
        client.key = key
        self._cleanup.push_async_callback(client.close)
        return client

    def http(self, key=None, url=None, **options):
        # Its libraries are slow to load, and most tests need none of them.
        from .responses import Http

        return Http(url or self.http_url, key or self.client.key, **options)

    async def new_account(self, account_id, micros, **terms):
        await self.as_admin("CreateAccount", account_id=account_id, terms=terms)
        if micros:
            await self.grant(micros, account_id)
        return self.connect((await self.as_admin("CreateApiKey", account_id=account_id)).secret)

    async def grant(self, micros, account_id=None):
        account_id = account_id or self.account_id
        await self.as_admin("GrantCredit", account_id=account_id, amount_micros=micros)

    async def call(self, rpc, client=None, /, **fields):
        client = client or self.client
        [method] = [
            getattr(s, rpc) for s in (client.turns, client.billing, client.admin) if hasattr(s, rpc)
        ]
        return await client.call(method, getattr(pb, f"{rpc}Request")(**fields))

    async def as_admin(self, rpc, /, **fields):
        return await self.call(rpc, self.admin, **fields)

    async def session(self, *tools, client=None, **agent):
        return await (client or self.client).create_session(tools=tools, agent=pb.Agent(**agent))

    async def run(self, *script, tools=(), **agent):
        """One turn in a new session, whatever its end."""
        self.sim.script(*script)
        return await (await (await self.session(*tools, **agent)).start("go")).wait()

    async def turn(self, turn_id, client=None):
        return (await self.call("GetTurn", client, turn_id=turn_id)).turn

    async def waiting(self, run, reason, client=None):
        async def parked():
            turn = await self.turn(run.turn.id, client)
            assert not turn.HasField("end_time"), turn
            return turn.wait_reason == reason and turn

        return await until(parked)

    async def events(self, session_id, kind=None):
        """The stored log, read past the API."""
        rows = await self.sql(
            "SELECT * FROM events WHERE session_id = $1 ORDER BY sequence", session_id
        )
        events = [pb.Event.FromString(row["body"]) for row in rows]
        for event, row in zip(events, rows, strict=True):
            event.sequence, event.turn_id = row["sequence"], row["turn_id"]
            event.execution_generation = row["generation"]
            event.time.FromDatetime(row["time"])
        return [getattr(e, kind) for e in events if e.HasField(kind)] if kind else events

    async def billing(self, kind=None, account_id=""):
        events, cursor, account_id = [], "", account_id or self._billed
        while (
            page := await self.as_admin(
                "ListBillingEvents", account_id=account_id, cursor=cursor, page_size=500
            )
        ).events:
            events += page.events
            cursor = page.next_cursor
        return [getattr(e, kind) for e in events if e.HasField(kind)] if kind else events

    async def usage(self):
        return await self.billing("usage_recorded")

    async def account(self, account_id=None):
        account_id = account_id or self.account_id
        return (await self.as_admin("GetAccount", account_id=account_id)).account

    async def sql(self, query, *values):
        return await self.node.database.pool.fetch(query, *values)

    async def all_ended_or_short(self):
        """Every turn has ended, waits for more budget, or waits for delegates."""
        return not await self.sql(
            """SELECT FROM turns WHERE end_time IS NULL AND wait_line IS DISTINCT FROM 'budget'
               AND wait_reason IS DISTINCT FROM 'delegate'"""
        )

    def workflow(self, turn):
        return self.node.temporal.get_workflow_handle(turn.workflow_id)

    async def has_no_activity(self, turn):
        return not (await self.workflow(turn).describe()).raw_description.pending_activities

    async def workflow_history(self, turn):
        await self.closed(turn)
        return await self.workflow(turn).fetch_history()

    async def closed(self, turn):
        """The status that the turn's workflow closes with."""

        async def status():
            described = await self.workflow(turn).describe(rpc_timeout=timedelta(seconds=10))
            return (
                described.status.name not in ("RUNNING", "CONTINUED_AS_NEW")
                and described.status.name
            )

        return await until(status, ignoring=RPCError)

    async def sweep(self):
        await Sweep(self.node).enforce_retention()

    def environ(self, **more):
        return clean_environ() | self.env | {"PYTHONPATH": str(TESTS)} | more

    async def spawn(self, role, *, module="turngate", **env):
        """A real process. An API's address is in its `address` and `http_url`."""
        ops, port, http = free_port(), free_port(), free_port()
        env = {
            "TURNGATE_OPS_LISTEN": f"127.0.0.1:{ops}",
            "TURNGATE_LISTEN": f"127.0.0.1:{port}",
            "TURNGATE_HTTP_LISTEN": f"127.0.0.1:{http}",
        } | env
        process = Forked(
            role,
            [module, role],
            self.folder / f"{role}-{len(self.processes)}.log",
            lambda: answers(ops, "/readyz"),
            env=self.environ(**env),
            options={"cwd": self.folder},
        )
        process.address, process.ops_port = env["TURNGATE_LISTEN"], ops
        process.http_url = f"http://{env['TURNGATE_HTTP_LISTEN']}"
        self.processes.append(process)
        await asyncio.to_thread(process.start)
        return process

    async def workers(self, count):
        return await asyncio.gather(*(self.spawn("worker") for _ in range(count)))

    async def owner(self, turn):
        """The process whose attempt has the turn."""
        [row] = await self.sql("SELECT worker_id FROM turns WHERE id = $1", turn.id)
        return next(p for p in self.processes if p.is_running and row[0].startswith(f"{p.pid}@"))

    async def kill(self, process):
        await asyncio.to_thread(process.stop, signal.SIGKILL)

    async def cli(self, *arguments, stdin=b"", **env):
        """The exit status, standard output and standard error of a command."""
        command = ["turngate", *map(str, arguments)]
        return await run_forked(command, self.environ(**env), self.folder, stdin)

    async def stop_processes(self):
        await asyncio.gather(*(self.kill(process) for process in self.processes))

    async def breaches(self):
        return [breach async for breach in breaches(self.node.database)]

    async def close(self):
        """Whatever a test was about, the data must keep the promises, and no request be malformed."""
        async with self._cleanup:
            if hasattr(self, "client"):
                assert self.allows_breaches or await self.breaches() == []
                assert [r.rejection for r in self.sim.requests if r.rejection] == []
                for process in self.processes:
                    assert not re.findall(CRASH, process.log.read_text()), process.log


def with_database(url, name):
    return urlsplit(url)._replace(path=f"/{name}").geturl()


async def execute(url, statement):
    connection = await Connector(url, "the URL").connect()
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


@asynccontextmanager
async def uncommitted(database, decision):
    """A decision's changes, in a transaction that stays open for the block."""
    async with database.begin() as connection:
        snapshot, decided = await decide_locked(connection, Snapshot(is_locked=True), decision)
        await commit(connection, snapshot, decided.changes)
        yield
