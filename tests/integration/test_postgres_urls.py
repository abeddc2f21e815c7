"""Connection strings as hosted services print them, on a real Postgres with and without TLS."""

import asyncio
import os
import shutil
import socket
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

from support.certificates import certificate
from support.deployment import execute
from support.waiting import until
from turngate.contracts.errors import SetupError
from turngate.contracts.settings import Settings
from turngate.db import connector
from turngate.db.connector import Connector
from turngate.db.database import open_database
from turngate.db.migrate import migrate
from turngate.db.notifications import EVENTS
from turngate.db.parameters import read_parameters
from turngate.devstack.stack import Stack

IS_TLS = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
# With these, a stack starts only Postgres.
ELSEWHERE = {"TURNGATE_S3_ENDPOINT": "unused", "TURNGATE_TEMPORAL_ADDRESS": "unused"}


@pytest.fixture(autouse=True)
def without_libpq_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in list(os.environ):
        if name.startswith("PG"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
async def secure(tmp_path_factory):
    """A Postgres whose certificate is for `localhost`."""
    folder = tmp_path_factory.mktemp("secure")
    with Stack(folder, ELSEWHERE) as stack:
        url = (await asyncio.to_thread(stack.start))["TURNGATE_DATABASE_URL"]
        data, files = folder / "postgres" / "data", certificate(folder, "server")
        for file in files:
            copy = shutil.copy(file, data)
            os.chown(copy, data.stat().st_uid, data.stat().st_gid)
            os.chmod(copy, 0o600)
        for statement in ("ALTER SYSTEM SET ssl = on", "SELECT pg_reload_conf()"):
            await execute(url, statement)
        await until(lambda: fetch(f"{url}?sslmode=prefer", IS_TLS))
        stack.url, stack.ca_file = url.replace("127.0.0.1", "localhost"), files[0]
        stack.other_ca_file = certificate(folder, "other")[0]
        yield stack


@pytest.fixture
def public_ca(secure, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.ca_file))


@pytest.fixture
def remote(monkeypatch):
    """The test's server counts as being across a network."""
    monkeypatch.setattr(connector, "is_loopback", lambda host: False)


@asynccontextmanager
async def connected(url):
    postgres = Connector(url, "THE_URL")
    with postgres.explaining_failures():
        connection = await postgres.connect()
    try:
        yield connection
    finally:
        await connection.close()


async def fetch(url, query):
    async with connected(url) as connection:
        return await connection.fetchval(query)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "postgres://me@server:p@s#s@db.invalid:5432/app?ssl=true",
            {"user": "me@server", "password": "p@s#s", "port": "5432", "sslmode": "require"},
        ),
        (
            "postgresql+asyncpg://me:a%2Fb+c@[fd00::1]:1,b.invalid/app?ssl=verify-ca",
            {
                "password": "a/b+c",
                "host": "fd00::1,b.invalid",
                "port": "1,",
                "sslmode": "verify-ca",
            },
        ),
        ("postgres://me:why?@db.invalid/app", {"password": "why?", "host": "db.invalid"}),
        (
            "jdbc:postgresql://db.invalid/app?user=me@server&password=a+b&currentSchema=mine",
            {"host": "db.invalid", "user": "me@server", "password": "a+b", "schema": "mine"},
        ),
        (
            "postgresql://me@/app?host=/cloudsql/project:region:name&options=endpoint%3Dep-1",
            {"host": "/cloudsql/project:region:name", "dbname": "app", "options": "endpoint=ep-1"},
        ),
        (
            r"host=db.invalid port = 5432 password='it\'s a b' sslmode=require" + "\n",
            {"host": "db.invalid", "port": "5432", "password": "it's a b", "sslmode": "require"},
        ),
    ],
)
def test_strings_for_other_drivers_are_read(text, expected):
    assert read_parameters(text).items() >= expected.items()


def test_the_string_outranks_the_service_file_which_outranks_the_variables(tmp_path, monkeypatch):
    (tmp_path / ".pg_service.conf").write_text("[main]\nport=2\nsslmode=require\n")
    for name, value in {"PGHOST": "db.invalid", "PGPORT": "1", "PGSSLMODE": "disable"}.items():
        monkeypatch.setenv(name, value)
    expected = {"host": "db.invalid", "port": "3", "sslmode": "require"}
    assert read_parameters("service=main port=3") == expected


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("postgresql://me:hush@db.invalid/app?sslmod=require", "'sslmod' is unknown"),
        ("postgresql://me:hush@db.invalid/app?connect_timeout=soon", "connect_timeout must be"),
        ("postgresql://me:hush@db.invalid/app?channel_binding=yes", "disable, prefer, require"),
        ("postgresql://me:hush@db.invalid/app?gssencmode=require", "only as disable, prefer"),
        ("postgresql://me:hush@db.invalid/app?require_auth=md5", "require_auth is not supported"),
        ("postgresql://me:hush@db.invalid/app?sslrootcert=absent.pem", "sslrootcert names"),
        ("host=db.invalid sslmode=disable channel_binding=require", "needs TLS"),
        ("host=db.invalid sslmode=disable sslrootcert=system", "needs TLS"),
        ("host=a.invalid,b.invalid port=1,2,3", "one for each host"),
        ("host=db.invalid password=very hush", "single quotes"),
        ("service=absent", "service cannot be read"),
        ("postgresql://me:hush/hush@db.invalid/app", "percent-encoded"),
        ("postgresql://me:12/hush@db.invalid/app", "percent-encoded"),
        ("postgresql://me:a@b?hush@db.invalid/app", "percent-encoded"),
        ("mysql://me:hush@db.invalid/app", "postgresql://"),
    ],
)
def test_what_cannot_be_honoured_is_refused_without_showing_the_password(text, problem):
    with pytest.raises(SetupError, match=f"^THE_URL: .*{problem}") as caught:
        Connector(text, "THE_URL")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    "query",
    [
        "sslmode=require&channel_binding=require&connect_timeout=10",
        "sslmode=verify-full&sslrootcert=system&sslnegotiation=direct",
        "sslmode=verify-full&gssencmode=disable&target_session_attrs=read-write",
        "sslmode=require&supa=base-pooler.x&pgbouncer=true&connection_limit=1&schema=public",
        "ssl=true&keepalives=1&keepalives_idle=30&client_encoding=utf8&schema=My%20%22own",
    ],
)
async def test_the_migration_the_pool_and_the_listener_all_connect(
    secure, public_ca, remote, query
):
    url, heard = f"{secure.url}?{query}", asyncio.Event()
    await migrate(url)
    async with open_database(Settings(database_url=url, database_direct_url=None)) as database:
        assert await database.pool.fetchval(IS_TLS)
        with database.notifications.subscribe("key", heard.set):
            database.notifications.listen(EVENTS)
            await asyncio.wait_for(heard.wait(), 30)
        where = (
            "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = 'turns'::regclass"
        )
        assert await database.pool.fetchval(where) == ('"My ""own"' if "My" in query else "public")
        prepared = await database.pool.fetchval(
            "SELECT count(*) FROM pg_prepared_statements WHERE name <> ''"
        )
        assert (prepared == 0) == ("pgbouncer" in query)


