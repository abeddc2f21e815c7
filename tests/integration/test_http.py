"""The HTTP transport: keys, refusals, bounds, CORS, TLS, and what it leaves stored."""

import asyncio
import gzip
import json
import random
import socket
import ssl
import urllib.parse
from contextlib import nullcontext

import aiohttp
import pytest

from support.certificates import certificate
from support.deployment import ADMIN_KEY
from support.responses import text_of
from support.stored import everything_stored, places_of
from support.waiting import until
from turngate.api.http import bodies, following
from turngate.api.http.server import ROUTES
from turngate.contracts import limits
from turngate.contracts.config import Config
from turngate.testing import Call, Gate, Reply

TALKATIVE = {"sim": {"context_window": 10**7, "max_output_tokens": 10**6}}
FUNCTION = {"type": "function", "name": "f"}
SAID = {"messages": [{"role": "user", "parts": [{"type": "text", "text": "go"}]}], "items": []}


def with_part(**part):
    return {"input": [{"role": "user", "content": [part]}]}


async def test_every_route_wants_a_key_for_turns_and_shows_only_its_account(tenant):
    tenant.sim.script("Private.")
    response = await tenant.http().create()
    session_id = response["turngate"]["session_id"]
    names = {
        "response_id": response["id"],
        "item_id": response["output"][0]["id"],
        "model": "unknown",
    }
    names |= {"session_id": session_id, "conversation_id": session_id}
    billing = await tenant.as_admin(
        "CreateApiKey", account_id=tenant.account_id, scopes=["billing"]
    )
    other = tenant.http((await tenant.new_account(f"{tenant.account_id}-2", 10**6)).key)
    for method, template in ROUTES:
        path = template.removeprefix("/v1").replace(":.+", "").format(**names)
        for key, status in (("tg_wrong", 401), (billing.secret, 403), (ADMIN_KEY, 403)):
            assert (await tenant.http(key).ask(method, path, {})).status == status
        if "{" in template:
            body = SAID if "/ui/" in path else {"items": []} if "items" in path else {}
            assert (await other.ask(method, path, body)).status == 404, path
    assert (await other.refusal(previous_response_id=response["id"])).error[
        "code"
    ] == "previous_response_not_found"
    assert (await other.refusal(conversation=session_id)).status == 404
    assert await tenant.http().ok("GET", f"/responses/{response['id']}") == response


async def test_a_restricted_model_is_refused_and_not_listed(deploy):
    app = await deploy(models={"sim": {"restricted": True}})
    assert (await app.http().refusal()).status == 403
    assert (await app.http().ok("GET", "/models"))["data"] == []


REFUSED = [
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"presence_penalty": 0.5}, "presence_penalty"),
    ({"include": ["message.output_text.logprobs"]}, "include[0]"),
    ({"max_tool_calls": 1}, "max_tool_calls"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ({"seed": 1}, "seed"),
    ({"text": {"verbosity": "low"}}, "text.verbosity"),
    ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "text.format.schema"),
    ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ({"service_tier": "flex"}, "service_tier"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_output_tokens": 2**40}, "max_output_tokens"),
    ({"metadata": {"a": 1}}, "metadata.a"),
    ({"user": "a\0b"}, "user"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"tools": [FUNCTION, FUNCTION]}, "tools[1].name"),
    ({"tools": [FUNCTION | {"parameters": {"type": 7}}]}, "tools[0].parameters"),
    ({"tools": [FUNCTION | {"defer_loading": True}]}, "tools[0].defer_loading"),
    ({"tools": [FUNCTION], "tool_choice": FUNCTION | {"name": "g"}}, "tool_choice"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
    ({"store": False, "background": True}, "store"),
    ({"conversation": "a", "previous_response_id": "b"}, "previous_response_id"),
    ({"input": None}, "input"),
    ({"input": "  "}, "input"),
    ({"input": 7}, "input"),
    ({"input": "x" * (limits.TEXT_BYTES + 1)}, "input.content"),
    ({"input": [{"role": "user", "content": "x"}] * (limits.INPUT_ITEMS + 1)}, "input"),
    ({"input": [{"type": "computer_call"}]}, "input[0].type"),
    ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role"),
    ({"input": [{"type": "function_call_output", "call_id": "c", "output": "x"}]}, "input[0]"),
    (
        with_part(type="input_image", image_url="http://127.0.0.1:9/a.png"),
        "input[0].content[0].image_url",
    ),
    (
        with_part(type="input_file", file_url="http://127.0.0.1:9/a.pdf"),
        "input[0].content[0].file_url",
    ),
    (with_part(type="input_file", file_id="file_1"), "input[0].content[0].file_id"),
    (with_part(type="input_file", file_data="not base64!"), "input[0].content[0].file_data"),
    (
        with_part(type="input_image", image_url="data:image/png;base64,AAAA"),
        "input[0].content[0].blob",
    ),
    (with_part(type="input_image", image_url="data:,", detail="low"), "input[0].content[0].detail"),
    (with_part(type="input_file", file_data="data:,100%"), "input[0].content[0].file_data"),
    (with_part(type="input_audio"), "input[0].content[0].type"),
]


