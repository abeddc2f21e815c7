"""Forward proxies: what goes through them, and what never does."""

import asyncio
import os
import ssl
import subprocess
import sys
import traceback

import aiohttp
import pytest

from support.deployment import clean_environ
from support.forward_proxy import LOGIN, answer
from support.providers import Wire
from support.receiver import SECRET, Receiver
from support.waiting import refused, until
from turngate.artifacts.bucket import Bucket
from turngate.client import AsyncClient
from turngate.client.connection import _avoids_proxies
from turngate.contracts.errors import SetupError
from turngate.contracts.models import FailureClass
from turngate.contracts.proxies import loopback_exemption, proxy_for
from turngate.contracts.settings import Settings
from turngate.providers.http import http_client
from turngate.testing import DevServer, Simulator

PROXY = "http://proxy.invalid:3128"
FETCH = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"
pytestmark = pytest.mark.usefixtures("without_proxies")


@pytest.fixture
def trusted(proxy, monkeypatch):
    """aiohttp reads SSL_CERT_FILE only when it is imported."""
    context = ssl.create_default_context(cafile=proxy.ca_file)
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", context)


@pytest.mark.parametrize(
    ("variables", "plain", "secure"),
    [
        ({}, None, None),
        ({"HTTP_PROXY": PROXY}, PROXY, None),
        ({"HTTPS_PROXY": " proxy.invalid:3128/ "}, None, PROXY),
        ({"https_proxy": PROXY, "HTTPS_PROXY": "other.invalid:1"}, None, PROXY),
        ({"https_proxy": "", "HTTPS_PROXY": PROXY}, None, PROXY),
        ({"ALL_PROXY": PROXY, "http_proxy": "HTTPS://[::1]:8"}, "https://[::1]:8", PROXY),
        ({"all_proxy": "socks5://proxy.invalid:1080"}, None, None),
        ({"http_proxy": r"corp\me:p@s/s%21@p:1"}, "http://corp%5Cme:p%40s%2Fs%21@p:1", None),
    ],
)
def test_each_scheme_has_its_variable(monkeypatch, variables, plain, secure):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = [proxy_for(f"{scheme}://a.invalid/v1") for scheme in ("http", "ws", "https", "wss")]
    assert found == [plain, plain, secure, secure]


@pytest.mark.parametrize("variable", ["no_proxy", "NO_PROXY"])
@pytest.mark.parametrize(
    ("listed", "direct", "proxied"),
    [
        ("", "localhost LOCALHOST.:1 a.localhost 127.9.0.1 0.0.0.0", "localhost.test 10.0.0.1"),
        ("", "[::1]:8 [::ffff:127.0.0.1]", "[fd00::1]"),
        ("corp.test", "corp.test a.b.CORP.test corp.test.", "notcorp.test corp.test.org"),
        (" .a.test , *.b.test c.test;", "a.test x.a.test x.b.test c.test", "d.test"),
        ("a.test:8443,b.test:443", "a.test:8443 b.test", "a.test b.test:8443"),
        ("10.1.0.0/16,192.168.0.7:9,0.1", "10.1.2.3 192.168.0.7:9", "10.2.0.1 192.168.0.7"),
        ("fd00::/8,[fe80::2]:9,fc00::1", "[fd00::5] [fe80::2]:9 [fc00::1]", "[fe80::2]"),
        ("https://a.test/", "a.test", "b.test"),
        ("a.test,*", "b.test 10.0.0.1", ""),
    ],
)
def test_no_proxy_is_read_as_people_write_it(monkeypatch, variable, listed, direct, proxied):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv(variable, listed)
    expected = dict.fromkeys(direct.split()) | dict.fromkeys(proxied.split(), PROXY)
    assert {host: proxy_for(f"https://{host}/v1") for host in expected} == expected


