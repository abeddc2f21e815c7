"""What servers send, right and wrong: outcomes, content, listings and instructions."""

import asyncio
import base64
import json
import sys
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from support import scripted_mcp
from support.scripted_mcp import ACT, ScriptedHttpServer
from support.waiting import until
from turngate.client import pb
from turngate.contracts.config import McpConfig
from turngate.contracts.history import Text
from turngate.tools import File, Image, ToolContext, ToolError
from turngate.tools.mcp_content import read_answer
from turngate.tools.mcp_pool import McpPool, Server
from turngate.tools.tool import OutcomeUnknown, Unreachable
from turngate.tools.toolbox import Toolbox

CONTEXT = ToolContext("key", "acme", "session", "turn", "", "")
SSE = {"Content-Type": "text/event-stream"}


def text(words):
    return {"type": "text", "text": words}


def result(**members):
    return {"reply": {"result": members}}


def error(code, **more):
    return {"reply": {"error": {"code": code, "message": "No stock", **more}}}


DONE = result(content=[text("done")])


@pytest.fixture
async def connect(tmp_path, logs):
    pool = McpPool()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(pool.close)

        async def connect(transport="http", name="shop", rules=None, **about):
            http = ScriptedHttpServer(modern=transport == "modern", **about)
            if transport == "stdio":
                address = {"command": [sys.executable, scripted_mcp.__file__]}
            else:
                await http.start()
                stack.callback(http.stop_listening)
                address = {"url": http.url}
            server = Server("session", name, McpConfig(**address, **rules or {}), tmp_path)
            await stack.enter_async_context(pool.using(server))
            tools = await pool.tools(server)

            async def call(script):
                """The kind of outcome, and what the model is told."""
                try:
                    got = await tools[0].run(
                        SimpleNamespace(arguments=json.dumps(script)), CONTEXT, None
                    )
                except ToolError as failure:
                    return "error", str(failure)
                except OutcomeUnknown as failure:
                    return "unknown", str(failure)
                return "error" if got.is_error else "ok", "\n".join(p.text for p in got.content)

            return SimpleNamespace(call=call, tools=tools, http=http, pool=pool, server=server)

        yield connect


@pytest.mark.parametrize("transport", ["http", "modern", "stdio"])
async def test_whatever_the_server_answers_is_a_known_outcome(connect, transport):
    shop = await connect(transport)
    for code in (-32700, -32600, -32601, -32602, -32603, -32000, -32001, -32042, 408, 1):
        said = f'Server shop answered with error {code}: No stock {{"sku": 7}}'
        assert await shop.call(error(code, data={"sku": 7})) == ("error", said)
    assert await shop.call(result(content="bare")) == ("ok", "bare")
    assert await shop.call(result(structuredContent=[1])) == ("ok", "[1]")
    assert await shop.call(result(structuredContent={"a": None})) == ("ok", '{"a": null}')
    assert await shop.call(result(content=[text("no")], isError=True)) == ("error", "no")
    for unreadable in ({"reply": {"result": None}}, result(content=[text("HALF_AN_EMOJI")])):
        outcome, said = await shop.call(unreadable)
        assert (outcome, "answered, but its answer cannot be read" in said) == ("error", True)
    assert await shop.call(DONE) == ("ok", "done")


@pytest.mark.parametrize(
    ("script", "outcome", "words"),
    [
        *(
            ({"status": s, "body": "no"}, "error", f"not run this (HTTP {s}")
            for s in (400, 401, 403)
        ),
        ({"status": 429, "body": "", "headers": {"Retry-After": 7}}, "error", "Retry-After: 7"),
        ({"status": 404, "body": ""}, "error", "lost its session"),
        ({"status": 301, "headers": {"Location": "/secret"}}, "error", "(a redirect that was"),
        ({"status": 500, **error(-32603)}, "error", "No stock"),
        ({"status": 400, **error(-32602)}, "error", "No stock"),
        *(({"status": s, "body": "{}"}, "unknown", f"HTTP {s}") for s in (408, 500, 502, 503, 504)),
        ({"status": 504, **error(-32603)}, "unknown", "HTTP 504"),
        ({"status": 202, "body": ""}, "unknown", "202"),
        ({"body": "<html>", "headers": {"Content-Type": "text/html"}}, "unknown", "text/html"),
        ({"body": '{"jsonrpc": "2.0", "res'}, "unknown", "gave no result"),
        ({"headers": {"Content-Length": 9999}}, "unknown", "RemoteProtocolError"),
        ({"hang_up": True}, "unknown", "RemoteProtocolError"),
        ({"body": ": hello\n\n", "headers": SSE}, "unknown", "ended without a response"),
        ({"body": "data: REPLY\n\n", "headers": SSE, **error(-32000)}, "error", "No stock"),
        (
            {"body": "id: 1\nretry: 1\ndata:\n\n", "headers": SSE, "stop_listening": True},
            "unknown",
            "ConnectError",
        ),
    ],
)
async def test_a_refusal_is_known_and_a_lost_answer_is_not(connect, script, outcome, words):
    shop = await connect()
    got, said = await shop.call(script)
    assert (got, words in said, len(shop.http.calls)) == (outcome, True, 1), said


