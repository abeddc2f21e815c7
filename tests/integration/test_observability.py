"""Traces, metrics and logs of real processes, and the commands that explain a deployment."""

import asyncio
import json
import re

import aiohttp
import yaml
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.calendar_server import config_for
from support.deployment import TESTS
from support.jobs import noted
from support.receiver import SECRET, Receiver
from support.waiting import until
from turngate.client import pb
from turngate.devstack.stack import free_port
from turngate.dispatch.connection import register
from turngate.testing import Call, Gate, Reply, Tokens

INFRA = TESTS.parent / "infra"
TRACE = "0af7651916cd43dd8448eb211c80319c"


async def get(process, path):
    async with (
        aiohttp.ClientSession() as http,
        http.get(f"http://127.0.0.1:{process.ops_port}{path}") as response,
    ):
        return await response.text()


async def test_one_trace_runs_from_the_caller_to_the_tool_without_content(deploy):
    spans, exported = [], set()

    async def collect(request):
        exported.add(request.match_info["signal"])
        if request.match_info["signal"] == "traces":
            batch = ExportTraceServiceRequest.FromString(await request.read())
            spans.extend(
                s for r in batch.resource_spans for scope in r.scope_spans for s in scope.spans
            )
        return web.Response()

    collector = web.Application()
    collector.add_routes([web.post("/v1/{signal}", collect)])
    await (runner := web.AppRunner(collector, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    app = await deploy(worker=False)
    endpoint = {"TURNGATE_OTLP_ENDPOINT": f"http://127.0.0.1:{runner.addresses[0][1]}"}
    api, worker = await asyncio.gather(
        app.spawn("api", **endpoint), app.spawn("worker", **endpoint)
    )
    app.sim.script(Reply("private", [Call("explode")], usage=Tokens(12, 3)), "private")
    session = await app.session("explode")
    started = await app.connect(app.client.key, api.address).turns.StartTurn(
        pb.StartTurnRequest(session_id=session.id, input=[{"text": "private"}]),
        metadata=[
            ("authorization", f"Bearer {app.client.key}"),
            ("traceparent", f"00-{TRACE}-b7ad6b7169203331-01"),
        ],
    )
    await app.closed(started.turn)
    app.sim.script("private")
    over_http = {"traceparent": f"00-{TRACE[::-1]}-b7ad6b7169203331-01"}
    await app.http(url=api.http_url).refusal("private", over_http)
    await asyncio.gather(*(asyncio.to_thread(process.stop) for process in (api, worker)))
    await runner.cleanup()
    of_response = {span.name for span in spans if span.trace_id.hex() == TRACE[::-1]}
    assert {"POST /v1/responses", "chat sim"} <= of_response
    ours = {span.span_id: span for span in spans if span.trace_id.hex() == TRACE}

    def lineage(span):
        return (
            [*lineage(ours[span.parent_span_id]), span.name]
            if span.parent_span_id in ours
            else [span.name]
        )

    for name in ("admission", "chat sim", "execute_tool explode"):
        path = lineage(next(span for span in ours.values() if span.name == name))
        assert (path[:2], path[-2]) == (
            ["turngate.v1.TurnService/StartTurn", "StartWorkflow:Turn"],
            "attempt",
        )
    chat = {
        a.key: a.value
        for span in reversed(ours.values())
        if span.name == "chat sim"
        for a in span.attributes
    }
    assert (
        chat["gen_ai.usage.input_tokens"].int_value,
        chat["gen_ai.request.model"].string_value,
    ) == (12, "sim")
    assert ("private" not in str(spans), exported) == (True, {"traces", "metrics"})
    [line] = [
        record
        for record in map(json.loads, worker.log.read_text().splitlines())
        if "tool" in record
    ]
    assert (line["trace_id"], line["turn"], line["generation"]) == (TRACE, started.turn.id, 1)


async def test_every_metric_that_the_dashboard_and_alerts_name_is_emitted(
    deploy, calendar, monkeypatch
):
    monkeypatch.setenv("SINK_SECRET", SECRET)
    async with Receiver() as receiver:
        app = await deploy(
            worker=False,
            turns={"attempt_timeout_seconds": 3},
            sinks={"s": receiver.sink()},
            mcp=config_for(calendar)["mcp"],
            tools={"render": {"function": "support.jobs:start"}},
        )
        api, doomed = await asyncio.gather(app.spawn("api"), app.spawn("worker"))
        long = Reply(
            calls=[Call("long_output", {"lines": 300})], usage=Tokens(1500, 5, cache_read=5)
        )
        app.sim.script(
            Reply("lost", gate=(gate := Gate())),
            long,
            long,
            Reply("Late words", gate=(late := Gate(1))),
        )
        app.sim.respond = lambda request: "Short."
        client = app.connect(app.client.key, api.address)
        session = await client.create_session(tools=["long_output"])
        run = await session.start("go")
        await gate.reached()
        await app.kill(doomed)
        worker = await app.spawn("worker")
        await late.reached()
        # Superseded without a notification, the attempt learns of it from the fence.
        await app.call("CompactSession", session_id=session.id)
        await app.sql("UPDATE turns SET generation = generation + 1")
        late.open()
        await run.result()
        tight = await app.new_account("tight", 1)
        await app.waiting(
            await (await tight.create_session()).start("go"), pb.WAIT_REASON_BUDGET, tight
        )
        await client.put_credential("calendar", user="ada", oauth=calendar.oauth("ada", -1))
        planner = await client.create_session(tools=["calendar"])
        schedule = await client.create_schedule("@yearly", "go", session_id=planner.id, user="ada")
        await (await planner.attach((await client.trigger_schedule(schedule.id)).turn_id)).result()
        await client.delete_schedule(schedule.id)
        job = Call("render", {"folder": str(app.folder), "timeout": 0.1})
        app.sim.script(Reply(calls=[job]))
        await (await client.create_session(tools=["render"])).run("go")
        await until(lambda: "cancelled:" in noted(app.folder))
        await app.sql(
            """INSERT INTO erasures (account_id, user_name, create_time, is_hidden, due_time)
               VALUES ('acme', 'bob', now() - interval '3 hours', false, now() + interval '1 hour')"""
        )

        async def overdue():
            gauges = r'^turngate_overdue_work_seconds{kind="(\w+)".*} (\S+)$'
            found = re.findall(gauges, await get(worker, "/metrics"), re.MULTILINE)
            return [kind for kind, seconds in found if float(seconds) > 7200]

        assert await until(overdue) == ["erasure"]
        rules = yaml.safe_load((INFRA / "alerts.yml").read_text())["groups"][0]["rules"]
        panels = json.loads((INFRA / "dashboard.json").read_text())["panels"]
        queries = " ".join(
            [*(rule["expr"] for rule in rules), *(t["expr"] for p in panels for t in p["targets"])]
        )
        scraped = await get(worker, "/metrics") + await get(api, "/metrics")
    emitted = set(re.findall(r"^turngate_\w+", scraped, re.MULTILINE))
    assert set(re.findall(r"turngate_\w+", queries)) - emitted == set()
    assert re.search(r"^turngate_tool_calls_total{.*result=.unknown", scraped, re.MULTILINE)
    assert not re.search("turn_0|ses_0|acme", scraped)
    runbook = (TESTS.parent / "docs" / "runbook.md").read_text()
    assert [rule["alert"] for rule in rules if f"## {rule['alert']}\n" not in runbook] == []
    _, timeline, _ = await app.cli("inspect", run.turn.workflow_id)
    for line in (
        "completed (answered)",
        "step 1: lost",
        "step 2: admitted",
        "refused a late write",
        "compacted on request",
    ):
        assert line in timeline
    _, shown, _ = await app.cli("inspect", run.turn.id, "--step", "3")
    assert shown.rstrip().endswith(app.sim.requests[2].last.text.rstrip())
    assert shown.count("\n--- ") == 1 + len(app.sim.requests[2].messages)


async def test_doctor_names_each_broken_dependency_and_its_fix(app):
    await register(app.node.temporal, app.name)
    closed = f"127.0.0.1:{free_port()}"
    broken = {
        "TURNGATE_DATABASE_URL": f"postgresql://nobody:hush@{closed}/none",
        "TURNGATE_TEMPORAL_ADDRESS": closed,
        "TURNGATE_S3_BUCKET": "no-such-bucket",
        "TURNGATE_ADMIN_KEY": "",
    }
    (status, well, _), (failing, report, errors) = await asyncio.gather(
        app.cli("doctor"), app.cli("doctor", **broken)
    )
    assert (status, failing, errors) == (0, 1, ""), well
    failures = [line for line in report.splitlines() if line.startswith("FAIL")]
    assert (len(failures), all("TURNGATE_" in line for line in failures), "hush" in report) == (
        4,
        True,
        False,
    )
