"""What a production deployment relies on."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import nullcontext

import grpc
import pytest
from temporalio import activity

from support.certificates import certificate
from support.deployment import ADMIN_KEY, TESTS, clean_environ, with_database
from support.tools import effects
from support.waiting import refused, until
from turngate.client import pb
from turngate.contracts.errors import Outage
from turngate.contracts.proxies import proxy_for
from turngate.contracts.settings import Settings
from turngate.devstack.install import programs
from turngate.devstack.stack import answers
from turngate.isolation.background import Background
from turngate.testing import Call, Gate, Reply

ROOT = TESTS.parent


@pytest.mark.parametrize("is_mutual", [False, True])
async def test_the_api_serves_tls_and_can_demand_a_client_certificate(app, tmp_path, is_mutual):
    (server, server_key) = certificate(tmp_path, "server")
    (own, own_key) = certificate(tmp_path, "client")
    ca = own if is_mutual else None
    node = await app.start_node(
        "api", tls_cert_file=server, tls_key_file=server_key, tls_client_ca_file=ca
    )
    trusting = grpc.ssl_channel_credentials(server.read_bytes())
    certified = grpc.ssl_channel_credentials(
        server.read_bytes(), own_key.read_bytes(), own.read_bytes()
    )
    for credentials, is_let_in in ((None, False), (trusting, not is_mutual), (certified, True)):
        client = app.connect(
            app.client.key, f"localhost:{node.api_port}", credentials=credentials, retry_seconds=0
        )
        with nullcontext() if is_let_in else refused("UNAVAILABLE"):
            assert (await app.call("GetAccount", client)).account.id == "acme"


def compose_services(**variables):
    env = {name: v for name, v in clean_environ().items() if not name.lower().endswith("_proxy")}
    env |= {"TURNGATE_ADMIN_KEY": ADMIN_KEY, **variables}
    compose = next(programs(["docker-compose ==5.5.1"]).parent.rglob("docker-compose"))
    config = subprocess.check_output([compose, "config", "--format=json"], cwd=ROOT, env=env)
    return json.loads(config)["services"]


def test_the_compose_file_builds_its_image_once_and_never_pulls_it():
    ours = {name: s for name, s in compose_services().items() if s["image"] == "turngate:local"}
    assert [name for name, service in ours.items() if "build" in service] == ["migrate"]
    assert {service["pull_policy"] for service in ours.values()} == {"never"}
    assert all("migrate" in ours[name]["depends_on"] for name in set(ours) - {"migrate"})


def test_the_compose_file_passes_a_proxy_on_but_not_for_its_own_services(monkeypatch):
    proxy = "http://proxy.invalid:3128"
    services = compose_services(HTTP_PROXY=proxy, https_proxy=proxy, NO_PROXY=".corp.invalid")
    assert services["migrate"]["build"]["args"]["https_proxy"] == proxy
    env = services["worker"]["environment"]
    monkeypatch.setattr(os, "environ", {name: value for name, value in env.items() if value})
    direct = [env["TURNGATE_S3_ENDPOINT"], env["TURNGATE_OTLP_ENDPOINT"], "https://a.corp.invalid"]
    assert [proxy_for(url) for url in direct] == [None] * 3
    assert [proxy_for(f"{scheme}://provider.invalid") for scheme in ("http", "https")] == [
        proxy
    ] * 2


async def test_the_compose_files_commands_and_settings_run_as_plain_processes(deploy):
    services = compose_services()
    assert [
        name for name, s in services.items() if ":" not in s["image"] or "latest" in s["image"]
    ] == []
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {
        "127.0.0.1"
    }
    app = await deploy(worker=False)
    await app.sql(f"CREATE DATABASE {app.name}_empty")
    # Only the addresses of other containers, and their credentials, differ here.
    local = app.env | {
        "TURNGATE_S3_BUCKET": app.name.replace("_", "-"),
        "TURNGATE_OTLP_ENDPOINT": "",
    }
    local["TURNGATE_DATABASE_URL"] = with_database(
        local["TURNGATE_DATABASE_URL"], f"{app.name}_empty"
    )
    local["TURNGATE_S3_PUBLIC_ENDPOINT"] = local["TURNGATE_S3_ENDPOINT"]
    settings = {
        name: value
        for name, value in services["api"]["environment"].items()
        if "LISTEN" not in name and not name.lower().endswith("_proxy")
    }
    assert {name[9:].lower() for name in settings if name.startswith("TURNGATE_")} <= set(
        Settings.model_fields
    )
    app.env = settings | local
    migrations = await asyncio.gather(*(app.cli(*services["migrate"]["command"]) for _ in range(2)))
    assert [status for status, _, _ in migrations] == [0, 0], migrations
    api, _ = await asyncio.gather(
        *(app.spawn(*services[name]["command"]) for name in ("api", "worker"))
    )
    app.env["TURNGATE_ADDRESS"] = api.address
    app.admin = app.connect(ADMIN_KEY)
    app.client = await app.new_account("acme", 10**6)
    await app.run(Reply(calls=[Call("screenshot")]), tools=["screenshot"])
    assert len(app.sim.requests[-1].last.images) == 1


class SteadyLoad:
    """Two API processes and three workers, which run turns with a side effect until told to stop."""

    async def start(self, app):
        self.app, self.turns, self.is_over = app, [], False
        self.processes = await asyncio.gather(
            *(app.spawn(role) for role in ["api"] * 2 + ["worker"] * 3)
        )
        both = f"ipv4:{self.processes[0].address},{self.processes[1].address}"
        client = app.connect(app.client.key, both, retry_seconds=300)
        effect = Call("effect", {"log": str(app.folder / "effects")})
        app.sim.respond = lambda r: Reply("a b c d", [effect] * (r.last.role == "user"), delay=0.1)
        self.lanes = asyncio.gather(*(self._lane(client) for _ in range(6)))
        await self.progress()
        return self

    async def _lane(self, client):
        while not self.is_over:
            self.turns.append(
                await (await (await client.create_session(tools=["effect"])).start("go")).wait()
            )

    async def progress(self):
        goal = len(self.turns) + 6
        await until(lambda: len(self.turns) >= goal or self.lanes.done())

    async def finish(self):
        await self.progress()
        self.is_over = True
        await self.lanes
        assert {turn.stop_reason for turn in self.turns} == {pb.STOP_REASON_ANSWERED}
        return effects(self.app.folder / "effects")


async def test_a_rolling_restart_of_every_process_fails_no_turn_and_repeats_no_call(deploy):
    app = await deploy(worker=False, turns={"drain_seconds": 25})
    load = await SteadyLoad().start(app)
    for process in load.processes:
        assert await asyncio.to_thread(process.stop) == 0
        await asyncio.to_thread(process.start)
    done = await load.finish()
    assert len(set(done)) == len(done) == len(load.turns)
    assert {record.outcome for record in await app.usage()} == {"completed"}


async def test_outages_of_postgres_and_temporal_delay_turns_and_fail_none(deploy_alone, request):
    # The outage's length is this test's input. By default it outlasts the attempt timeout alone.
    seconds = request.config.getoption("outage_seconds")
    app = await deploy_alone(
        worker=False, turns={"attempt_timeout_seconds": min(seconds * 0.8, 12)}
    )
    load = await SteadyLoad().start(app)
    api, worker = load.processes[0], load.processes[-1]
    for service, number, unready in (
        (app.stack.postgres, signal.SIGQUIT, api),
        (app.stack.temporal, signal.SIGKILL, worker),
    ):
        await asyncio.to_thread(service.stop, number)
        await until(
            lambda unready=unready: asyncio.to_thread(answers, unready.ops_port, "/readyz", (503,))
        )
        accepted = await (await app.session()).start("meanwhile") if unready is worker else None
        await asyncio.sleep(seconds)
        await asyncio.to_thread(service.start)
        await load.progress()
    done = await load.finish()
    assert (len(set(done)), (await accepted.wait()).state) == (len(done), pb.TURN_STATE_COMPLETED)
    assert await app.sql("SELECT FROM turns WHERE (progress->>'lost_attempts')::int > 0") == []


async def test_an_attempt_that_times_out_while_its_worker_lives_is_no_lost_worker(
    deploy, monkeypatch
):
    app = await deploy(turns={"attempt_timeout_seconds": 1.5})
    app.sim.script(*[Reply("never", gate=Gate())] * 5, "At last")
    beat = activity.heartbeat
    monkeypatch.setattr(
        activity, "heartbeat", lambda *said: len(app.sim.requests) > 5 and beat(*said)
    )
    assert (await app.run()).output == "At last"


async def test_a_drain_that_cannot_finish_is_given_up_and_its_turn_goes_on(deploy):
    tools = {"stubborn": {"function": "support.tools:stubborn"}}
    app = await deploy(worker=False, tools=tools, turns={"attempt_timeout_seconds": 4})
    worker, began = await app.spawn("worker"), app.folder / "began"
    app.sim.script(Reply(calls=[Call("stubborn", {"log": str(began)})]), "Done")
    run = await (await app.session("stubborn")).start("go")
    await until(began.exists)
    assert await asyncio.to_thread(worker.stop, signal.SIGTERM, 120) == 1
    assert "the drain did not end in time" in worker.log.read_text()
    await app.start_node("worker")
    assert (await run.result()).output == "Done"


async def test_stopping_ends_a_loop_whose_library_has_swallowed_the_cancellation():
    background, started = Background(), asyncio.Event()

    async def connect():
        started.set()
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            raise Outage from None

    background.repeat("connect", connect, 0)
    await started.wait()
    started.clear()
    await background.close()
    assert not started.is_set()
