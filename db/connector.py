"""Opening connections to Postgres with the meaning that libpq gives to its parameters.

asyncpg knows only some of them, and would send the rest to the server as settings.
"""

import os
import random
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import asyncpg

from ..contracts.errors import SetupError
from ..contracts.proxies import is_loopback
from .parameters import Parameters, read_parameters

_CONNECT_SECONDS = 10
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_FOR_ASYNCPG = (
    *_FILES,
    *("user", "password", "passfile", "dbname", "target_session_attrs", "krbsrvname", "gsslib"),
    *("sslmode", "sslpassword", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
)
_FOR_THE_SERVER = ("application_name", "options", "search_path")
# A platform that lacks one of these options goes without it, as with libpq.
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_NUMBERS = ("connect_timeout", "keepalives", "statement_cache_size", *_TCP_OPTIONS)
# The values that can be honoured. Any other is a mistake, or a demand that asyncpg cannot meet.
_CHOICES: dict[str, tuple[str, ...]] = {
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "channel_binding": ("disable", "prefer", "require"),
    "sslaccept": ("strict", "accept_invalid_certs"),
    "load_balance_hosts": ("disable", "random"),
    "pgbouncer": ("true", "false"),
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    "min_protocol_version": ("3.0",),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
}
# These tune another driver or its pool, and none bears on security.
_IGNORED = (
    *("client_encoding", "fallback_application_name", "sslcompression", "max_protocol_version"),
    *("connection_limit", "pool_timeout", "socket_timeout", "pool"),
    *("supa", "workaround", "uselibpqcompat"),
)
_KNOWN = {
    *("host", "hostaddr", "port", "schema"),
    *(*_FOR_ASYNCPG, *_FOR_THE_SERVER, *_NUMBERS, *_CHOICES, *_IGNORED),
}
_TRY_THE_NEXT_HOST = (
    OSError,
    asyncpg.CannotConnectNowError,
    asyncpg.TargetServerAttributeNotMatched,
)


class Connector:
    """One connection string. `variable` says where it came from, for error messages."""

    def __init__(self, text: str, variable: str) -> None:
        self._variable = variable
        try:
            self._given = given = read_parameters(text)
            _check(given)
            self._dsns = [_dsn(given, host, port) for host, port in _addresses(given)]
        except ValueError as error:
            raise SetupError(f"{variable}: {error}") from None

    @property
    def schema(self) -> str | None:
        """The schema for the tables, if not the default. Poolers refuse to select even that."""
        schema = self._given.get("schema")
        return None if schema == "public" else schema

    @property
    def statement_cache_size(self) -> int | None:
        if self._given.get("pgbouncer") == "true":
            return 0
        size = self._given.get("statement_cache_size")
        return None if size is None else int(size)

    async def connect(self, **options: Any) -> "asyncpg.Connection[asyncpg.Record]":
        """Each host is tried in turn, and has `connect_timeout` to itself."""
        dsns = list(self._dsns)
        if self._given.get("load_balance_hosts") == "random":
            random.shuffle(dsns)
        for dsn in dsns[:-1]:
            try:
                return await self._connect_to(dsn, options)
            except _TRY_THE_NEXT_HOST:
                continue
        return await self._connect_to(dsns[-1], options)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turn a failure to connect into a SetupError, for use at start-up."""
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise SetupError(
                f"cannot trust Postgres's certificate ({error.verify_message}); "
                f"check the host in {self._variable}, and name its CA's file in sslrootcert"
            ) from None
        except (
            *_TRY_THE_NEXT_HOST,
            ValueError,
            asyncpg.PostgresError,
            asyncpg.InterfaceError,
        ) as error:
            cause = str(error) or type(error).__name__
            raise SetupError(f"cannot reach Postgres ({cause}); check {self._variable}") from None

    async def _connect_to(
        self, dsn: str, options: dict[str, Any]
    ) -> "asyncpg.Connection[asyncpg.Record]":
        given = self._given
        settings = {"application_name": "turngate"}
        settings |= {name: given[name] for name in _FOR_THE_SERVER if name in given}
        if self.schema:
            settings["search_path"] = quoted_name(self.schema)
        seconds = int(given.get("connect_timeout", _CONNECT_SECONDS))
        options = options | {"timeout": seconds or None, "server_settings": settings}
        connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(dsn, **options)
        try:
            # asyncpg has no public way to the socket.
            _set_keepalives(connection._transport.get_extra_info("socket"), given)  # type: ignore[attr-defined]
        except BaseException:
            connection.terminate()
            raise
        return connection


def quoted_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _check(given: Parameters) -> None:
    for name, value in given.items():
        if name not in _KNOWN:
            raise ValueError(
                f"the parameter {name!r} is unknown; "
                "a server setting goes in options=-c%20name%3Dvalue"
            )
        if name in _NUMBERS and not re.fullmatch("[0-9]{1,9}", value):
            raise ValueError(f"{name} must be a whole number, 0 or more")
        if name in _CHOICES and value not in _CHOICES[name]:
            choices = ", ".join(_CHOICES[name])
            raise ValueError(
                f"{name} is supported only as {choices}" if choices else f"{name} is not supported"
            )


def _addresses(given: Parameters) -> list[tuple[str, str]]:
    """Each host with its port. An empty one leaves the default to asyncpg."""
    hosts = (given.get("hostaddr") or given.get("host", "")).split(",")
    ports = given.get("port", "").split(",")
    if not all(re.fullmatch("[0-9]*", port) and int(port or 0) <= 65_535 for port in ports):
        raise ValueError("a port must be a number up to 65535")
    if len(ports) not in (1, len(hosts)):
        raise ValueError("it must have one port, or one for each host")
    return list(zip(hosts, ports * len(hosts) if len(ports) == 1 else ports, strict=True))


def _dsn(given: Parameters, host: str, port: str) -> str:
    """A URL for one host, with nothing in it that asyncpg would misread."""
    passed = {name: given[name] for name in _FOR_ASYNCPG if name in given}
    passed |= _verification(given, host)
    if passed.get("sslmode") != "disable":
        for name in _FILES:
            if name in passed and not Path(passed[name]).is_file():
                raise ValueError(f"the file that {name} names does not exist")
    is_ipv6 = host.count(":") > 1 and not host.startswith(("/", "["))
    passed |= {"host": f"[{host}]" if is_ipv6 else host, "port": port}
    return f"postgresql://?{urlencode(passed)}"


def _verification(given: Parameters, host: str) -> Parameters:
    """The `sslmode` and `sslrootcert` to use, if the server's certificate and name must be checked.

    asyncpg has no channel binding, whose purpose is to expose a man in the middle. A verified
    certificate does that too, so it is demanded in its place. A connection that stays on this
    machine crosses no network, and keeps its `sslmode`.
    """
    mode, roots = given.get("sslmode"), given.get("sslrootcert")
    is_local = not host or host.startswith("/") or is_loopback(host)
    if is_local and mode == "disable":
        return {}
    if roots == "system":
        demand = "sslrootcert=system"
    elif given.get("channel_binding") == "require" and not is_local:
        demand = "channel_binding=require"
    elif given.get("sslaccept") == "strict":
        demand = "sslaccept=strict"
    elif mode == "verify-full":
        demand = "sslmode=verify-full"
    else:
        return {}
    if mode == "disable":
        raise ValueError(f"{demand} needs TLS, but sslmode (or PGSSLMODE) is disable")
    if roots is None and os.path.isfile(os.path.expanduser("~/.postgresql/root.crt")):
        return {"sslmode": "verify-full"}
    if roots in (None, "system"):
        roots = ssl.get_default_verify_paths().cafile
    if not roots:
        raise ValueError(f"{demand} needs the system's CA bundle; install it or set SSL_CERT_FILE")
    return {"sslmode": "verify-full", "sslrootcert": roots}


def _set_keepalives(connection: socket.socket, given: Parameters) -> None:
    """As with libpq, they are on by default, and a 0 leaves the system's own timing."""
    if connection.family == socket.AF_UNIX or int(given.get("keepalives", 1)) == 0:
        return
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, option in _TCP_OPTIONS.items():
        if (value := int(given.get(name, 0))) and hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
