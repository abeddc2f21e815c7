"""The last release, installed from git, and a deployment that can run either it or this checkout."""

import asyncio
import io
import json
import os
import re
import subprocess
import sys
import tarfile
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

import asyncpg
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from temporalio.client import Client as TemporalClient
from temporalio.service import RPCError

from turngate.client import AsyncClient, pb
from turngate.devstack.processes import Process
from turngate.devstack.stack import answers, free_port
from turngate.testing import Call, Reply, Simulator

from .deployment import ADMIN_KEY, CRASH, TESTS, Deployment, execute, with_database
from .packaging import ROOT
from .receiver import SECRET, Receiver
from .waiting import until

RELEASED_COMMIT = "c7c6ef556ec4aa0e4164b70e71706d19e59bed3b"
RELEASED_SCHEMA = "0001"
SUMMARY = "They talked about kettles."
# A stream that has lost an event would otherwise be waited on until the whole test times out.
_WATCH_SECONDS = 60
# Like `python -m turngate`, but it first prints where the package was imported from.
_LAUNCHER = """
import runpy, turngate
print("Running", turngate.__path__[0], flush=True)
runpy.run_module("turngate", run_name="__main__")
"""


def _run(*command):
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@dataclass(frozen=True)
class Code:
    """One version of Turngate. Both versions use the dependencies of this environment."""

    name: str
    package: Path
    python_path: tuple[Path, ...] = ()


CHECKOUT = Code("new", ROOT)


def install_release(folder):
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", RELEASED_COMMIT], capture_output=True).returncode:
        pytest.fail(
            f"The upgrade test needs the released commit {RELEASED_COMMIT}, which git cannot find "
            f"in {ROOT}. Use a full clone, or run `git fetch --unshallow`.",
            pytrace=False,
        )
    source, target = folder / "source", folder / "installed"
    with tarfile.open(fileobj=io.BytesIO(_run(*git, "archive", RELEASED_COMMIT))) as archive:
        # Python has extraction filters from 3.11.4 on.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(source)
    options = ["--no-deps", "--no-compile", "--disable-pip-version-check", "--target", target]
    _run(sys.executable, "-m", "pip", "install", *options, source)
    return Code("released", target / "turngate", (target,))


class ReleasedApi:
    """The API's messages as the release defined them, compiled from the `.proto` files it ships."""

    def __init__(self, release, folder):
        protos, compiled = release.package / "contracts" / "proto", folder / "api.binpb"
        options = [f"-I{protos}", f"-o{compiled}", "--include_imports"]
        _run(sys.executable, "-m", "grpc_tools.protoc", *options, *protos.rglob("*.proto"))
        self._pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file:
            self._pool.Add(file)

    def view(self, messages):
        """The messages without the fields that were added since. Unset fields still count."""
        views = []
        for message in messages:
            descriptor = self._pool.FindMessageTypeByName(message.DESCRIPTOR.full_name)
            view = message_factory.GetMessageClass(descriptor).FromString(
                message.SerializeToString()
            )
            view.DiscardUnknownFields()
            views.append(view)
        return views


def use(tool, **arguments):
    """An input that makes the simulated model call a tool, and then answer with the result."""
    return f"/{tool} {json.dumps(arguments)}"


def _respond(request):
    """The reply depends only on the request, so turns can resume in any order."""
    if request.instructions.startswith("Summarise"):
        return SUMMARY
    if request.last.role == "tool":
        return request.last.text
    if command := re.fullmatch(r"/(\w+) (.*)", request.last.text):
        return Reply(calls=[Call(*command.groups())])
    return f"You said: {request.last.text}"