async def test_what_is_not_honoured_is_refused_by_name_and_leaves_nothing(tenant):
    for changes, name in REFUSED:
        answer = await tenant.http().refusal(**changes)
        assert (answer.status, answer.error["param"], answer.headers["x-should-retry"]) == (
            400,
            name,
            "false",
        )
    assert await tenant.client.list_sessions() == []


async def test_defaults_that_are_spelt_out_and_nulls_are_taken(tenant):
    usual = {
        "top_logprobs": 0,
        "frequency_penalty": 0,
        "text": {"verbosity": "medium", "format": {"type": "text"}},
    }
    usual |= {
        "include": ["reasoning.encrypted_content"],
        "service_tier": "auto",
        "tools": [],
        "temperature": 1,
    }
    nulls = dict.fromkeys(["max_tool_calls", "metadata", "user", "tool_choice", "prompt", "stream"])
    assert (
        text_of(await tenant.http().create("a\0b", **usual, **nulls, reasoning={"effort": None}))
        == "You said: a\0b"
    )


async def test_sampling_is_refused_for_a_model_that_would_not_be_sent_it(deploy):
    app = await deploy(models={"sim": {"sampling": False}})
    assert (await app.http().refusal(top_p=0.5)).error["param"] == "top_p"
    assert (await app.http().refusal(top_p=1)).status == 200


async def test_a_body_is_read_as_people_send_it_or_refused_with_the_cause(tenant):
    http, body = tenant.http(), '{"input": "Grüße"}'

    async def send(data, **headers):
        return await http.ask("POST", "/responses", data=data, headers=headers)

    gzipped = {"content-encoding": "gzip"}
    for answer in (
        await send(body.encode("utf-8-sig")),
        await send(body.encode("utf-16")),
        await send(gzip.compress(body.encode()), **gzipped),
    ):
        assert text_of(answer.body) == "You said: Grüße"
    for data in (
        body.encode("cp1252"),
        b"[]",
        b"{",
        b'{"input": "\\ud800"}',
        b"[" * 5000,
        b'{"top_p": NaN}',
    ):
        assert (await send(data)).error["param"] == "body"
    assert (await send(b" " * (limits.REQUEST_BYTES + 1))).status == 413
    assert (await send(gzip.compress(b" " * (limits.REQUEST_BYTES + 1)), **gzipped)).status == 413
    assert (await send(b'{"input": [%b{}]}' % (b"{}," * limits.REQUEST_VALUES))).status == 413
    tenant.sim.script("Read.")
    assert (
        await http.refusal('\\",{' * 70_000 + "," * limits.REQUEST_VALUES, truncation="disabled")
    ).status != 413
    for path in ("/chat/completions", "/responses/%00", "/responses/%ff", "/models/%00"):
        answer = await http.ask("GET", path)
        assert answer.status in (400, 404) and answer.error["message"]


async def test_limits_on_requests_and_streams_are_shared_with_grpc(deploy):
    app = await deploy(limits={"open_streams": 1})
    session = await app.session()
    await session.run("go")
    watching = app.client.watch(session.id)
    await anext(watching)
    assert (await app.http().refusal()).status == 429
    assert len(await app.client.list_turns()) == 1
    await watching.aclose()
    await app.reload(limits={"requests_per_second": 1, "open_streams": 10})
    answers = await asyncio.gather(*(app.http().ask("GET", "/models") for _ in range(8)))
    assert {
        (a.headers["x-should-retry"], a.headers["retry-after"]) for a in answers if a.status == 429
    } == {("true", "1")}


