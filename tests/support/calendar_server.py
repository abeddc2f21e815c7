"""An MCP server that wants a token, and the authorization server that refreshes it, on loopback.

A token is its owner's name, a dot and something random. As strict servers do, this one replaces a
refresh token on each use, and revokes all of its owner's tokens if it sees an old one again.
"""

import asyncio
import secrets
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

from aiohttp import web

from turngate.client import pb
from turngate.testing import Call, Reply

from .deployment import merged
from .scripted_mcp import reply_to


class Calendar:
    def __init__(self):
        self.access_tokens, self._unused, self._used = set(), set(), set()
        self.issued = []
        # When each refresh token was sent.
        self.times_sent = defaultdict(list)
        # Each MCP request as its method, token and connection's session, and each refresh's form.
        self.requests, self.refreshes, self.reused = [], [], []
        # Where its metadata is: `path`, `challenge`, `root`, or nowhere.
        self.metadata_at = "path"
        self.expires_in = 3600
        # While these are clear, a refresh waits before or after its token is used up.
        self.may_rotate, self.may_answer = asyncio.Event(), asyncio.Event()
        self.may_rotate.set()
        self.may_answer.set()
        # A status and a body for every refresh.
        self.token_failure = None

    def token(self, user):
        self.issued.append(token := f"{user}.{secrets.token_hex(12)}")
        self.access_tokens.add(token)
        return token

    def _refresh_token(self, user):
        self.issued.append(token := f"{user}.{secrets.token_hex(12)}")
        self._unused.add(token)
        return token

    def oauth(self, user, seconds=3600, **more):
        expires = datetime.now(UTC) + timedelta(seconds=seconds)
        tokens = {"access_token": self.token(user), "refresh_token": self._refresh_token(user)}
        return pb.OAuth(**tokens, expire_time=expires, **{"client_id": "shop"} | more)

    def revoke(self, user):
        for tokens in (self.access_tokens, self._unused):
            tokens -= {token for token in tokens if token.startswith(f"{user}.")}

    @property
    def calls(self):
        return [token for method, token, _ in self.requests if method == "tools/call"]

    async def _mcp(self, http):
        token = http.headers.get("x-token") or http.headers.get("authorization", "")[7:]
        request = await http.json()
        arguments = request.get("params", {}).get("arguments", {})
        if token not in self.access_tokens or arguments.get("how") == "refuse":
            named = f', resource_metadata="{self.origin}/about"' * (self.metadata_at == "challenge")
            error = {"code": -32001, "message": f"{token} is no good"}
            return web.json_response(
                {"jsonrpc": "2.0", "id": request.get("id"), "error": error},
                status=401,
                headers={"www-authenticate": f'Bearer error="invalid_token"{named}'},
            )
        self.requests.append((request["method"], token, http.headers.get("mcp-session-id")))
        if "id" not in request:
            return web.Response(status=202)
        if arguments.get("how") == "garble":
            return web.json_response({"error": "this is not JSON-RPC at all", "token": token})
        user = token.partition(".")[0]
        said = {"": f"events of {user}", "return": f"by {token}"}.get(arguments.get("how", ""))
        reply = {"result": {"content": [{"type": "text", "text": said}]}}
        if arguments.get("how") == "error":
            reply = {"error": {"code": 1, "message": f"{'x' * 3970} {token}", "data": [token]}}
        if request["method"] == "tools/call":
            request["params"]["arguments"] = {"reply": reply}
        tools = [
            {"name": name, "description": f"For {token}", "inputSchema": {"type": "object"}}
            for name in ("events", f"only_for_{user}")
        ]
        session = (
            {"mcp-session-id": secrets.token_hex(4)} if request["method"] == "initialize" else {}
        )
        body = reply_to(request, tools, instructions=f"You are {token}")
        return web.Response(text=body, content_type="application/json", headers=session)

    async def _about_resource(self, http):
        well_known = "/.well-known/oauth-protected-resource"
        places = {"path": f"{well_known}/mcp", "root": well_known, "challenge": "/about"}
        if http.path != places.get(self.metadata_at):
            raise web.HTTPNotFound
        return web.json_response({"resource": self.url, "authorization_servers": [self.issuer]})

    async def _about_issuer(self, _):
        return web.json_response(
            {"issuer": f"{self.origin}/tenant", "token_endpoint": self.token_url}
        )

    async def _refresh(self, http):
        form = dict(await http.post())
        self.refreshes.append(form | {"login": http.headers.get("authorization")})
        await self.may_rotate.wait()
        if self.token_failure:
            return web.json_response(self.token_failure[1], status=self.token_failure[0])
        user = (old := form["refresh_token"]).partition(".")[0]
        self.times_sent[old].append(time.monotonic())
        if old in self._used:
            self.reused.append(old)
            self.revoke(user)
        if old not in self._unused or form["grant_type"] != "refresh_token":
            return web.json_response(
                {"error": "invalid_grant", "error_description": old}, status=400
            )
        self._used.add(old)
        self.revoke(user)
        new = {"access_token": self.token(user), "refresh_token": self._refresh_token(user)}
        await self.may_answer.wait()
        return web.json_response(new | {"token_type": "Bearer", "expires_in": self.expires_in})


@asynccontextmanager
async def serving_calendar():
    calendar, app = Calendar(), web.Application()
    app.router.add_post("/mcp", calendar._mcp)
    app.router.add_post("/tenant/token", calendar._refresh)
    app.router.add_get("/tenant/.well-known/openid-configuration", calendar._about_issuer)
    app.router.add_get(
        "/{path:about|.well-known/oauth-protected-resource.*}", calendar._about_resource
    )
    await (runner := web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    calendar.origin = f"http://127.0.0.1:{runner.addresses[0][1]}"
    calendar.url, calendar.issuer = f"{calendar.origin}/mcp", f"{calendar.origin}/tenant"
    calendar.token_url = f"{calendar.issuer}/token"
    try:
        yield calendar
    finally:
        await runner.cleanup()


def config_for(calendar, **settings):
    mail = {"function": "support.mail:mail", "credential": "user"}
    server = {"url": calendar.url, "credential": "user", "display_name": "your calendar"}
    return {"mcp": {"calendar": merged(server, settings)}, "tools": {"mail": mail}}


def calling(name, **arguments):
    """A model that makes this call, and then repeats its result."""

    def respond(request):
        last = next(m for m in reversed(request.messages) if m.role == "tool" or m.text == "go")
        return last.text if last.role == "tool" else Reply(calls=[Call(name, arguments)])

    return respond
