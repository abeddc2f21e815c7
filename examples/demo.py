"""`make demo`: the whole product in about a minute, on real Postgres, Temporal and S3."""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from turngate.cli.terminal import Printer, status, tokens
from turngate.client import AsyncClient, TurngateError, pb
from turngate.contracts.errors import SetupError
from turngate.contracts.money import dollars
from turngate.contracts.proxies import loopback_exemption
from turngate.devstack.processes import Process
from turngate.isolation.programs import programs
from turngate.testing import Call, DevServer, Reply, Simulator

TOOLS = """
[tools.demo_forecast]
function = "demo_tools:forecast"

[tools.demo_screenshot]
function = "demo_tools:screenshot"

[sandboxes.demo_sandbox]
"""
LONG_ANSWER = (
    "Pack a light coat and an umbrella. The morning will be wet, the afternoon clears from the "
    "west, and by evening it is mild enough to walk along the river."
)
SLOW_COMMAND = "echo umbrella >> list.txt; sleep 3; cat list.txt"
printer = Printer()


def heading(text):
    printer.remark(f"\n== {text}", "bold")


def simulated(request):
    if request.instructions.startswith("Summarise"):
        return "The user asked about Lisbon, where it is 14 C with rain."
    if "weather" in request.last.text and request.last.role == "user":
        calls = [Call("demo_forecast", {"city": "Lisbon"}), Call("demo_screenshot")]
        return Reply("Let me check. ", calls, delay=0.05)
    if SLOW_COMMAND in request.last.text:
        return Reply(calls=[Call("shell", {"command": SLOW_COMMAND})])
    if request.last.text.startswith("umbrella"):
        return f"The list says: {request.last.text}"
    if request.messages[-1].role == "tool" or request.last.images:
        return Reply("It is 14 C and raining in Lisbon.", delay=0.05)
    return Reply(LONG_ANSWER if "pack" in request.last.text else "Enjoy the trip!", delay=0.08)


async def follow(run, until=lambda update: False):
    async for update in run:
        printer.show(update)
        if until(update):
            return
    printer.summary(run.turn)
    if run.turn.state != pb.TURN_STATE_COMPLETED:
        raise SetupError(f"the turn {status(run.turn)}")


async def tour(server, new_worker, model):
    async with AsyncClient(server.address, server.admin_key) as admin:

        async def grant(micros):
            request = pb.GrantCreditRequest(account_id="demo", amount_micros=micros)
            await admin.call(admin.admin.GrantCredit, request)

        await admin.call(admin.admin.CreateAccount, pb.CreateAccountRequest(account_id="demo"))
        await grant(1_000_000)
        key = await admin.call(admin.admin.CreateApiKey, pb.CreateApiKeyRequest(account_id="demo"))
        async with AsyncClient(server.address, key.secret) as client:
            session = await client.create_session(
                model=model, tools=["demo_forecast", "demo_screenshot"]
            )
            worker = await new_worker()
            await call_tools(client, session)
            worker = await lose_a_worker(session, worker, new_worker)
            await lose_a_command(client, model, worker, new_worker)
            await compact(client, session)
            await run_out_of_budget(admin, session, grant)
        await print_the_bill(admin)


async def call_tools(client, session):
    heading("A turn with tool calls and a screenshot")
    await follow(await session.start("What is the weather in Lisbon? Take a screenshot too."))
    for item in await session.history():
        for part in item.tool_result.result.content:
            if part.artifact.media_type.startswith("image/"):
                request = pb.GetArtifactRequest(artifact_id=part.artifact.id)
                url = (await client.call(client.turns.GetArtifact, request)).url
                with urllib.request.urlopen(url) as response:
                    printer.remark(
                        f"Fetched the screenshot back from S3: {len(response.read())} bytes"
                    )


async def lose_a_worker(session, worker, new_worker):
    heading("The worker is killed in mid-answer, and another finishes the turn")
    run = await session.start("What should I pack? Answer in a few sentences.")
    await follow(run, until=lambda update: len(update.text) > 30)
    worker.stop(signal.SIGKILL)
    printer.remark("[kill -9. Another worker sees that its lock in Postgres is free.]", "red")
    worker = await new_worker()
    await follow(run)
    return worker


