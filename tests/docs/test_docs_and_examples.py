"""What the manual and `examples/` show really runs."""

import csv
import re
import shutil
import sys
import tomllib
from pathlib import Path
from urllib.parse import parse_qs

import pytest
from aiohttp import web

from support.deployment import TESTS, clean_environ, model
from support.manual import PAGES, ROOT, anchors, blocks, output_of
from support.mcp import stdio_server
from support.waiting import until
from turngate.client import pb
from turngate.contracts.config import Config, load_config
from turngate.contracts.errors import FailureCode
from turngate.devstack.processes import Process
from turngate.isolation.programs import programs
from turngate.providers.catalog import Catalog
from turngate.testing import Call, Reply, Tokens

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python")], ids=lambda page: page.name
)
async def test_the_manuals_python_runs(deploy, page):
    app = await deploy(sandboxes={"workbench": {}} if page.name == "sandbox.md" else None)

    def respond(request):
        if request.last.text.startswith("Remember"):
            return Reply(calls=[Call("memory_write", {"name": "drink", "text": "tea"})])
        if request.last.role == "user" and "total.txt" in request.last.text:
            return Reply(calls=[Call("shell", {"command": "echo 720 > total.txt"})])
        return '{"name": "Oslo"}' if "JSON" in request.instructions else "Fine."

    app.sim.respond = respond
    await app.run()
    code = "\n".join(blocks(page, "python")).replace("YOUR_TURNGATE_KEY", app.client.key)
    code = code.replace("http://127.0.0.1:7480", app.http_url)
    env = app.environ(TURNGATE_HTTP_URL=app.http_url)
    await output_of(sys.executable, "-c", code, env=env, cwd=app.folder)


async def test_the_manuals_commands_run(deploy):
    search = {"function": "support.tools:lookup"}
    app = await deploy(models={"sonnet": model()}, tools={"search": search})
    billing = "".join(
        block
        for name in ("billing", "access", "budgets")
        for block in blocks(ROOT / f"docs/{name}.md", "sh")
    )
    [grpcurl] = blocks(ROOT / "docs/backend.md", "sh")
    env = app.environ()
    env["PATH"] = f"{Path(sys.executable).parent}:{programs(['grpcurl ==1.9.3'])}:{env['PATH']}"
    shown = await output_of("sh", "-ec", billing + grpcurl, env=env, cwd=app.folder)
    assert '"name": "sim"' in shown and re.search(r"closing balance +0 +\$75\.0", shown)

    # The Pro plan is what the page says it is.
    client = app.connect((await app.as_admin("CreateApiKey", account_id="cus_123")).secret)
    session = await client.create_session(model="sonnet", tools=["search"])
    app.sim.script(
        Reply(calls=[Call("search", {"key": "a"})], usage=Tokens(1000)),
        Reply("Found.", usage=Tokens(1, 100_000)),
    )
    await session.run("go", user="bob")
    assert [record.charged_micros for record in await app.usage()] == [4000, 10_000, 1_986_000]
    turn = await (await session.start("more", user="bob", fail_if_over_budget=True)).wait()
    assert turn.failure.shortfall.period == pb.LIMIT_PERIOD_DAY


async def test_the_manuals_test_passes_with_the_shipped_fixtures(tmp_path):
    (tmp_path / "test_mine.py").write_text(*blocks(ROOT / "docs/testing.md", "py"))
    assert "1 passed" in await output_of(
        sys.executable, "-m", "pytest", "-q", env=clean_environ(), cwd=tmp_path
    )


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_configurations_and_failure_codes_are_right(tmp_path, monkeypatch):
    (tmp_path / "chat_template.jinja").write_text(
        "{{ messages | map(attribute='content') | join }}"
    )
    monkeypatch.chdir(tmp_path)
    for page in PAGES:
        for text in blocks(page, "toml"):
            Catalog(Config.model_validate(tomllib.loads(text)))
    for path in [*EXAMPLES.glob("*/turngate.toml"), ROOT / "infra" / "turngate.toml"]:
        Catalog(load_config(path))
    listed = re.findall(
        r"^\| `([a-z_]+)` \| (Yes|No) ",
        (ROOT / "docs/reference/errors.md").read_text(),
        re.MULTILINE,
    )
    assert dict(listed) == {code.value: "Yes" if code.retryable else "No" for code in FailureCode}


async def test_the_demo_runs(tmp_path):
    shown = await output_of(
        "sh",
        "-c",
        f"'{sys.executable}' '{EXAMPLES}/demo.py' 2>&1",
        env=clean_environ(),
        cwd=tmp_path,
    )
    for expected in (
        "is simulated",
        "back from S3",
        "void (attempt_lost)",
        "fetched from S3: 'umbrella\\n'",
        "compacted on request",
        "waiting on budget",
        "step lost",
    ):
        assert expected in shown


