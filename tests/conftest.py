import asyncio
import functools
import gc
import inspect
import os
import re

import pytest
import structlog
import uvloop
from hypothesis import HealthCheck, settings

from support.calendar_server import serving_calendar
from support.deployment import CRASH, Deployment
from support.forward_proxy import ForwardProxy
from support.stack import prepared_stack
from turngate.contracts.proxies import loopback_exemption

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=20_000)
settings.load_profile("seeded")
# Installing the stack may need the developer's proxy, but no test's client may use it for loopback.
os.environ.update(loopback_exemption())
os.environ.pop("no_grpc_proxy", None)
# The loop that the servers run on.
asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())


def pytest_collection_finish():
    """As a server process does once it has started."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--patience", type=float, default=600, help="Seconds for one async test.")
    parser.addoption("--outage-seconds", type=float, default=5)
    parser.addoption("--chaos-seed", type=int, default=1)
    parser.addoption("--chaos-turns", type=int, default=100)
    parser.addoption("--fuzz-rounds", type=int, default=20, help="Requests of each kind.")
    parser.addoption("--thorough", action="store_true", help="Run the longest tests in full.")
    parser.addoption("--record-histories", action="store_true", help="Add missing replay files.")


def pytest_collection_modifyitems(config, items):
    """A test that hangs fails where it is waiting."""

    def bounded(test):
        @functools.wraps(test)
        async def run(*arguments, **fixtures):
            async with asyncio.timeout(config.getoption("patience")):
                await test(*arguments, **fixtures)

        return run

    for item in items:
        if inspect.iscoroutinefunction(item.obj):
            item.obj = bounded(item.obj)


@pytest.fixture(scope="session")
async def stack(tmp_path_factory):
    async with prepared_stack(tmp_path_factory.mktemp("stack"), dict(os.environ)) as stack:
        yield stack


@pytest.fixture
def without_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
async def proxy(without_proxies, monkeypatch, tmp_path):
    """A forward proxy that every proxy variable names, with no exemption in `NO_PROXY`."""
    async with ForwardProxy(tmp_path) as proxy:
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "grpc_proxy"):
            monkeypatch.setenv(name, proxy.url)
        yield proxy


@pytest.fixture
def logs():
    """What this process logs. A test that expects a crash clears it."""
    records = []

    def keep(_logger, _method, record):
        records.append(dict(record))
        return record

    renderer = structlog.dev.ConsoleRenderer(
        colors=False, exception_formatter=structlog.dev.plain_traceback
    )
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, keep, renderer])
    yield records
    assert [record for record in records if re.match(CRASH, record["event"])] == []


@pytest.fixture
async def deploy(stack, tmp_path, logs):
    deployment = Deployment(stack, tmp_path)
    yield deployment.start
    await deployment.close()


@pytest.fixture
async def app(deploy):
    """A deployment with the usual configuration."""
    return await deploy()


@pytest.fixture(scope="module")
async def shared_deployment(stack, tmp_path_factory):
    deployment = Deployment(stack, tmp_path_factory.mktemp("shared"))
    yield await deployment.start()
    await deployment.close()


@pytest.fixture
async def tenant(shared_deployment, logs):
    """Like `app`, for a test that needs only an account of its own. It starts much sooner."""
    async with shared_deployment.tenant() as tenant:
        yield tenant


@pytest.fixture
async def deploy_alone(tmp_path, logs):
    """For a test that crashes the stack's own services."""
    async with prepared_stack(tmp_path / "stack", {}) as stack:
        deployment = Deployment(stack, tmp_path)
        yield deployment.start
        await deployment.close()


@pytest.fixture
def valid_output(monkeypatch):
    """Every response and event that this process makes must fit OpenAI's types and Open Responses'."""
    from support.responses import checking_all_output

    check = checking_all_output(monkeypatch)
    yield
    check()


@pytest.fixture
async def calendar():
    async with serving_calendar() as calendar:
        yield calendar
