"""Cross-origin requests, which a browser may make only from the origins that the operator lists."""

from collections.abc import Collection

from aiohttp import web


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "access-control-request-method" in request.headers


def add_headers(
    request: web.Request, response: web.StreamResponse, allowed: Collection[str]
) -> None:
    if allowed:
        response.headers.add("vary", "origin")
    if (origin := request.headers.get("origin", "")) not in allowed:
        return
    response.headers["access-control-allow-origin"] = origin
    if is_preflight(request):
        wanted = request.headers.get("access-control-request-headers", "")
        response.headers["access-control-allow-headers"] = wanted if wanted.isascii() else ""
        response.headers["access-control-allow-methods"] = "GET, POST, DELETE"
        response.headers["access-control-max-age"] = "600"
    else:
        response.headers["access-control-expose-headers"] = "*"
