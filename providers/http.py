"""The HTTP client that a worker uses for providers and sinks."""

import aiohttp


def http_client() -> aiohttp.ClientSession:
    """The one client of a process. It has no timeouts, because the watchdog has them."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": "turngate"},
    )
