"""Which forward proxy a request goes through, according to the usual environment variables.

Every HTTP library reads `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` in its own way, and most send
even loopback traffic to the proxy. So our clients ask here, and ignore their library's reading.
"""

import os
import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import quote, unquote, urlsplit

from .errors import SetupError

# In order of precedence.
_HTTP_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
_HTTPS_VARIABLES = ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PROXY = re.compile(
    r"(?:(?P<scheme>[a-z0-9]+)://)?"
    r"(?:(?P<credentials>.*)@)?"
    r"(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?/?",
    re.IGNORECASE,
)
_HOST_AND_PORT = re.compile(r"(?P<host>\[.*\]|[^:]*):(?P<port>[0-9]+)")


def proxy_for(url: str) -> str | None:
    """The proxy's URL, or None for a direct connection. It may hold a password: never log it.

    Raises SetupError if the variable that applies does not name an HTTP proxy.
    """
    parts = urlsplit(url)
    is_tls = parts.scheme in ("https", "wss")
    for variable in _HTTPS_VARIABLES if is_tls else _HTTP_VARIABLES:
        if value := os.environ.get(variable, "").strip():
            break
    else:
        return None
    # ALL_PROXY often names a SOCKS proxy, which is meant for the programs that can use one.
    if variable.lower() == "all_proxy" and value.lower().startswith("socks"):
        return None
    if is_exempt(parts.hostname or "", parts.port or (443 if is_tls else 80)):
        return None
    return _proxy_url(variable, value)


def check_proxy_variables() -> None:
    """Raise SetupError now for a variable that would fail requests later."""
    for scheme in ("http", "https"):
        proxy_for(f"{scheme}://any.invalid")


def is_exempt(host: str, port: int) -> bool:
    """Whether the address is loopback, or listed in `NO_PROXY`."""
    return _is_exempt(host, port, _no_proxy())


def is_loopback(host: str) -> bool:
    """Whether a connection to this name or address stays on the machine. Nothing is resolved."""
    host = _canonical(host)
    if address := _ip_address(host):
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def proxy_variables() -> dict[str, str]:
    """What a child process needs to use the same proxies, and to reach loopback directly."""
    return _named_proxies() | loopback_exemption()


def loopback_exemption() -> dict[str, str]:
    """`NO_PROXY` with loopback added, for code that reads it itself. Empty if there is no proxy."""
    if not _named_proxies():
        return {}
    entries = dict.fromkeys([*_entries(_no_proxy()), *_LOOPBACK])
    # Some libraries recognise the wildcard only when it stands alone.
    listed = "*" if "*" in entries else ",".join(entries)
    return {"no_proxy": listed, "NO_PROXY": listed}


def _named_proxies() -> dict[str, str]:
    names = (*_HTTP_VARIABLES, *_HTTPS_VARIABLES, "grpc_proxy")
    return {name: value for name in names if (value := os.environ.get(name))}


@lru_cache(maxsize=16)
def _proxy_url(variable: str, value: str) -> str:
    """The value with a scheme, and with its credentials percent-encoded."""
    found = _PROXY.fullmatch(value)
    if not found or int(found["port"] or 0) > 65_535:
        raise SetupError(f"{variable} must look like http://[user:password@]host:port")
    scheme = (found["scheme"] or "http").lower()
    if scheme not in ("http", "https"):
        raise SetupError(f"{variable} names a {scheme} proxy; only http and https are supported")
    address = f"{found['host']}:{found['port']}" if found["port"] else found["host"]
    if not found["credentials"]:
        return f"{scheme}://{address}"
    user, _, password = found["credentials"].partition(":")
    user, password = (quote(unquote(part), safe="") for part in (user, password))
    return f"{scheme}://{user}:{password}@{address}"


def _no_proxy() -> str:
    return f"{os.environ.get('no_proxy', '')},{os.environ.get('NO_PROXY', '')}"


def _entries(no_proxy: str) -> list[str]:
    return re.findall(r"[^\s,;]+", no_proxy)


@lru_cache(maxsize=1024)
def _is_exempt(host: str, port: int, no_proxy: str) -> bool:
    host = _canonical(host)
    return is_loopback(host) or any(_covers(entry, host, port) for entry in _entries(no_proxy))


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether one entry of `NO_PROXY` applies. A name also covers its subdomains."""
    entry = entry.rpartition("://")[2].rstrip("/")
    if with_port := _HOST_AND_PORT.fullmatch(entry):
        if int(with_port["port"]) != port:
            return False
        entry = with_port["host"]
    entry = _canonical(entry)
    if entry == "*":
        return True
    if address := _ip_address(host):
        try:
            return address in ip_network(entry, strict=False)
        except ValueError:
            return False
    domain = entry.lstrip("*.")
    return host == domain or host.endswith(f".{domain}")


def _canonical(host: str) -> str:
    return host.strip("[]").rstrip(".").lower()


def _ip_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
