"""Finding where an MCP server's tokens are refreshed, as MCP's authorization spec says."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from .oauth import RefreshFailed, read_json

_RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
_NAMED_IN_CHALLENGE = re.compile(r'resource_metadata="?([^",\s]+)')


@dataclass(frozen=True, slots=True)
class Endpoint:
    token_url: str
    # What the tokens are for (RFC 8707). Empty for anything but an HTTP server.
    resource: str = ""


def resource_of(server_url: str) -> str:
    """A login or a query may hold the operator's secrets."""
    url = URL(server_url)
    return f"{url.origin()}{url.raw_path if url.raw_path != '/' else ''}"


async def discover(http: aiohttp.ClientSession, server_url: str) -> Endpoint:
    """Only the configured server, and what it names, are asked. No secret is sent to any of them."""
    server = URL(server_url)

    def checked(given: object) -> URL:
        url = URL(given if isinstance(given, str) else "")
        if not url.host or url.scheme not in ("https", server.scheme):
            raise RefreshFailed("the server's metadata names an address that is not an https URL")
        return url

    # A server of the spec's first version is its own issuer.
    issuer, resource = server.origin(), resource_of(server_url)
    async with aclosing(_places_of_resource(http, server)) as places:
        async for place in places:
            said = await _document(http, checked(place))
            match said.get("authorization_servers"):
                case [first, *_] if _covers(said.get("resource"), resource):
                    issuer, resource = checked(first), said["resource"]
                    break
    for url in _places_of_issuer(issuer):
        said = await _document(http, url)
        if str(said.get("issuer")).rstrip("/") == str(issuer).rstrip("/"):
            return Endpoint(str(checked(said.get("token_endpoint"))), resource)
    raise RefreshFailed("the server names no token endpoint; set its `token_url`")


def _covers(named: object, resource: str) -> bool:
    return isinstance(named, str) and f"{resource.rstrip('/')}/".startswith(f"{named.rstrip('/')}/")


async def _places_of_resource(
    http: aiohttp.ClientSession, server: URL
) -> AsyncGenerator[str, None]:
    yield f"{server.origin()}{_RESOURCE_METADATA}{server.raw_path.rstrip('/')}"
    ping = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
    async with http.post(server, json=ping, allow_redirects=False) as refusal:
        challenge = ", ".join(refusal.headers.getall("www-authenticate", ()))
    if named := _NAMED_IN_CHALLENGE.search(challenge):
        yield named[1]
    yield f"{server.origin()}{_RESOURCE_METADATA}"


def _places_of_issuer(issuer: URL) -> list[URL]:
    """RFC 8414 puts the issuer's path last, and OpenID Connect first."""
    origin, path = issuer.origin(), issuer.raw_path.rstrip("/")
    places = (
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    )
    return [URL(place) for place in dict.fromkeys(places)]


async def _document(http: aiohttp.ClientSession, url: URL) -> dict[str, Any]:
    async with http.get(
        url, headers={"accept": "application/json"}, allow_redirects=False
    ) as answer:
        return await read_json(answer) if answer.status == 200 else {}
