"""`make web`: the chat, with Postgres, Temporal, S3 and Turngate behind it, until Ctrl-C."""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from aiohttp import web
from backend import make_app
from web_model import simulated

from turngate.client import AsyncClient, TurngateError, pb
from turngate.contracts.errors import SetupError
from turngate.contracts.proxies import loopback_exemption
from turngate.devstack.stack import free_port
from turngate.isolation.programs import programs
from turngate.testing import DevServer, Simulator

HERE = Path(__file__).resolve().parent
TOOLS = """
[tools.forecast]
function = "web_tools:forecast"
display_name = "Weather forecast"

[tools.book_table]
function = "web_tools:book_table"
display_name = "Book a table"
policy = "ask"
"""


def agent(model):
    tools = [{"name": name} for name in ("forecast", "book_table", "ask_user")]
    instructions = "You help people plan trips. Answer in Markdown, and be brief."
    return pb.Agent(model=model, instructions=instructions, tools=tools)


async def serve(server, port, model):
    stopped = asyncio.Event()
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, stopped.set)
    async with AsyncClient(server.address, server.api_key) as client:
        await client.put_agent("guide", agent(model))
        runner = web.AppRunner(make_app(client, server.http_url, "guide"), shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"The chat is at http://127.0.0.1:{port}", flush=True)
        print(f"The Temporal UI is at {server.env['TURNGATE_TEMPORAL_UI']}", flush=True)
        await stopped.wait()
        await runner.cleanup()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="")
    parser.add_argument("--config", type=Path)
    options, port = parser.parse_args(), free_port(7490)
    origins = f'[http]\nallowed_origins = ["http://127.0.0.1:{port}", "http://localhost:{port}"]\n'
    programs()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="turngate-web-")))
        config, models = folder / "turngate.toml", ""
        if options.config:
            # Beside the original, so that its relative paths still hold.
            copy = stack.enter_context(tempfile.NamedTemporaryFile(dir=options.config.parent))
            config, models = (
                Path(copy.name).resolve(),
                options.config.read_text(encoding="utf-8-sig"),
            )
        elif not options.model:
            print("The model is simulated. For a real one: make web MODEL=... CONFIG=...")
            simulator = stack.enter_context(Simulator())
            simulator.respond, models = simulated, simulator.config()
        config.write_text(f"{models}\n{TOOLS}\n{origins}", encoding="utf-8")
        os.environ.update(loopback_exemption())
        environ = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("TURNGATE_") or name == "TURNGATE_CACHE_DIR"
        }
        environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(HERE), environ.get("PYTHONPATH")])
        )
        print("Starting Postgres, Temporal, S3 and Turngate...", flush=True)
        server = stack.enter_context(DevServer(folder / "data", config, environ=environ))
        asyncio.run(serve(server, port, options.model))


if __name__ == "__main__":
    try:
        main()
    except (SetupError, TurngateError, OSError) as error:
        sys.exit(f"web: {error}")
