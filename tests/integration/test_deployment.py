"""What a production deployment relies on."""

import asyncio
import json
import os
import re
import subprocess
from contextlib import nullcontext

import grpc
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from support.certificates import certificate
from support.deployment import ADMIN_KEY, TESTS, clean_environ, with_database
from support.waiting import refused
from turngate.contracts.config import ProviderConfig
from turngate.contracts.proxies import proxy_for
from turngate.contracts.settings import Settings
from turngate.isolation.programs import programs
from turngate.testing import Call, Reply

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


def test_the_compose_file_gives_a_worker_time_for_its_longest_call():
    hours, minutes = re.match(
        r"(\d+)h(\d+)m", compose_services()["worker"]["stop_grace_period"]
    ).groups()
    longest = ProviderConfig.model_fields["total_seconds"].default
    assert int(hours) * 3600 + int(minutes) * 60 > longest


def test_the_compose_file_has_the_temporal_that_the_tests_run_on():
    said = subprocess.check_output([programs() / "temporal", "--version"], text=True)
    images = [service["image"] for service in compose_services().values()]
    ours = [image for image in images if re.match("temporalio/(server|admin-tools):", image)]
    assert {image.split(":")[1] for image in ours} == {re.search(r"Server ([\d.]+)", said)[1]}


async def test_the_compose_files_script_makes_temporals_namespace_and_can_be_repeated(app):
    script = ["sh", ROOT / "infra/set-up-temporal.sh", "namespace"]
    env = {
        "PATH": f"{programs()}:{os.environ['PATH']}",
        "HOME": str(app.folder),
        "TEMPORAL_ADDRESS": app.env["TURNGATE_TEMPORAL_ADDRESS"],
        "TEMPORAL_NAMESPACE": app.name,
    }
    for _ in range(2):
        await asyncio.to_thread(subprocess.run, script, env=env, check=True)
    asked = DescribeNamespaceRequest(namespace=app.name)
    assert await app.node.temporal.workflow_service.describe_namespace(asked)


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