class Site(Deployment):
    """A deployment that starts with an empty database, and runs Turngate only as real processes.

    Its configuration file and its API's address stay the same through the upgrade.
    """

    async def start(self):
        enter = self._cleanup.enter_async_context
        self.sim = self._cleanup.enter_context(Simulator())
        self.sim.respond = _respond
        self.sinks = {topic: await enter(Receiver()) for topic in ("billing", "turns")}
        server_url = self.stack.env["TURNGATE_DATABASE_URL"]
        await execute(server_url, f"CREATE DATABASE {self.name}")
        self._cleanup.push_async_callback(execute, server_url, f"DROP DATABASE {self.name} (FORCE)")
        self._cleanup.push_async_callback(self.stop_processes)
        address = f"127.0.0.1:{free_port()}"
        self.env = self.stack.env | {
            "TURNGATE_DATABASE_URL": with_database(server_url, self.name),
            "TURNGATE_TEMPORAL_TASK_QUEUE": self.name,
            "TURNGATE_ADMIN_KEY": ADMIN_KEY,
            "TURNGATE_LISTEN": address,
            "TURNGATE_ADDRESS": address,
            "TURNGATE_CONFIG": str(self.config_file),
            "SINK_SECRET": SECRET,
        }
        # Written out in full, because the release refuses any setting that was added since.
        tools = ("lookup", "screenshot", "long_output")
        self.config = {
            "providers": {"sim": {"api": "openai-chat", "base_url": self.sim.url}},
            "models": {
                "sim": {
                    "provider": "sim",
                    "context_window": 100_000,
                    "max_output_tokens": 1000,
                    "price": {"input": 1.0, "output": 5.0},
                }
            },
            "tools": {name: {"function": f"support.tools:{name}"} for name in tools},
            "sinks": {topic: sink.sink(topic=topic) for topic, sink in self.sinks.items()},
            "turns": {"retry_base_seconds": 0.05, "tool_output_tokens": 500},
        }
        self.configure()
        self.admin = self.connect(ADMIN_KEY)
        return self

    def _process(self, code, command, **env):
        path = os.pathsep.join(map(str, (*code.python_path, TESTS)))
        name = f"{code.name}-{command}"
        process = Process(
            name,
            [sys.executable, "-c", _LAUNCHER, command],
            self.folder / f"{name}-{len(self.processes)}.log",
            env=self.environ(PYTHONPATH=path, **env),
            options={"cwd": self.folder},
        )
        self.processes.append(process)
        return process

    def _check_origin(self, process, code):
        [origin] = re.findall(r"^Running (.*)$", process.log.read_text(), re.MULTILINE)
        assert Path(origin).samefile(code.package), f"{process.name} runs the code in {origin}"

    async def command(self, code, command):
        """Run a command such as `migrate`, which must succeed."""
        process = self._process(code, command)
        process.launch()
        await until(lambda: not process.is_running)
        assert process.stop() == 0, process.log.read_text()
        self._check_origin(process, code)

    async def serve(self, code, role, **env):
        """Start an `api` or a `worker`, and wait until it is ready."""
        port = free_port()
        process = self._process(code, role, TURNGATE_OPS_LISTEN=f"127.0.0.1:{port}", **env)
        process.is_ready = lambda: answers(port, "/readyz")
        await asyncio.to_thread(process.start)
        self._check_origin(process, code)
        return process

    def model_request(self, text):
        """The latest request to the model that ended with this message."""
        return [request for request in self.sim.requests if request.last.text == text][-1]

    async def sql(self, query, *values):
        connection = await asyncpg.connect(self.env["TURNGATE_DATABASE_URL"])
        try:
            return await connection.fetch(query, *values)
        finally:
            await connection.close()

    async def schema(self):
        return (await self.sql("SELECT version_num FROM alembic_version"))[0][0]

    async def timer_started(self, turn):
        """Wait until Temporal holds a timer for the turn."""
        temporal = await TemporalClient.connect(
            self.env["TURNGATE_TEMPORAL_ADDRESS"],
            namespace=self.env.get("TURNGATE_TEMPORAL_NAMESPACE", "default"),
        )

        async def has_timer():
            history = await temporal.get_workflow_handle(turn.workflow_id).fetch_history()
            return any(e.HasField("timer_started_event_attributes") for e in history.events)

        await until(has_timer, ignoring=RPCError)

    async def close(self):
        async with self._cleanup:
            assert [r.rejection for r in self.sim.requests if r.rejection] == []
            for process in self.processes:
                assert not re.findall(CRASH, process.log.read_text()), process.log


@dataclass(frozen=True)
class Answer:
    """What one read returned: a Get's response, or all the items of a List or a Watch."""

    client: AsyncClient
    rpc: str
    fields: dict
    items: list
    # Each page token, cursor or sequence that a caller may have kept, with how many items precede it.
    bookmarks: list[tuple[dict, int]]


