"""Configuration for the test MCP server."""

import asyncio
import sys

from turngate.devstack.stack import answers, free_port

from .deployment import TESTS, clean_environ
from .forking import Forked

MODULE = "support.mcp_server"
COMMAND = [sys.executable, "-m", MODULE]


def stdio_server(**settings):
    return {"command": COMMAND, "env": {"PYTHONPATH": str(TESTS)}, **settings}


async def http_server(app, **settings):
    """Starts one, which stops with the deployment."""
    port = free_port()
    process = Forked(
        "MCP server",
        [MODULE, str(port)],
        app.folder / "mcp.log",
        lambda: answers(port, "/", (404,)),
        env=clean_environ(),
        options={"cwd": app.folder},
    )
    app.processes.append(process)
    await asyncio.to_thread(process.start)
    return {"url": f"http://127.0.0.1:{port}/mcp", **settings}