async def lose_a_command(client, model, worker, new_worker):
    heading("The worker is killed in mid-command, and the command still takes effect once")
    session = await client.create_session(model=model, tools=["demo_sandbox"])
    run = await session.start(f"Run exactly this, once, and tell me what it prints: {SLOW_COMMAND}")
    await follow(run, until=lambda update: update.event.HasField("tool_called"))
    await asyncio.sleep(1)
    worker.stop(signal.SIGKILL)
    printer.remark("[kill -9, after the line was added and before the command ended]", "red")
    await new_worker()
    await follow(run)
    with urllib.request.urlopen((await client.get_file(session.id, "list.txt")).url) as response:
        printer.remark(f"list.txt, fetched from S3: {response.read().decode()!r}")


async def compact(client, session):
    heading("The context is compacted")
    asked = await client.call(
        client.turns.CompactSession, pb.CompactSessionRequest(session_id=session.id)
    )
    await follow(await session.attach(asked.turn.id))


async def run_out_of_budget(admin, session, grant):
    heading("The budget runs out, and the turn waits until it is topped up")
    account = (
        await admin.call(admin.billing.GetAccount, pb.GetAccountRequest(account_id="demo"))
    ).account
    drain = pb.AdjustBalanceRequest(
        account_id="demo", amount_micros=1 - account.balance_micros, reason="the demo"
    )
    await admin.call(admin.admin.AdjustBalance, drain)
    run = await session.start("Thank you!")
    await follow(
        run, until=lambda update: update.event.turn_changed.wait_reason == pb.WAIT_REASON_BUDGET
    )
    printer.remark("[granting $1]", "green")
    await grant(1_000_000)
    await follow(run)


async def print_the_bill(admin):
    heading("The bill, from the billing feed")
    request = pb.ListBillingEventsRequest(account_id="demo", page_size=500)
    for event in (await admin.call(admin.billing.ListBillingEvents, request)).events:
        kind, used = event.WhichOneof("kind"), event.usage_recorded
        amount = getattr(getattr(event, kind), "amount_micros", -used.charged_micros)
        money = f"{dollars(amount):>11}{dollars(event.balance_after_micros):>11}"
        about = f"{used.purpose} {used.outcome}, {tokens(used.usage)}" if used.purpose else ""
        print(f"{event.account_sequence:2}  {kind:17}{money}  {about}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="")
    parser.add_argument("--config", type=Path)
    options = parser.parse_args()
    programs()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="turngate-demo-")))
        config, paths = folder / "turngate.toml", [Path(__file__).resolve().parent]
        if options.config:
            # Beside the original, so that its relative paths still hold.
            copy = stack.enter_context(tempfile.NamedTemporaryFile(dir=options.config.parent))
            config = Path(copy.name).resolve()
            config.write_text(options.config.read_text(encoding="utf-8-sig") + TOOLS)
        elif options.model:
            config.write_text(TOOLS)
        else:
            printer.remark(
                "The model is simulated. For a real one: make demo MODEL=... CONFIG=...", "yellow"
            )
            simulator = stack.enter_context(Simulator())
            simulator.respond = simulated
            config.write_text(simulator.config() + TOOLS)
        environ = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("TURNGATE_") or name == "TURNGATE_CACHE_DIR"
        }
        environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [*map(str, paths), environ.get("PYTHONPATH")])
        )
        printer.remark("Starting Postgres, Temporal, S3 and the API...")
        server = stack.enter_context(
            DevServer(folder / "data", config, "--no-worker", environ=environ)
        )
        os.environ["TURNGATE_TEMPORAL_UI"] = server.env["TURNGATE_TEMPORAL_UI"]
        os.environ.update(loopback_exemption())

        async def new_worker():
            log = Path(tempfile.mkstemp(".log", "worker-", folder)[1])
            command = [sys.executable, "-m", "turngate", "worker"]
            worker = Process(
                "a worker", command, log, lambda: '"ready"' in log.read_text(), environ | server.env
            )
            stack.callback(worker.stop)
            await asyncio.to_thread(worker.start)
            return worker

        asyncio.run(tour(server, new_worker, options.model))


if __name__ == "__main__":
    try:
        main()
    except (SetupError, TurngateError, OSError) as error:
        sys.exit(f"demo: {error}")