async def test_the_support_agent_tracks_with_a_credential_and_refunds_after_approval(
    deploy, monkeypatch
):
    monkeypatch.syspath_prepend(folder := EXAMPLES / "support_agent")
    app = await deploy(tools=tomllib.loads((folder / "turngate.toml").read_text())["tools"])
    calls = [
        Call("order_status", {"order_id": "A-1001"}),
        Call("track_parcel", {"parcel_id": "P-77"}),
        Call("refund", {"order_id": "A-1001", "cents": 4900}),
    ]
    app.sim.script(*(Reply(calls=[call]) for call in calls))
    command = [sys.executable, folder / "orders.py"]
    app.processes.append(
        worker := Process("orders", command, app.folder / "log", env=app.environ())
    )
    worker.start()
    said = await output_of(
        sys.executable,
        folder / "agent.py",
        "Broken.",
        env=app.environ(),
        cwd=app.folder,
        stdin=b"demo-token\ny\n",
    )
    assert "Refunded 4900 cents under key call_" in said
    assert "with a dent" in app.sim.requests[2].last.text


async def test_the_analyst_turns_a_table_into_a_file(tmp_path):
    folder = EXAMPLES / "analyst"
    table = tmp_path / "Q4 'sales'.csv"
    table.write_text((folder / "sales.csv").read_text(), encoding="utf-8-sig", newline="\r\n")
    await output_of(sys.executable, folder / "analyst.py", table, env=clean_environ(), cwd=tmp_path)
    rows = csv.DictReader((tmp_path / "results" / "summary.csv").read_text().splitlines())
    sums = {row["field_name"]: row["sum"] for row in rows}
    assert (sums["units"], sums["revenue"], "month" in sums) == ("720", "28741.5", True)


async def test_the_browser_agent_saves_its_screenshots(deploy):
    """The tests' MCP server stands in for Playwright's, which needs a browser."""
    app = await deploy(mcp={"browser": stdio_server()})
    app.sim.script(Reply(calls=[Call("photo")]))
    await output_of(
        sys.executable,
        EXAMPLES / "browser/agent.py",
        "about:blank",
        env=app.environ(),
        cwd=app.folder,
    )
    assert (
        [path.read_bytes() for path in app.folder.glob("art_*.png")]
        == app.sim.requests[1].last.images
        != []
    )


async def test_the_stripe_consumer_sends_each_charge_and_survives_a_lost_cursor(deploy):
    app = await deploy(tools={"lookup": {"price": 0.01}})
    received, repeats = {}, []

    async def meter_event(request):
        form = {name: value for name, [value] in parse_qs(await request.text()).items()}
        if received.setdefault(form["identifier"], form) is form:
            return web.json_response({"object": "billing.meter_event"})
        repeats.append(form)
        error = {
            "type": "invalid_request_error",
            "message": "An event already exists with identifier",
        }
        return web.json_response({"error": error}, status=400)

    stripe = web.Application()
    stripe.add_routes([web.post("/v1/billing/meter_events", meter_event)])
    await (runner := web.AppRunner(stripe, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    env = app.environ(
        STRIPE_TOOL_EVENT_NAME="tools",
        STRIPE_API_KEY="sk_test",
        STRIPE_API_BASE=f"http://127.0.0.1:{runner.addresses[0][1]}",
    )
    cursor = app.folder / "stripe.cursor"
    consumer = Process(
        "consumer",
        [sys.executable, EXAMPLES / "stripe_meters.py", cursor],
        app.folder / "log",
        env=env,
    )
    app.processes.append(consumer)
    calling = Reply(calls=[Call("lookup", {"key": "a"})], usage=Tokens(8))
    for first, micros in (([], 7), ([calling], 9)):
        await app.run(*first, Reply("ok", usage=Tokens(micros)), tools=["lookup"])
        consumer.start()
        await until(cursor.exists)
        await app.kill(consumer)
        cursor.unlink()
    await runner.cleanup()
    charges = [event for event in await app.billing() if event.HasField("usage_recorded")]
    assert [(f["identifier"], f["timestamp"]) for f in received.values()] == [
        (e.id, str(e.time.seconds)) for e in charges
    ]
    assert {form["payload[stripe_customer_id]"] for form in received.values()} == {"acme"}
    assert [(form["event_name"], form["payload[value]"]) for form in received.values()] == [
        ("turngate_micros", "7"),
        ("turngate_micros", "8"),
        ("tools", "10000"),
        ("turngate_micros", "9"),
    ]
    assert repeats == list(received.values())[:1]


async def test_a_node_client_generated_from_the_protos_runs_a_turn(app, tmp_path):
    shutil.copytree(ROOT / "contracts/proto", tmp_path / "contracts/proto")
    shutil.copytree(
        EXAMPLES / "node",
        folder := tmp_path / "examples/node",
        ignore=shutil.ignore_patterns("node_modules"),
    )
    env = app.environ()
    env["PATH"] = f"{programs(['nodejs 22.*'])}:{env['PATH']}"
    script = (
        "npm install --silent --no-audit --no-fund && npm run --silent generate && node turn.js hi"
    )
    assert await output_of("sh", "-c", script, env=env, cwd=folder) == "You said: hi\n"


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_guide_names_exist(page):
    named = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / page).read_text())
    assert named
    assert [
        name for name in named if not any((home / name).exists() for home in (ROOT, TESTS))
    ] == []