class Snapshot:
    """Everything that the API shows, found by walking down from the list of accounts."""

    def __init__(self, site, restless):
        self.site, self.restless = site, restless
        self.answers = []

    @classmethod
    async def take(cls, site, restless=()):
        """`restless` are the ids of sessions that may add events at any time."""
        snapshot = cls(site, restless)
        await snapshot._walk()
        return snapshot

    async def check(self, api):
        """Repeat every read, from its start and from each of its bookmarks."""
        for old in self.answers:
            for bookmark, skipped in [({}, 0), *old.bookmarks]:
                fields, rest = old.fields | bookmark, old.items[skipped:]
                items, _ = await self._read(old.client, old.rpc, fields, 500, len(rest))
                assert api.view(items) == api.view(rest), (
                    f"{old.rpc} {fields} was {rest}, and is now {items}"
                )

    async def _walk(self):
        admin, client = self.site.admin, self.site.client
        for account in await self._keep(admin, "ListAccounts"):
            for rpc in ("GetAccount", "ListApiKeys", "ListLimits", "ListBillingEvents"):
                await self._keep(admin, rpc, account_id=account.id)
        await self._keep(admin, "ListSinks")
        for rpc in ("GetAccount", "ListLimits", "ListModels"):
            await self._keep(client, rpc)
        for reader in (admin, client):
            events = await self._keep(reader, "ListBillingEvents")
            await self._keep(reader, "WatchBillingEvents", len(events))
            for groups in (["day", "account", "model"], ["workspace", "user", "session"]):
                await self._keep(reader, "GetUsage", group_by=groups, start_time={"seconds": 1})
        sessions = await self._keep(client, "ListSessions")
        for workspace in {session.workspace for session in sessions}:
            await self._keep(client, "ListSessions", workspace=workspace)
        for session in sessions:
            if session.id not in self.restless:
                await self._walk_session(client, session.id)

    async def _walk_session(self, client, session_id):
        where = {"session_id": session_id}
        [got] = await self._keep(client, "GetSession", **where)
        events = await self._keep(client, "WatchEvents", got.session.last_sequence, **where)
        for turn in await self._keep(client, "ListTurns", **where):
            await self._keep(client, "GetTurn", turn_id=turn.id)
            count = sum(event.turn_id == turn.id for event in events)
            await self._keep(client, "WatchEvents", count, turn_id=turn.id, **where)
        for artifact in artifacts_in(await self._keep(client, "ListHistory", **where)):
            await self._keep(client, "GetArtifact", artifact_id=artifact.id)
        for child in {e.delegated.session_id for e in events if e.HasField("delegated")}:
            await self._walk_session(client, child)

    async def _keep(self, client, rpc, count=None, **fields):
        # Small pages make many bookmarks.
        items, bookmarks = await self._read(client, rpc, fields, 2, count)
        # A few of them, and the last, are enough.
        bookmarks = bookmarks[: -1 : len(bookmarks) // 3 + 1] + bookmarks[-1:]
        self.answers.append(Answer(client, rpc, fields, items, bookmarks))
        return items

    async def _read(self, client, rpc, fields, page_size, count):
        """Returns items and bookmarks. A Watch has no end, so it is read until it has `count` items."""
        if rpc == "WatchEvents":
            return await _watch_events(client, fields, count)
        if rpc == "WatchBillingEvents":
            return await _watch_billing(client, fields, count)
        if "page_size" in getattr(pb, f"{rpc}Request").DESCRIPTOR.fields_by_name:
            return await self._page(client, rpc, fields | {"page_size": page_size})
        response = await self.site.call(rpc, client, **fields)
        # These two fields depend on when they are read.
        if rpc == "GetArtifact":
            response.ClearField("url")
        for sink in response.sinks if rpc == "ListSinks" else ():
            sink.ClearField("lag_seconds")
        return [response], []

    async def _page(self, client, rpc, fields):
        name = "cursor" if rpc == "ListBillingEvents" else "page_token"
        items, bookmarks, bookmark = [], [], {}
        while True:
            page = await self.site.call(rpc, client, **fields | bookmark)
            found = getattr(page, page.DESCRIPTOR.fields_by_number[1].name)
            for session in found if rpc == "ListSessions" else ():
                if session.id in self.restless:
                    session.ClearField("last_sequence")
            items += found
            bookmark = {name: getattr(page, f"next_{name}")}
            # A list ends with an empty token, and the billing feed with an empty page.
            if not (found if name == "cursor" else bookmark[name]):
                return items, bookmarks
            bookmarks.append((bookmark, len(items)))


async def _watch_events(client, fields, count):
    events = []
    async with asyncio.timeout(_WATCH_SECONDS), aclosing(client.watch(**fields)) as stream:
        while len(events) < count:
            events.append(await anext(stream))
    return events, [({"after_sequence": e.sequence}, n) for n, e in enumerate(events[:-1], 1)]


async def _watch_billing(client, fields, count):
    events = []
    async with asyncio.timeout(_WATCH_SECONDS), aclosing(client.watch_billing(**fields)) as pages:
        while len(events) < count:
            events += (await anext(pages)).events
    return events, []


def artifacts_in(history):
    parts = [
        part
        for item in history
        for part in (*item.user_message.input, *item.tool_result.result.content)
    ]
    return [part.artifact for part in parts if part.HasField("artifact")]