async def test_a_reader_that_takes_nothing_is_cut_off_and_its_turn_goes_on(deploy, monkeypatch):
    monkeypatch.setattr(following, "WRITE_SECONDS", 0.2)
    app = await deploy(limits={"open_streams": 1}, models=TALKATIVE)
    await app.client.put_agent("talker", (await (await app.session("echo")).get()).agent)
    app.sim.script(
        *[Reply(["x" * 800_000], [Call("echo", {"text": "hi"})])] * 4,
        Reply("End.", gate=(gate := Gate())),
    )
    body = json.dumps({"model": "talker", "input": "go", "stream": True})
    head = f"POST /v1/responses HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {app.client.key}"
    head += f"\r\ncontent-length: {len(body)}"
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", app.node.http_port))
        deaf.sendall(f"{head}\r\n\r\n{body}".encode())
        await gate.reached()

        async def has_room():
            return (await app.http().refusal()).status == 200

        await until(has_room)
    gate.open()
    turn = (await app.client.list_turns())[-1]
    assert (
        await (await app.client.session(turn.session_id).attach(turn.id)).result()
    ).output == "End."


async def test_the_text_that_open_responses_keep_is_bounded(deploy, monkeypatch):
    monkeypatch.setattr(following, "KEPT_BYTES", 150_000)
    app = await deploy(models=TALKATIVE)
    app.sim.script(Reply(["x" * 100_000, "."], gate=Gate(1)))
    path = f"/responses/{(await app.http().create(background=True))['id']}?stream=true"
    async with app.http().events("GET", path) as first:
        await first.until("response.output_text.delta")
        async with app.http().events("GET", path) as second:
            assert (await second.until())[-1]["error"]["code"] == "rate_limit_exceeded"


async def test_cors_is_closed_but_to_listed_origins(app):
    async def allowed(origin):
        asks = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        preflight = await app.http().ask("OPTIONS", "/ui/any", headers={"origin": origin, **asks})
        refusal = await app.http("tg_wrong").ask("GET", "/models", headers={"origin": origin})
        [same] = {
            answer.headers.get("access-control-allow-origin") for answer in (preflight, refusal)
        }
        return same

    assert await allowed("https://app.test") is None
    await app.reload(http={"allowed_origins": ["HTTPS://App.test:443/"]})
    assert [
        await allowed(o) for o in ("https://app.test", "https://app.test.evil.test", "null")
    ] == ["https://app.test", None, None]
    for wrong in ("*", "app.test", "https://app.test/chat"):
        with pytest.raises(ValueError, match="a scheme, a host"):
            Config.model_validate({"http": {"allowed_origins": [wrong]}})


@pytest.mark.parametrize("is_mutual", [False, True])
async def test_it_has_the_same_tls_as_grpc(app, tmp_path, is_mutual):
    (server, server_key), own = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    ca = own[0] if is_mutual else None
    port = (
        await app.start_node(
            "api", tls_cert_file=server, tls_key_file=server_key, tls_client_ca_file=ca
        )
    ).http_port
    trusting, certified = (ssl.create_default_context(cafile=server) for _ in range(2))
    certified.load_cert_chain(*own)
    for scheme, context, is_let_in in (
        ("http", True, False),
        ("https", trusting, not is_mutual),
        ("https", certified, True),
    ):
        with nullcontext() if is_let_in else pytest.raises(aiohttp.ClientError):
            await app.http(url=f"{scheme}://localhost:{port}", ssl=context).ok("GET", "/models")


async def test_nothing_but_the_ledger_stays_of_a_response_that_is_not_stored(deploy):
    app = await deploy(retention={"unstored_seconds": 0.3})
    http, secret, kept = app.http(), "xyzzy", "plugh"
    file = {"type": "input_file", "filename": f"{secret}.txt", "file_data": f"data:,{secret}"}
    settings = {
        "store": False,
        "instructions": secret,
        "metadata": {"a": secret},
        "tools": [FUNCTION],
    }
    app.sim.script(
        kept, secret, Reply("", [Call("f", {"a": secret})]), Reply(secret, gate=(gate := Gate()))
    )
    stored = await http.create(kept)
    after = await http.create(**with_part(**file), previous_response_id=stored["id"], **settings)
    waiting = await http.create(secret, **settings)
    slow = http.later(secret, **settings)
    await gate.reached()
    assert (await http.ask("GET", f"/responses/{after['id']}")).status == 404
    assert (await http.refusal(previous_response_id=waiting["id"])).status == 400

    async def has_sessions(count):
        return len(await app.client.list_sessions()) == count

    await until(lambda: has_sessions(2))
    gate.open()
    made = [stored, after, waiting, await slow]
    assert text_of(made[-1]) == secret

    async def is_gone():
        return not places_of(
            secret, await everything_stored(app, [f"turn/{r['turngate']['turn_id']}" for r in made])
        )

    await until(is_gone)
    assert (await http.ok("GET", f"/responses/{stored['id']}"), len(await app.usage())) == (
        stored,
        4,
    )


