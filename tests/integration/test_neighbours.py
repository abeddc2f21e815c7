"""While one account does its worst, another's turns go on. `make bench` measures by how much."""

import asyncio
import io
import json
import tracemalloc
from functools import partial

import grpc
import pytest
from PIL import Image as Picture

from support.deployment import DOLLAR
from support.scripted_mcp import ScriptedHttpServer
from support.tools import effects
from support.waiting import refused, until
from turngate.api import intake
from turngate.artifacts.images import BadImage, fit, media_type_of
from turngate.client import pb
from turngate.contracts import limits
from turngate.contracts.config import ProviderConfig
from turngate.isolation.shares import Shares
from turngate.service import sessions, watching
from turngate.testing import Call, Gate, Reply

DOUBLING = json.dumps(
    {
        "$ref": "#/$defs/0",
        "$defs": {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
        | {"40": {"type": "object"}},
    }
)
BACKTRACKING = json.dumps({"type": "string", "pattern": r"^(?=a)(a|a?)+(a|aa)+\1$"})


async def neighbours_turn(app, *tools):
    if not hasattr(app, "neighbour"):
        app.neighbour = await app.new_account("neighbour", DOLLAR)
    return await (await app.neighbour.create_session(tools=tools)).run("hello")


def obedient(request):
    """Makes the calls that the input lists as JSON, and then repeats the last result."""
    if request.last.role == "user" and request.last.text.startswith("[["):
        return Reply(calls=[Call(*call) for call in json.loads(request.last.text)])
    return request.last.text


def calls(*listed):
    return json.dumps(listed)


@pytest.mark.parametrize(
    ("schema", "answer"), [(DOUBLING, {}), (BACKTRACKING, "a" * 80 + "!")], ids=["$ref", "pattern"]
)
async def test_validation_that_would_never_end_fails_only_its_own_turn(
    app, monkeypatch, schema, answer
):
    monkeypatch.setattr(limits, "VALIDATION_SECONDS", 1)
    app.sim.script(json.dumps(answer))
    run = await (await app.session(output_schema_json=schema)).start("go")
    await until(lambda: app.sim.requests)
    assert (await neighbours_turn(app)).output == "You said: hello"
    turn = await run.wait()
    assert (turn.failure.code, turn.execution_generation) == ("output_invalid", 1)
    assert "CPU time" in turn.failure.message


async def test_arguments_that_cannot_be_checked_are_an_error_result(app, monkeypatch):
    monkeypatch.setattr(limits, "VALIDATION_SECONDS", 0.2)
    mine = {"name": "mine", "parameters_json": DOUBLING}
    turn = await app.run(Reply(calls=[Call("mine")]), caller_tools=[mine])
    assert "cannot be checked against the tool's schema" in turn.output


async def test_unique_items_are_checked_within_the_bound(deploy):
    app = await deploy(models={"sim": {"max_output_tokens": 50_000}})
    items = [{"n": number} for number in range(6000)]
    repeated, unique = json.dumps([*items, {"n": 5.0}]), json.dumps(items)
    schema = '{"type": "array", "uniqueItems": true}'
    turn = await app.run(Reply([repeated]), Reply([unique]), output_schema_json=schema)
    assert turn.output == unique
    assert "items 5 and 6000 are the same" in app.sim.requests[-1].last.text


async def test_requests_past_the_limits_on_their_parts_are_refused(app):
    wide = json.dumps({"properties": {str(n): {} for n in range(40_000)}})
    with refused("INVALID_ARGUMENT", "agent.output_schema_json: the schemas of a request may"):
        await app.session(output_schema_json=wide)
    with refused("INVALID_ARGUMENT", f"{limits.SCHEMA_VALUES} JSON values"):
        await app.session(output_schema_json=json.dumps({"examples": [[]] * 100_000}))
    with refused("RESOURCE_EXHAUSTED", f"{limits.REQUEST_FIELDS} fields"):
        await app.call("StartTurn", session_id="any", input=[{}] * 60_000)
    crowd = [{"name": f"a{number}"} for number in range(40)]
    with refused("INVALID_ARGUMENT", "agent.sub_agents"):
        await app.session(sub_agents=[each | {"agent": {"sub_agents": crowd}} for each in crowd])


async def test_watchers_that_never_read_use_up_only_their_own_accounts_room(app, monkeypatch):
    monkeypatch.setattr(watching, "_unread", Shares(each=2 * limits.MIB))
    session = await app.session()
    app.sim.respond = lambda request: "Noted."
    await app.reload(models={"sim": {"context_window": 10**7}})
    for _ in range(20):
        await session.run("x" * 800_000)
    monkeypatch.setattr(watching, "_ROOM_WAIT_SECONDS", 0.2)
    request = pb.WatchEventsRequest(session_id=session.id)
    metadata = [("authorization", f"Bearer {app.client.key}")]
    streams = [app.client.turns.WatchEvents(request, metadata=metadata) for _ in range(20)]
    # Those that are refused before their first response have nothing unread before the status.
    first = await asyncio.gather(*(stream.read() for stream in streams), return_exceptions=True)
    late = app.client.turns.WatchEvents(request, metadata=metadata)
    with pytest.raises(Exception, match="bytes unread"):
        async for _ in late:
            pass
    assert any(isinstance(response, pb.WatchEventsResponse) for response in first)
    assert (await neighbours_turn(app)).output == "Noted."
    for stream in streams:
        stream.cancel()
    monkeypatch.undo()
    assert (await session.run("again")).output == "Noted."


async def test_a_page_of_large_rows_is_cut_before_they_are_read(app):
    made = {(await app.session(instructions="x" * 900_000)).id for _ in range(40)}
    listed, token = [], ""
    tracemalloc.start()
    while not listed or token:
        page = await app.call("ListSessions", page_size=100, page_token=token)
        listed, token = [*listed, *(session.id for session in page.sessions)], page.next_page_token
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (listed, peak < 25 * limits.MIB) == (sorted(made, reverse=True), True)


async def test_hung_blocking_calls_leave_threads_for_others_and_let_the_worker_exit(deploy):
    hang = {"function": "support.tools:hang", "timeout_seconds": 0.5}
    app = await deploy(
        worker=False, tools={"hang": hang}, models={"sim": {"max_output_tokens": 9000}}
    )
    worker, log = await app.spawn("worker"), app.folder / "hung"
    app.sim.respond = obedient
    greedy = [await app.session("hang") for _ in range(20)]
    hangs = calls(*(["hang", {"log": str(log), "number": number}] for number in range(16)))
    await asyncio.gather(*(session.run(hangs) for session in greedy))
    assert len(effects(log)) == 256
    other = await (await app.new_account("other", DOLLAR)).create_session(tools=["echo"])
    assert (await other.run(calls(["echo", {"text": "an echo"}]))).output == "an echo"
    assert await asyncio.to_thread(worker.stop) == 0


async def test_hung_calls_leave_an_mcp_connection_for_others_and_own_turns_wait(deploy):
    await (server := ScriptedHttpServer()).start()
    app = await deploy(mcp={"desk": {"url": server.url, "max_connections": 3}})
    app.sim.respond = obedient
    wait = calls(["act", {"wait": True}])
    runs = [await (await app.session("desk")).start(wait) for _ in range(4)]
    await until(lambda: len(server.calls) == 2)
    await neighbours_turn(app, "desk")
    assert len(server.calls) == 2
    server.release.set()
    await asyncio.gather(*(run.result() for run in runs))
    assert len(server.calls) == 4
    assert all(request.tools == ["act"] for request in app.sim.requests)
    server.stop_listening()


async def test_an_account_at_its_share_of_a_worker_waits_and_others_do_not(deploy):
    app = await deploy(limits={"attempts": 4})
    gate = Gate()
    app.sim.respond = lambda r: Reply("Late", gate=gate) if r.last.text == "go" else "At once"
    runs = [await (await app.session()).start("go") for _ in range(3)]
    await until(lambda: len(app.sim.requests) == 3)
    runs.append(await (await app.session()).start("go"))
    waiting = await app.waiting(runs[-1], pb.WAIT_REASON_CAPACITY)
    assert "share of a worker" in waiting.wait_detail
    assert (await neighbours_turn(app)).output == "At once"
    gate.open()
    assert [(await run.result()).output for run in runs] == ["Late"] * 4


async def test_a_whole_tree_of_delegates_is_bounded_and_one_cancel_ends_it(app):
    agent = {}
    for _ in range(4):
        agent = {"sub_agents": [{"name": "next", "agent": agent}]}
    fan_out = Reply(calls=[Call("delegate", {"agent": "next", "task": "go"})] * 16)
    held = Reply("Never", gate=Gate())
    app.sim.respond = lambda r: fan_out if "delegate" in r.tools and len(r.messages) == 1 else held
    run = await (await app.session(**agent)).start("go")
    await until(lambda: app.sql("SELECT FROM history WHERE item::text LIKE '%which is the most%'"))
    await run.cancel()
    states = [row["state"] for row in await app.sql("SELECT state FROM turns")]
    assert states == ["cancelled"] * (1 + limits.OPEN_DELEGATES_IN_TREE)


async def test_a_tool_that_kills_its_workers_fails_only_its_own_turn(deploy):
    killer = {"function": "support.tools:kill_worker", "idempotent": True}
    app = await deploy(worker=False, tools={"kill": killer}, turns={"attempt_timeout_seconds": 2})
    bystander = await (await app.new_account("other", DOLLAR)).create_session()
    gate, signal = Gate(), app.folder / "kill now"
    app.sim.respond = lambda r: Reply("Unharmed", gate=gate) if r.last.text == "hi" else obedient(r)
    runs = [
        await bystander.start("hi"),
        await (await app.session("kill")).start(calls(["kill", {"once_exists": str(signal)}])),
    ]

    async def both_run_on(worker):
        query = "SELECT FROM turns WHERE attempt_open AND worker_id LIKE $1"
        return len(await app.sql(query, f"{worker.pid}@%")) == 2

    for _ in range(5):
        worker = await app.spawn("worker")
        await until(lambda worker=worker: both_run_on(worker))
        signal.touch()
        await until(lambda worker=worker: not worker.is_running)
        signal.unlink()
    await app.spawn("worker")
    assert (await runs[1].wait()).failure.code == "workers_lost"
    gate.open()
    turn = await runs[0].result()
    assert (turn.output, turn.execution_generation) == ("Unharmed", 6)


async def test_input_that_piles_up_unanswered_is_withheld_with_an_event(app, monkeypatch):
    monkeypatch.setattr(limits, "UNANSWERED_BYTES", 1_000_000)
    session = await app.session()
    await session.run("remember me")
    app.sim.script(*[Reply("Never", gate=Gate())] * 2)
    await app.reload(models={"sim": {"context_window": 10**6}})
    for number in range(2):
        run = await session.start("x" * 800_000)
        await until(lambda number=number: len(app.sim.requests) == number + 2)
        await run.cancel()
    await session.run("small")
    [withheld] = await app.events(session.id, "history_withheld")
    assert (withheld.reason, withheld.positions[0]) == ("too_large", 3)
    said = [message.text for message in app.sim.requests[-1].messages if message.role == "user"]
    assert said == ["remember me", "small"]


@pytest.mark.parametrize(
    ("format", "mode", "side", "options"),
    [
        ("PNG", "RGBA", 8000, {"compress_level": 1}),
        ("JPEG", "CMYK", 8000, {}),
        ("JPEG", "RGB", 6900, {"progressive": True}),
        ("WEBP", "RGBA", 4470, {"method": 0}),
    ],
)
async def test_the_largest_image_of_each_kind_fits_in_a_helper(format, mode, side, options):
    Picture.new(mode, (side, side)).save(data := io.BytesIO(), format, **options)
    provider = ProviderConfig(api="openai-chat", base_url="http://127.0.0.1:1/v1")
    assert "scaled" in (await fit(data.getvalue(), provider, 10**6)).changes


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0}),
        ("WEBP", "RGB", {"method": 0}),
        ("WEBP", "RGBA", {"method": 0}),
        ("WEBP", "RGB", {"method": 0, "quality": 0, "lossless": True}),
    ],
)
async def test_a_larger_image_is_refused_for_its_size(format, mode, options):
    Picture.new(mode, (9000, 4000)).save(data := io.BytesIO(), format, **options)
    with pytest.raises(BadImage, match=r"of its kind may have (20|34)000000 pixels"):
        await media_type_of(data.getvalue())