@pytest.mark.parametrize("value", ["socks5://me:hush@p:1", "http://me:hush", "me:hush@p:99999"])
def test_an_unusable_proxy_stops_the_start_without_showing_its_password(monkeypatch, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(SetupError, match=r"^HTTPS_PROXY") as caught:
        http_client()
    assert "hush" not in str(caught.value)


def test_other_programs_get_no_proxy_with_loopback_added(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "a.test, localhost")
    assert loopback_exemption() == {}
    monkeypatch.setenv("http_proxy", PROXY)
    listed = "a.test,localhost,127.0.0.1,::1"
    assert loopback_exemption() == {"no_proxy": listed, "NO_PROXY": listed}
    monkeypatch.setenv("no_proxy", "*")
    assert set(loopback_exemption().values()) == {"*"}


@pytest.mark.parametrize("name", ["openai-chat", "ws-delta"])
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_provider_calls_and_sockets_go_through_the_proxy(proxy, trusted, name, scheme):
    async with Wire(name) as wire:
        await wire.call("direct")
        assert proxy.requests == []
        wire.configure(base_url=proxy.route(f"{scheme}://provider.invalid", wire.sim.url))
        for text in ("one", "two"):
            await wire.call(text)
            assert wire.streamed() == text
        assert proxy.hosts == {"provider.invalid"}
    if scheme == "https":
        assert proxy.requests == ["CONNECT provider.invalid"]
        assert wire.key.encode() in proxy.tunnelled and LOGIN.encode() not in proxy.tunnelled


@pytest.mark.parametrize(
    ("scheme", "refusal", "reason"),
    [
        ("http", answer("407 Who Are You"), "407 Who Are You"),
        ("https", answer("407 Who Are You"), "407 Who Are You"),
        ("https", answer("403 Forbidden"), "403 Forbidden"),
        ("https", b"", "ServerDisconnectedError"),
    ],
)
async def test_a_proxys_refusal_is_explained_and_costs_nothing(proxy, scheme, refusal, reason):
    proxy.refusal = refusal
    async with Wire("openai-chat") as wire:
        wire.configure(base_url=f"{scheme}://provider.invalid/v1")
        failure = await wire.failure()
    assert (failure.kind, failure.refused) == (FailureClass.TRANSIENT, True)
    assert (
        f"http://{proxy.address} did not connect to provider.invalid ({reason})" in failure.message
    )


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("is_listening", [True, False])
async def test_no_error_shows_the_proxys_password(proxy, scheme, is_listening):
    proxy.refusal = answer("407 Who Are You")
    if not is_listening:
        await proxy.__aexit__()
    async with http_client() as http:
        with pytest.raises(aiohttp.ClientProxyConnectionError) as caught:
            await http.get(f"{scheme}://provider.invalid")
    shown = repr(caught.value) + "".join(traceback.format_exception(caught.value))
    assert proxy.address in shown and "hush" not in shown and LOGIN not in shown


async def test_a_sink_waits_out_a_proxys_refusal_and_then_delivers(proxy, deploy, monkeypatch):
    monkeypatch.setenv("SINK_SECRET", SECRET)
    proxy.refusal = answer("407 Who Are You")
    async with Receiver() as receiver:
        url = proxy.route("http://sink.invalid", receiver.url)
        await deploy(sinks={"books": receiver.sink(url=url)})
        await until(lambda: proxy.requests)
        proxy.refusal = None
        await until(lambda: receiver.accepted)
    assert set(proxy.requests) == {"POST sink.invalid"}


@pytest.mark.parametrize("variable", ["TURNGATE_S3_ENDPOINT", "AWS_ENDPOINT_URL"])
async def test_s3_goes_through_the_proxy_unless_it_is_on_loopback(
    stack, proxy, monkeypatch, variable
):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(proxy.ca_file))
    env = dict(stack.env)
    local = env.pop("TURNGATE_S3_ENDPOINT")
    for endpoint, hosts in (
        (local, set()),
        (proxy.route("https://s3.invalid", local), {"s3.invalid"}),
    ):
        monkeypatch.setenv(variable, endpoint)
        await Bucket(Settings.from_env(env)).check()
        assert proxy.hosts == hosts


@pytest.mark.parametrize("is_local", [True, False])
async def test_telemetry_goes_through_the_proxy_unless_it_is_on_loopback(proxy, deploy, is_local):
    app = await deploy(worker=False)
    endpoint = app.sim.url if is_local else proxy.route("http://collector.invalid", app.sim.url)
    worker = await app.spawn("worker", TURNGATE_OTLP_ENDPOINT=endpoint)
    await app.run("Done")
    await asyncio.to_thread(worker.stop)
    assert proxy.hosts == (set() if is_local else {"collector.invalid"})


async def test_the_fixtures_keep_a_users_own_clients_off_the_proxy(proxy, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "from urllib.request import urlopen\n"
        "def test_it(simulator): urlopen(f'{simulator.url}/models')\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "turngate.testing.fixtures"]
    await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, check=True)
    assert proxy.requests == []


def test_every_form_of_a_local_grpc_target_avoids_proxies(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "api.corp.test:7470")
    direct = ["localhost", "[::1]:1", "dns:///localhost:1", "dns:localhost:1", "api.corp.test:7470"]
    direct += ["ipv4:127.0.0.1:1,127.0.0.1:2", "ipv6:[::1]:1", "0.0.0.0:1"]
    others = ["api.corp.test:1", "dns://127.0.0.1/api.test:1", "ipv4:127.0.0.1:1,10.0.0.1:1"]
    assert [target for target in direct + others if _avoids_proxies(target)] == direct


async def test_the_client_reaches_a_server_elsewhere_through_the_proxy(app, proxy):
    proxy.refusal = answer("403 Forbidden")
    client = app.connect(app.client.key, "turngate.invalid:7470", retry_seconds=0)
    with refused("UNAVAILABLE"):
        await app.call("GetAccount", client)
    assert proxy.hosts == {"turngate.invalid"}


async def test_turngate_dev_and_its_clients_send_the_proxy_only_what_is_not_local(proxy, tmp_path):
    with Simulator() as sim:
        config = tmp_path / "turngate.toml"
        public_url = proxy.route("https://provider.invalid", sim.url)
        config.write_text(sim.config("openai-responses").replace(sim.url, public_url))
        environ = clean_environ() | {
            "SSL_CERT_FILE": str(proxy.ca_file),
            # Any server on loopback will do: only the way there matters.
            "TURNGATE_OTLP_ENDPOINT": sim.url,
        }
        server = DevServer(tmp_path / "data", config, environ=environ)
        await asyncio.to_thread(server.__enter__)
        try:
            async with AsyncClient(server.address, server.api_key, retry_seconds=0) as client:
                assert (await (await client.create_session()).run("go")).output == "You said: go"
            # urllib stands for any program in a shell that has loaded the `env` file.
            command = [sys.executable, "-c", FETCH, f"{sim.url}/models"]
            await asyncio.to_thread(
                subprocess.run, command, env=os.environ | server.env, check=True
            )
        finally:
            await asyncio.to_thread(server.__exit__)
    assert set(proxy.requests) == {"CONNECT provider.invalid"}
    assert "hush" not in (tmp_path / "data" / "dev.log").read_text()
