"""The chat's own backend. It holds the API key, and gives the page sessions and tokens.

The answers themselves go straight from Turngate to the browser.
"""

from pathlib import Path

import grpc
from aiohttp import web

from turngate.client import AsyncClient, TurngateError, pb

HERE = Path(__file__).parent
# A real product takes this from its own login.
USER = "demo"
TOKEN_SECONDS = 900


def make_app(client: AsyncClient, turngate_url: str, agent_name: str) -> web.Application:
    async def own_session(request):
        session = client.session(request.match_info["id"])
        if (await session.get()).user != USER:
            raise web.HTTPNotFound(text="There is no such conversation.")
        return session

    async def list_chats(_):
        sessions = await client.list_sessions(user=USER, order_by="update_time", limit=100)
        return web.json_response(
            [
                {"id": each.id, "title": each.title, "isBranch": bool(each.forked_from_session_id)}
                for each in sessions
                if each.last_sequence
            ]
        )

    async def create_chat(_):
        session = await client.create_session(agent_name=agent_name, user=USER, generate_title=True)
        return web.json_response({"id": session.id})

    async def create_token(request):
        session = await own_session(request)
        token = await session.create_token(ttl_seconds=TOKEN_SECONDS, may_approve=True)
        return web.json_response({"token": token, "seconds": TOKEN_SECONDS})

    async def fork_chat(request):
        """Run a turn again in a new session, with other text if the page gives any."""
        session, asked = await own_session(request), await request.json()
        turn_id = asked["turnId"]
        if "text" not in asked:
            return web.json_response({"id": (await session.regenerate(turn_id)).session.id})
        said = [item.user_message for item in await session.history() if item.turn_id == turn_id]
        files = [part for each in said for part in each.input if part.HasField("artifact")]
        run = await session.edit(turn_id, [*files, pb.Part(text=asked["text"])])
        return web.json_response({"id": run.session.id})

    async def delete_chat(request):
        await (await own_session(request)).delete()
        return web.json_response({})

    async def settings(_):
        return web.json_response({"turngateUrl": turngate_url})

    async def page(_):
        policy = f"default-src 'self'; connect-src 'self' {turngate_url}; img-src * data:"
        return web.FileResponse(HERE / "index.html", headers={"content-security-policy": policy})

    app = web.Application(middlewares=[only_from_the_page, with_plain_errors])
    app.add_routes(
        [
            web.get("/", page),
            web.static("/dist", HERE / "dist"),
            web.get("/api/settings", settings),
            web.get("/api/chats", list_chats),
            web.post("/api/chats", create_chat),
            web.post("/api/chats/{id}/token", create_token),
            web.post("/api/chats/{id}/fork", fork_chat),
            web.delete("/api/chats/{id}", delete_chat),
        ]
    )
    return app


@web.middleware
async def only_from_the_page(request, handler):
    """With no login, this is what keeps other sites in the same browser out."""
    is_local = request.url.host in ("127.0.0.1", "localhost")
    if not is_local or request.headers.get("origin") not in (None, f"http://{request.host}"):
        raise web.HTTPForbidden(text="This backend serves only its own page.")
    return await handler(request)


@web.middleware
async def with_plain_errors(request, handler):
    try:
        return await handler(request)
    except TurngateError as error:
        is_missing = error.code is grpc.StatusCode.NOT_FOUND
        return web.Response(status=404 if is_missing else 400, text=str(error))