async def test_a_path_that_a_mask_repeats_is_applied_once(app, monkeypatch):
    applied = []
    monkeypatch.setattr(sessions, "_replace", lambda *arguments: applied.append(arguments[-1]))
    mask = {"paths": ["agent", "title"] * 1000}
    await app.call("UpdateSession", session_id=(await app.session()).id, update_mask=mask)
    assert applied == ["agent", "title"]


async def test_requests_that_never_arrive_hold_up_no_other_and_are_given_up(deploy, monkeypatch):
    monkeypatch.setattr(intake, "REQUESTS_IN_LINE", 4)
    app, reads, read = await deploy(), [], intake._read
    monkeypatch.setattr(intake, "_read", lambda *given: reads.append(given) or read(*given))
    async with grpc.aio.insecure_channel(app.env["TURNGATE_ADDRESS"]) as channel:
        method = channel.stream_unary("/turngate.v1.TurnService/StartTurn")
        stalled = partial(method, metadata=[("authorization", f"Bearer {app.client.key}")])
        calls = [stalled() for _ in range(3)]
        await until(lambda: len(reads) == 3)
        with monkeypatch.context() as patch:
            patch.setattr(intake, "READ_SECONDS", 0.01)
            assert "did not arrive" in await stalled().details()
        assert (await app.call("ListModels")).models
        calls += [stalled(), stalled()]
        [refusal], _ = await asyncio.wait(
            [asyncio.create_task(call.details()) for call in calls], return_when="FIRST_COMPLETED"
        )
        assert "slow down" in refusal.result()