async def test_erasing_a_user_takes_their_responses_and_tokens(app):
    app.sim.script(Reply("", [Call("f")]))
    first = await app.http().create("xyzzy", user="ada", tools=[FUNCTION], metadata={"a": "xyzzy"})
    await app.client.session(first["turngate"]["session_id"]).create_token()
    shared = (await app.http().ok("POST", "/conversations", {}))["id"]
    await app.http().create([], conversation=shared, user="ada", instructions="xyzzy")
    await app.client.erase_user("ada")
    assert places_of("xyzzy", await everything_stored(app, [])) == set()
    assert await app.sql("SELECT FROM session_tokens") == []


def with_one_change(value, chance):
    """A copy with one value, at any depth, replaced by an odd one."""
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        copy, key = (
            value.copy(),
            chance.choice([*value] if isinstance(value, dict) else range(len(value))),
        )
        copy[key] = with_one_change(value[key], chance)
        return copy
    return chance.choice(
        [None, True, -1, 2**70, 1e308, "", "\0", "é" * 300, [], [[]], [None], {}, {"type": {}}]
    )


async def test_no_odd_value_anywhere_in_a_body_is_a_server_error(tenant):
    file = {"type": "input_file", "filename": "a.txt", "file_data": "YQ=="}
    items = [
        {"role": "system", "content": "a"},
        {
            "type": "message",
            "role": "assistant",
            "phase": "commentary",
            "content": [{"type": "output_text", "text": "a"}],
        },
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [file]},
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    ]
    settings = {
        "tools": [FUNCTION | {"parameters": {"type": "object"}}],
        "tool_choice": FUNCTION,
        "user": "a",
    }
    settings |= {
        "metadata": {"a": "b"},
        "reasoning": {"effort": "low"},
        "model": "sim",
        "background": True,
    }
    others = [
        {"type": "item_reference", "id": "fc_a"},
        {
            "type": "mcp_approval_response",
            "approval_request_id": "a",
            "approve": True,
            "reason": "a",
        },
    ]
    parts = [{"type": "text", "text": "a"}, {"type": "file", "url": "data:,a", "filename": "a.txt"}]
    chance, http = random.Random(1), tenant.http()
    for path, body in [
        ("/responses", {"input": items, "background": True}),
        ("/responses", {"input": "go", **settings}),
        ("/responses", {"input": others}),
        ("/conversations", {"items": items, "metadata": {"a": "b"}}),
        (
            f"/ui/{(await tenant.session()).id}",
            {"message": {"id": "a", "role": "user", "parts": parts}, "user": "a"},
        ),
    ]:
        for changed in (with_one_change(body, chance) for _ in range(60)):
            assert (await http.ask("POST", path, changed)).status in (200, 400, 404), changed


async def test_a_request_that_is_refused_for_too_many_streams_starts_no_turn(deploy):
    app = await deploy(limits={"open_streams": 2})
    app.sim.script(*[Reply("Fine.", gate=(held := Gate()))] * 2)
    sent = [asyncio.create_task(app.http().refusal(f"q{n}")) for n in range(10)]
    await until(lambda: sum(task.done() for task in sent) == 8)
    held.open()
    assert sorted(a.status for a in await asyncio.gather(*sent)) == [200] * 2 + [429] * 8
    assert len(await app.client.list_sessions()) == 2


async def test_a_tool_that_is_left_out_is_still_bounded_and_storable(tenant):
    none = {"type": "allowed_tools", "tools": []}
    huge = FUNCTION | {"description": "x" * 3 * limits.AGENT_BYTES}
    assert (await tenant.http().refusal(tool_choice=none, tools=[huge])).status == 400
    body = {"input": "x", "tool_choice": none, "tools": [FUNCTION | {"parameters": {"maximum": 7}}]}
    data = json.dumps(body).replace("7", "1e999")
    assert (
        "too large" in (await tenant.http().ask("POST", "/responses", data=data)).error["message"]
    )


def test_any_bytes_survive_a_percent_encoded_url():
    chance = random.Random(5)
    for _ in range(300):
        data = bytes(chance.choices(b"\\x%n\x00\xffaN{}u0 ", k=12)) + "é".encode()
        url = "data:," + urllib.parse.quote(data[:-2], safe="\\{} ") + "é"
        assert bodies.inline_file("url", url).blob.data == data
