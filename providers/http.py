"""The HTTP client that a worker uses for providers and sinks."""

from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from types import SimpleNamespace

import aiohttp
from aiohttp.connector import Connection
from aiohttp.tracing import Trace
from yarl import URL

from ..contracts.proxies import check_proxy_variables, proxy_for


class ProxyRefused(aiohttp.ClientProxyConnectionError):
    """The proxy did not pass the request on.

    This is a connector error, so callers know that the server never saw the request. aiohttp's
    own error for a refused tunnel is not one, and it carries the proxy's credentials.
    """

    def __init__(self, request: aiohttp.ClientRequest, reason: str) -> None:
        message = f"the proxy {request.proxy} did not connect to {request.host} ({reason})"
        super().__init__(request.connection_key, OSError(None, message))

    def __str__(self) -> str:
        return str(self.strerror)


@dataclass(slots=True)
class RequestTrace:
    """Pass one as a request's `trace_request_ctx`, to learn how it was sent."""

    reused_connection: bool = False


async def _note_reuse(_: aiohttp.ClientSession, context: SimpleNamespace, __: object) -> None:
    if trace := context.trace_request_ctx:
        trace.reused_connection = True


def http_client() -> aiohttp.ClientSession:
    """The one client of a process. It has no timeouts, because the watchdog has them.

    Proxies are not left to aiohttp's `trust_env`, which also sends credentials from ~/.netrc and
    takes two trips to a thread for each request.
    """
    check_proxy_variables()
    tracing = aiohttp.TraceConfig()
    tracing.on_connection_reuseconn.append(_note_reuse)
    return aiohttp.ClientSession(
        connector=_Connector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": "turngate"},
        middlewares=[_through_proxy],
        trace_configs=[tracing],
    )


async def _through_proxy(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    proxy = proxy_for(str(request.url))
    if proxy is None:
        return await send(request)
    address, credentials = _split_credentials(proxy)
    if request.is_ssl():
        # These headers go on the CONNECT request. The request's own would reach the server.
        request.update_proxy(address, None, credentials)
        return await send(request)
    request.update_proxy(address, None, None)
    request.headers.update(credentials)
    response = await send(request)
    if response.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        response.close()
        raise ProxyRefused(request, f"{response.status} {response.reason}")
    return response


@lru_cache(maxsize=16)
def _split_credentials(proxy: str) -> tuple[URL, dict[str, str]]:
    """The proxy's bare address, which aiohttp quotes in its errors, and its login as a header."""
    url = URL(proxy)
    if url.user is None and url.password is None:
        return url, {}
    login = aiohttp.encode_basic_auth(url.user or "", url.password or "")
    return url.with_user(None), {"Proxy-Authorization": login}


class _Connector(aiohttp.TCPConnector):
    """Reports a tunnel that did not open as ProxyRefused."""

    async def connect(
        self, req: aiohttp.ClientRequest, traces: list[Trace], timeout: aiohttp.ClientTimeout
    ) -> Connection:
        try:
            return await super().connect(req, traces, timeout)
        except aiohttp.ClientHttpProxyError as error:
            raise ProxyRefused(req, f"{error.status} {error.message}") from None
        except aiohttp.ClientError as error:
            if req.proxy is None or isinstance(error, aiohttp.ClientConnectorError):
                raise
            raise ProxyRefused(req, type(error).__name__) from None