async def test_a_call_that_could_not_connect_did_not_run(connect):
    shop = await connect()
    shop.http.stop_listening()
    assert await shop.call(DONE) == ("error", "Server shop did not run this (ConnectError).")


async def test_a_server_that_refuses_us_is_unavailable_with_its_status(connect):
    shop = await connect()
    shop.http.status = 401
    with pytest.raises(Unreachable, match="HTTP 401 Unauthorized"):
        await shop.pool.tools(shop.server)


async def test_one_lost_call_does_not_take_another_with_it(connect):
    shop = await connect()
    slow = asyncio.create_task(shop.call({"wait": True, **DONE}))
    await until(lambda: shop.http.calls)
    assert (await shop.call({"hang_up": True}))[0] == "unknown"
    assert await shop.call(DONE) == ("ok", "done")
    shop.http.release.set()
    assert await slow == ("ok", "done")


async def test_only_a_process_that_dies_during_a_call_leaves_it_unknown(connect):
    shop = await connect("stdio")
    assert await shop.call({"then_exit": True, **DONE}) == ("ok", "done")
    await until(lambda: shop.pool.connection_id(shop.server) is None, seconds=30)
    assert await shop.call(DONE) == ("ok", "done")
    assert (await shop.call({"hang_up": True}))[0] == "unknown"


async def test_a_server_that_wants_input_or_another_call_has_answered(connect):
    shop = await connect("modern")
    form = {"message": "Which size?", "requestedSchema": {"type": "object", "properties": {}}}
    asks = {"size": {"method": "elicitation/create", "params": form}}
    outcome, said = await shop.call(result(resultType="input_required", inputRequests=asks))
    assert (outcome, "Which size?" in said) == ("error", True)
    later = result(resultType="input_required", requestState="half way")
    assert await shop.call(later | {"then": DONE}) == ("ok", "done")
    assert (await shop.call(later))[0] == "error"
    assert (await shop.call(later | {"stop_listening": True}))[0] == "unknown"


async def test_a_result_that_breaks_its_output_schema_reaches_the_model(connect):
    promised = {"type": "object", "properties": {"id": {"type": "integer"}}}
    shop = await connect(tools=[ACT | {"outputSchema": promised}])
    answer = result(content=[text("1 ticket")], structuredContent={"id": "é"})
    assert await shop.call(answer) == ("ok", '1 ticket\n{"id": "é"}')
    assert await shop.call(DONE) == ("ok", "done")


@pytest.mark.parametrize(
    ("texts", "structured", "added"),
    [
        (["1 ticket"], {"id": 7}, ['{"id": 7}']),
        (["Found:", '{\n "b": 2, "a": 1}'], {"a": 1, "b": 2}, []),
        (["hello"], {"result": "hello"}, []),
        (["hello"], {"content": "hello"}, []),
        (["3"], {"result": 3}, []),
        (["a", '{"b": 1}'], {"result": ["a", {"b": 1}]}, []),
        (["hello"], {"result": "hello", "more": 1}, ['{"result": "hello", "more": 1}']),
        (["2 rows"], {"result": [1, 2]}, ['{"result": [1, 2]}']),
        ([], {"result": []}, ['{"result": []}']),
    ],
)
def test_structured_content_is_shown_once(texts, structured, added):
    answer = {"content": [text(words) for words in texts], "structuredContent": structured}
    assert [part.text for part in read_answer(answer).content] == texts + added


def blob(media_type, data):
    encoded = base64.b64encode(data).decode() if isinstance(data, bytes) else data
    return {"type": "resource", "resource": {"uri": "a:b", "mimeType": media_type, "blob": encoded}}