@pytest.mark.parametrize(
    "query",
    [
        "channel_binding=require",
        "sslmode=require&channel_binding=require",
        "sslrootcert=system",
        "sslmode=require&sslrootcert=system",
        "sslmode=verify-full",
        "sslaccept=strict",
    ],
)
async def test_a_demand_for_security_verifies_the_certificate_and_its_name(
    secure, remote, monkeypatch, query
):
    url = f"{secure.url}?{query}"
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.other_ca_file))
    with pytest.raises(SetupError, match=r"cannot trust .*self.signed.* sslrootcert"):
        await fetch(url, IS_TLS)
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.ca_file))
    assert await fetch(url, IS_TLS)
    with pytest.raises(SetupError, match="mismatch"):
        await fetch(url.replace("localhost", "127.0.0.1"), IS_TLS)


async def test_a_private_ca_serves_for_channel_binding_and_plain_require_needs_none(secure, remote):
    assert await fetch(f"{secure.url}?channel_binding=require&sslrootcert={secure.ca_file}", IS_TLS)
    assert await fetch(f"{secure.url}?sslmode=require", IS_TLS)


async def test_channel_binding_needs_tls_except_on_this_machine(stack, request, monkeypatch):
    if not stack.postgres:
        pytest.skip("this needs the embedded Postgres, which has no TLS")
    monkeypatch.delenv("PGSSLMODE", raising=False)
    url = f"{stack.env['TURNGATE_DATABASE_URL']}?channel_binding=require"
    assert await fetch(url, IS_TLS) is False
    request.getfixturevalue("remote")
    with pytest.raises(SetupError, match="rejected SSL upgrade"):
        await fetch(url, IS_TLS)


@pytest.mark.parametrize("space", ["%20", "+"])
async def test_options_and_the_applications_name_reach_the_server(secure, space):
    options = "-c work_mem%3D77kB -c lock_timeout%3D3s".replace(" ", space)
    async with connected(f"{secure.url}?options={options}&application_name=mine") as connection:
        names = ("work_mem", "lock_timeout", "application_name")
        assert [await connection.fetchval(f"SHOW {n}") for n in names] == ["77kB", "3s", "mine"]


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="the platform lacks the option")
async def test_keepalives_are_set_on_the_socket(secure):
    async def options(query):
        async with connected(f"{secure.url}?{query}") as connection:
            get = connection._transport.get_extra_info("socket").getsockopt
            tcp = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
            is_on = get(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            return is_on and [get(socket.IPPROTO_TCP, option) for option in tcp]

    assert await options("keepalives_idle=31&keepalives_interval=7&keepalives_count=4") == [
        31,
        7,
        4,
    ]
    assert not await options("keepalives=0")


async def test_each_host_has_its_own_timeout_and_must_be_of_the_kind_asked_for(secure):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = f"@127.0.0.1:{silent.getsockname()[1]},localhost"
        url = f"{secure.url.replace('@localhost', hosts)}?connect_timeout=1"
        async with asyncio.timeout(8):
            assert await fetch(url, "SELECT inet_server_port()") == urlsplit(secure.url).port
    with pytest.raises(SetupError, match="None of the hosts match"):
        await fetch(f"{secure.url}?target_session_attrs=standby", IS_TLS)


async def test_a_bad_direct_url_stops_the_start(secure):
    settings = Settings(database_url=secure.url, database_direct_url=f"{secure.url}?colour=red")
    with pytest.raises(SetupError, match=r"TURNGATE_DATABASE_DIRECT_URL: .*'colour'"):
        async with open_database(settings):
            pass


async def test_a_migration_that_lacks_a_right_says_so(secure):
    await execute(secure.url, "CREATE USER guest PASSWORD 'guest'")
    with pytest.raises(SetupError, match="refused the migration: permission denied"):
        await migrate(f"{secure.url}?user=guest&password=guest&schema=guests")
