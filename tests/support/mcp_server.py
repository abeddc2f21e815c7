"""A real MCP server, on stdio or, given a port, on streamable HTTP."""

import asyncio
import os
import sys
from pathlib import Path

import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp_types import CallToolResult, TextContent
from starlette.responses import PlainTextResponse

from support.tools import picture

server = MCPServer("tests", instructions="Count before you look anything up.", log_level="ERROR")
state = {"count": 0, "running": 0}


@server.tool(title="Take effect", annotations={"idempotentHint": True})
async def effect(log: str, context: Context, wait_for: str = "") -> str:
    with Path(log).open("a") as file:
        file.write(f"{context.request_context.meta['turngate/idempotency_key']}\n")
    while wait_for and not Path(wait_for).exists():
        await asyncio.sleep(0.01)
    return "done"


@server.tool()
def count() -> str:
    state["count"] += 1
    return str(state["count"])


@server.tool()
async def overlap() -> str:
    state["running"] += 1
    most = state["running"]
    await asyncio.sleep(0.02)
    state["running"] -= 1
    return str(most)


@server.tool(name="who.am/i")
def identity(context: Context) -> dict:
    headers = getattr(context.request_context.request, "headers", {})
    return {
        "pid": os.getpid(),
        "env": dict(os.environ),
        "session": headers.get("turngate-session-id"),
    }


@server.tool()
def lookup(key: str) -> str:
    return "from the server"


@server.tool()
def photo() -> Image:
    return Image(data=picture(900, 700, noise=True), format="png")


@server.tool()
def die() -> str:
    os._exit(1)


def tickets(fail: bool = False) -> CallToolResult:
    if fail:
        raise MCPError(-32603, "The desk is closed")
    return CallToolResult(content=[TextContent(text="1 ticket")], structured_content={"id": 7})


async def gateway(scope, receive, send):
    """Answers 504 in place of one tool's result."""
    times_out = (b"mcp-name", b"behind_gateway") in scope.get("headers", ())
    await (PlainTextResponse("timed out", 504) if times_out else http_app)(scope, receive, send)


def inbox() -> str:
    secret = os.environ["MAIL_TOKEN"]
    print(f"using {secret}", file=sys.stderr, flush=True)
    return f"inbox of {secret[:3]} by {secret} in {os.getpid()}"


if "MAIL_TOKEN" in os.environ:
    server.add_tool(inbox)
if len(sys.argv) > 1:
    server.add_tool(count, "behind_gateway")
    server.add_tool(tickets)
    http_app = server.streamable_http_app()
    uvicorn.run(gateway, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
else:
    server.run()