LINK = {"type": "resource_link", "name": "Q3", "uri": "a:b", "mimeType": "text/csv"}
TEXT_TYPES = ["text/csv", "Application/JSON", "application/ld+json", "application/xml"]


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        *((blob(kind, "café".encode()), "café") for kind in TEXT_TYPES),
        (blob("text/plain; charset=ISO-8859-1", b"caf\xe9"), "café"),
        (blob("text/plain", b"caf\xe9"), "caf\ufffd"),
        (blob("text/plain", "Pz8_Pg"), "???>"),
        (blob("image/svg+xml", b"<svg/>"), "<svg/>"),
        ({"type": "image", "mimeType": "image/svg+xml", "data": "PHN2Zy8+"}, "<svg/>"),
        (blob("image/png", b"pixels"), Image(b"pixels")),
        ({"type": "image", "data": "cGl4ZWxz"}, Image(b"pixels")),
        (
            blob("image/png", "no base64!"),
            "[Resource a:b (image/png) is not shown: it cannot be decoded.]",
        ),
        (blob(None, "café".encode()), "café"),
        (blob("application/octet-stream", b"puts 1"), "puts 1"),
        (blob("font/otf", b"\0\1\0\0"), File(b"\0\1\0\0", "a:b")),
        (blob("application/pdf", b"%PDF-1.7\n\xff\xfe"), File(b"%PDF-1.7\n\xff\xfe", "a:b")),
        (LINK | {"description": "Sales."}, "[Resource Q3: a:b (text/csv)] Sales."),
        ({"type": "table", "rows": [1]}, '{"type": "table", "rows": [1]}'),
    ],
)
def test_each_block_is_shown_as_what_it_is_and_spares_the_others(block, shown):
    expected = Text(shown) if isinstance(shown, str) else shown
    assert read_answer({"content": [block, text("end")]}).content == [expected, Text("end")]


def of_x(rules):
    return {"type": "object", "properties": {"x": rules}}


USABLE = [
    {},
    {"type": "object", "properties": None, "required": None},
    {"properties": [], "required": True},
    of_x({"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True}),
    of_x({"items": [{"type": "string"}], "nullable": True}),
    of_x({"pattern": r"^(?!-)(?<word>\p{L}+)$"}),
    of_x({"$ref": "#/definitions/x"}) | {"definitions": {"x": {}}},
    {"$schema": "http://json-schema.org/draft-04/schema#", "additionalProperties": False},
    {"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"a": {}, "b": ["a"]}},
    {"patternProperties": {"^x": {}}},
    {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
]
BAD = [
    {"inputSchema": of_x({"type": "int"})},
    {"inputSchema": of_x({"$ref": "#/$defs/gone"})},
    {"inputSchema": of_x({"$ref": "other.json"})},
    {"inputSchema": of_x({"pattern": "("})},
    {"inputSchema": of_x("string")},
    {"inputSchema": {"type": "array"}},
    {"inputSchema": {"required": "x"}},
    {"inputSchema": "none"},
    {"inputSchema": {}, "outputSchema": {"type": "int"}},
    {"inputSchema": {}, "description": 5},
    {},
]


@pytest.mark.parametrize("transport", ["http", "modern"])
async def test_a_bad_tool_is_left_out_with_one_warning_and_hides_no_other(connect, logs, transport):
    good = [{"name": f"good{n}", "inputSchema": schema} for n, schema in enumerate(USABLE)]
    bad = [{"name": f"bad{n}", **members} for n, members in enumerate(BAD)]
    shop = await connect(transport, tools=[*bad, None, *good])
    await shop.pool.tools(shop.server)
    assert [tool.spec.name for tool in shop.tools] == [tool["name"] for tool in good]
    assert shop.tools[3].spec.parameters == USABLE[3]
    warned = [record["tool"] for record in logs if record["event"] == "an MCP tool is left out"]
    assert warned == [*(tool["name"] for tool in bad), "None"]
    assert await shop.call(DONE) == ("ok", "done")


async def test_instructions_are_headed_ordered_bounded_and_only_from_servers_in_use(connect):
    connected = [
        await connect("modern", "wordy", instructions="é" * 100_000),
        await connect(name="brief", instructions="Be brief.\n"),
        await connect(name="silent"),
        await connect(name="denied", instructions="No.", rules={"policy": "deny"}),
        await connect(name="unwanted", instructions="No."),
    ]
    box = Toolbox(connected[0].pool, None, [one.server for one in connected], {})
    box.collect_instructions()
    assert box.instructions == ""
    for one in connected:
        policy = pb.TOOL_POLICY_DENY if one.server.name == "unwanted" else pb.TOOL_POLICY_ALLOW
        box.add(one.tools[0], one.server.name, pb.ToolRef(policy=policy))
    box.collect_instructions()
    assert box.instructions.startswith(
        "## Instructions from tool server brief\n\nBe brief.\n\n"
        "## Instructions from tool server wordy\n\néé"
    )
    assert (box.instructions.count("##"), len(box.instructions.encode()) < 8500) == (2, True)
