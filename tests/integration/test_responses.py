"""OpenAI's Responses API: responses, the turns and sessions behind them, and their streams."""

import asyncio
import base64
import json

import pytest
from openai import AsyncOpenAI

from support.files import pdf
from support.responses import check_stream, text_of
from support.tools import picture
from support.waiting import until
from turngate.client import TurngateError, pb
from turngate.contracts import limits
from turngate.testing import Call, Fault, Gate, Reply, Tokens

pytestmark = pytest.mark.usefixtures("valid_output")
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
CITY = {
    "format": {
        "type": "json_schema",
        "name": "city",
        "schema": WEATHER["parameters"],
        "strict": True,
    }
}


def asks(*cities, text=""):
    return Reply(text, [Call("weather", {"city": city}) for city in cities])


def user(text):
    return {"role": "user", "content": text}


def outputs(response, *texts):
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call["call_id"], "output": text}
        for call, text in zip(calls, texts, strict=True)
    ]


def shown(app):
    return [
        message.text or [c.name for c in message.calls] for message in app.sim.requests[-1].messages
    ]


def session_of(response):
    return response["turngate"]["session_id"]


async def turn_of(app, response):
    return await app.turn(response["turngate"]["turn_id"])


async def ended(http, response):
    async def fetch():
        found = await http.ok("GET", f"/responses/{response['id']}")
        return found["status"] not in ("queued", "in_progress") and found

    return await until(fetch)


@either_way
async def test_a_response_is_a_billed_turn_and_can_be_retrieved(tenant, stream):
    usage = Tokens(input=10, output=7, cache_read=30, reasoning=2)
    tenant.sim.script(Reply("Blue light scatters more.", usage=usage))
    settings = {"instructions": "Be brief.", "metadata": {"ticket": "7"}, "max_output_tokens": 300}
    response = await tenant.http().create(
        "Why?", stream=stream, safety_identifier="ada", temperature=0.5, **settings
    )
    assert (response["status"], text_of(response)) == ("completed", "Blue light scatters more.")
    assert response.items() >= settings.items()
    assert response["usage"] == {
        "input_tokens": 40,
        "input_tokens_details": {"cached_tokens": 30, "cache_write_tokens": 0},
        "output_tokens": 7,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 47,
    }
    [request] = tenant.sim.requests
    assert (request.instructions, request.max_output_tokens, request.body["temperature"]) == (
        "Be brief.",
        300,
        0.5,
    )
    assert await tenant.http().ok("GET", f"/responses/{response['id']}") == response
    [record] = await tenant.usage()
    assert (record.user, record.turn_id) == ("ada", response["turngate"]["turn_id"])


@either_way
async def test_function_outputs_go_on_in_the_same_turn_with_the_new_requests_settings(
    tenant, stream
):
    http = tenant.http()
    tenant.sim.script(
        asks("Oslo", "Rome", text="Looking."), Reply("", [Call("done")]), "Cold, then warm."
    )
    first = await http.create(tools=[WEATHER], instructions="First.", stream=stream)
    assert [item["type"] for item in first["output"]] == [
        "message",
        "function_call",
        "function_call",
    ]
    assert json.loads(first["output"][2]["arguments"]) == {"city": "Rome"}
    second = await http.create(
        outputs(first, "cold", "warm")[::-1],
        previous_response_id=first["id"],
        instructions="Second.",
        tools=[{"type": "function", "name": "done"}],
        tool_choice="required",
        stream=stream,
    )
    request = tenant.sim.requests[-1]
    assert (request.instructions, request.tools, request.tool_choice) == (
        "Second.",
        ["done"],
        "required",
    )
    assert shown(tenant) == ["go", "Looking.", "cold", "warm"]
    more = [*outputs(second, "ok"), user("And briefly.")]
    third = await http.create(more, previous_response_id=second["id"], stream=stream)
    assert (text_of(third), shown(tenant)[-2:]) == ("Cold, then warm.", ["ok", "And briefly."])
    assert tenant.sim.requests[-1].instructions == ""
    assert first["turngate"] == second["turngate"] == third["turngate"]
    turn = await turn_of(tenant, third)
    assert (
        sum(r["usage"]["output_tokens"] for r in (first, second, third)) == turn.usage.output_tokens
    )
    assert await http.ok("GET", f"/responses/{first['id']}") == first


async def test_a_missing_or_unknown_output_is_refused_and_the_turn_still_waits(tenant):
    http = tenant.http()
    tenant.sim.script(asks("Oslo", "Rome"), "Done.")
    first = await http.create(tools=[WEATHER])
    given = outputs(first, "cold", "warm")
    stray = given[0] | {"call_id": "call_other"}
    for wrong, named in [
        (given[:1], given[1]["call_id"]),
        ("hello", given[0]["call_id"]),
        ([*given, stray], "input[2]"),
    ]:
        answer = await http.refusal(wrong, previous_response_id=first["id"])
        assert (answer.status, named in answer.error["message"]) == (400, True)
    assert (await http.refusal(given, previous_response_id=first["id"], user="bob")).error[
        "param"
    ] == "user"
    resent = await http.create([*first["output"], *given], previous_response_id=first["id"])
    assert (text_of(resent), resent["turngate"]) == ("Done.", first["turngate"])


async def test_following_the_latest_response_stays_in_its_session_and_any_other_forks(tenant):
    http = tenant.http()
    tenant.sim.script("A.", "B.", "C.", "D.")
    first = await http.create(
        [{"role": "system", "content": "Rhyme."}, user("one")], instructions="Once."
    )
    second = await http.create("two", previous_response_id=first["id"])
    assert (session_of(second), tenant.sim.requests[-1].instructions) == (
        session_of(first),
        "Rhyme.",
    )
    branch = await http.create("other", previous_response_id=first["id"])
    assert session_of(branch) != session_of(first)
    assert (shown(tenant), tenant.sim.requests[-1].instructions) == (
        ["one", "A.", "other"],
        "Rhyme.",
    )
    await http.create("three", previous_response_id=second["id"])
    assert shown(tenant) == ["one", "A.", "two", "B.", "three"]


async def test_requests_that_follow_one_response_at_once_each_see_only_their_own_input(tenant):
    http = tenant.http()
    tenant.sim.script(asks("Oslo"))
    tenant.sim.respond = lambda request: "|".join(message.text for message in request.messages)
    first = await http.create(tools=[WEATHER])
    after = [
        http.later(outputs(first, f"t{n}"), previous_response_id=first["id"]) for n in range(4)
    ]
    after = await asyncio.gather(*after)
    assert [text_of(response) for response in after] == [f"go||t{n}" for n in range(4)]
    again = await asyncio.gather(
        *(http.later(f"u{n}", previous_response_id=after[0]["id"]) for n in range(4))
    )
    assert [text_of(response) for response in again] == [f"go||t0|go||t0|u{n}" for n in range(4)]
    assert len({session_of(response) for response in after + again}) == 7


@pytest.mark.parametrize("store", [True, False])
async def test_a_stateless_client_goes_on_in_the_waiting_turn(tenant, store):
    http, said = tenant.http(), [{"role": "developer", "content": "Rhyme."}, user("Weather?")]
    tenant.sim.script(asks("Oslo", text="Looking."), asks("Rome"), "Cold and warm.", "Bye.")
    turns = set()
    for result in ("cold", "warm", None):
        response = await http.create(said, tools=[WEATHER], store=store)
        said += response["output"] + (outputs(response, result) if result else [user("Thanks.")])
        turns.add(response["turngate"]["turn_id"])
    assert (len(turns), (await turn_of(tenant, response)).state) == (1, pb.TURN_STATE_COMPLETED)
    assert text_of(await http.create(said, store=store)) == "Bye."
    assert shown(tenant) == [
        "Weather?",
        "Looking.",
        "cold",
        ["weather"],
        "warm",
        "Cold and warm.",
        "Thanks.",
    ]
    assert {request.instructions for request in tenant.sim.requests} == {"Rhyme."}


@pytest.mark.parametrize("edited", ["question", "text", "arguments"])
async def test_a_stateless_client_that_edits_its_history_gets_a_new_turn_and_the_old_one_ends(
    tenant, edited
):
    http = tenant.http()
    tenant.sim.script(asks("Oslo", text="Looking."), "Cold.")
    first = await http.create([user("Weather?")], tools=[WEATHER])
    said = json.dumps([user("Weather?"), *first["output"], *outputs(first, "cold")])
    old = {"question": "Weather", "text": "Looking", "arguments": "Oslo"}[edited]
    second = await http.create(json.loads(said.replace(old, "Edited")), tools=[WEATHER])
    sent = json.dumps(tenant.sim.requests[-1].body["messages"])
    assert (text_of(second), "Edited" in sent, old in sent) == ("Cold.", True, False)
    assert (await turn_of(tenant, first)).state == pb.TURN_STATE_CANCELLED
    assert await http.ok("GET", f"/responses/{first['id']}") == first


async def test_a_turn_whose_outputs_never_come_ends_without_another_call_and_late_ones_still_work(
    deploy,
):
    app = await deploy(http={"function_seconds": 0.2})
    await app.client.put_agent("helper", pb.Agent(tools=[{"name": "echo"}]))
    app.sim.script(
        Reply("", [Call("echo", {"text": "hi"}), Call("weather", {"city": "Oslo"})]), "Cold."
    )
    first = await app.http().create(model="helper", tools=[WEATHER])

    async def has_ended():
        return (await turn_of(app, first)).state == pb.TURN_STATE_CANCELLED

    await until(has_ended)
    assert len(app.sim.requests) == 1
    late = await app.http().create(outputs(first, "cold"), previous_response_id=first["id"])
    assert (text_of(late), shown(app)) == ("Cold.", ["go", ["echo", "weather"], "hi", "cold"])


async def test_items_can_be_sent_again_by_reference_but_not_another_accounts(tenant):
    http = tenant.http()
    tenant.sim.script(asks("Oslo", text="Looking."), "Cold.")
    first = await http.create([user("Weather?")], tools=[WEATHER])
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    other = tenant.http((await tenant.new_account(f"{tenant.account_id}-2", 10**6)).key)
    for reference in references:
        assert (await other.refusal([reference])).error["param"] == "input[0].id"
    second = await http.create(
        [user("Weather?"), *references, *outputs(first, "cold")], tools=[WEATHER]
    )
    assert (second["turngate"], shown(tenant)) == (
        first["turngate"],
        ["Weather?", "Looking.", "cold"],
    )


@either_way
@pytest.mark.parametrize("is_stateless", [False, True])
async def test_a_stored_agent_brings_its_tools_and_approvals(tenant, stream, is_stateless):
    http, tools = (
        tenant.http(),
        [{"name": "echo"}, {"name": "whoami", "policy": pb.TOOL_POLICY_ASK}],
    )
    await tenant.client.put_agent("support", pb.Agent(instructions="Help.", tools=tools))
    tenant.sim.script(
        Reply("", [Call("echo", {"text": "hi"})]), Reply("", [Call("whoami")] * 2), "Done."
    )
    settings = {"model": "support", "instructions": "In French.", "stream": stream, "user": "ada"}
    first = await http.create([user("go")], **settings)
    assert [(item["type"], item["name"]) for item in first["output"]] == [
        ("mcp_approval_request", "whoami")
    ] * 2
    answers = [
        {
            "type": "mcp_approval_response",
            "approval_request_id": item["id"],
            "approve": approves,
            "reason": "no",
        }
        for item, approves in zip(first["output"], (True, False), strict=True)
    ]
    if is_stateless:
        edited = await http.refusal([user("other"), *first["output"], *answers], **settings)
        assert (edited.status, edited.error["param"]) == (400, "input[3]")
        second = await http.create([user("go"), *first["output"], *answers], **settings)
    else:
        second = await http.create(answers, previous_response_id=first["id"], **settings)
        again = await http.refusal(answers, previous_response_id=first["id"], **settings)
        assert (again.status, "no longer waits" in again.error["message"]) == (400, True)
    assert (text_of(second), tenant.sim.requests[-1].instructions) == (
        "Done.",
        "Help.\n\nIn French.",
    )
    assert "ada" in shown(tenant)[-2] and shown(tenant)[-1].endswith("denied this call: no")
    assert (await turn_of(tenant, second)).agent_version == 1
    listed = (await http.ok("GET", "/models"))["data"]
    assert [model["id"] for model in listed] == ["sim", "support"]
    assert await http.ok("GET", "/models/support") == listed[1]


async def test_a_request_cannot_lift_the_policy_on_a_stored_agents_function(tenant):
    guarded = pb.CallerTool(name="weather", policy=pb.TOOL_POLICY_ASK)
    await tenant.client.put_agent("support", pb.Agent(caller_tools=[guarded]))
    tenant.sim.script(asks("Oslo"))
    [item] = (await tenant.http().create(model="support", tools=[WEATHER]))["output"]
    assert item["type"] == "mcp_approval_request"


async def test_a_question_and_a_delegates_function_come_as_function_calls(tenant):
    helper = pb.SubAgent(name="helper", agent=pb.Agent(caller_tools=[{"name": "weather"}]))
    await tenant.client.put_agent(
        "lead", pb.Agent(tools=[{"name": "ask_user"}], sub_agents=[helper])
    )
    tenant.sim.script(
        Reply("", [Call("ask_user", {"question": "Where?", "choices": ["Oslo"]})]),
        Reply("", [Call("delegate", {"agent": "helper", "task": "Look."})]),
        *(asks("Oslo"), "It is cold.", "Take a coat."),
    )
    http = tenant.http()
    first = await http.create(model="lead")
    wrong = await http.refusal(
        outputs(first, "Rome"), model="lead", previous_response_id=first["id"]
    )
    assert "must be one of the choices" in wrong.error["message"]
    second = await http.create(
        outputs(first, "Oslo"), model="lead", previous_response_id=first["id"]
    )
    assert [r["output"][0]["name"] for r in (first, second)] == ["ask_user", "weather"]
    third = await http.create(
        outputs(second, "cold"), model="lead", previous_response_id=second["id"]
    )
    assert (text_of(third), shown(tenant)[-1]) == ("Take a coat.", "It is cold.")


async def test_tool_choice_and_parallel_tool_calls_are_honoured(tenant):
    http, tools = tenant.http(), [WEATHER, {"type": "function", "name": "other"}]
    named = {"type": "function", "name": "weather"}
    for choice, sent in [
        (named, ("weather", ["weather", "other"])),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [named]},
            ("required", ["weather"]),
        ),
    ]:
        tenant.sim.script(asks("Oslo", "Rome"))
        response = await http.create(tools=tools, tool_choice=choice, parallel_tool_calls=False)
        assert (tenant.sim.requests[-1].tool_choice, tenant.sim.requests[-1].tools) == sent
        assert [item["arguments"] for item in response["output"]] == ['{"city": "Oslo"}']


@either_way
@pytest.mark.parametrize(
    "script",
    [['{"city": "Oslo"}'], ['```json\n{"city": "Oslo"}\n```'], ["Sure, Oslo.", '{"city": "Oslo"}']],
)
async def test_the_output_text_of_a_json_response_is_just_its_json(tenant, stream, script):
    tenant.sim.script(*script)
    assert text_of(await tenant.http().create(text=CITY, stream=stream)) == '{"city": "Oslo"}'


@pytest.mark.parametrize(
    ("how", "status", "text"),
    [
        ({}, "completed", '{"city": "Oslo"}'),
        ({"stream": True, "background": True}, "completed", '{"city": "Oslo"}'),
        ({"stream": True}, "failed", ""),
    ],
)
async def test_json_that_misses_the_schema_never_passes_for_the_answer(tenant, how, status, text):
    tenant.sim.script('{"town": "Oslo"}', '{"city": "Oslo"}')
    response = await tenant.http().create(text=CITY, **how)
    assert (response["status"], text_of(response)) == (status, text)


@either_way
async def test_reasoning_is_shown_only_if_a_summary_is_asked_for(tenant, stream):
    tenant.sim.script(*[Reply("Four.", reasoning="Two and two.")] * 2)
    plain = await tenant.http().create(stream=stream)
    assert [item["type"] for item in plain["output"]] == ["message"]
    response = await tenant.http().create(
        reasoning={"effort": "low", "summary": "auto"}, stream=stream
    )
    thought, _ = response["output"]
    assert thought["summary"] == [{"type": "summary_text", "text": "Two and two."}]
    assert tenant.sim.requests[-1].body["reasoning_effort"] == "low"


@either_way
@pytest.mark.parametrize(
    ("finish", "reason"), [("length", "max_output_tokens"), ("refusal", "content_filter")]
)
async def test_an_answer_that_stops_short_is_incomplete(tenant, stream, finish, reason):
    tenant.sim.script(Reply("It begins", finish=finish))
    response = await tenant.http().create(stream=stream)
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": reason},
    )
    assert text_of(response) == "It begins"


async def test_images_and_files_come_inline_and_input_items_list_them(tenant):
    def encoded(data):
        return base64.b64encode(data).decode()

    content = [
        {"type": "input_text", "text": "Read these."},
        {"type": "input_image", "image_url": f"data:image/png;base64,{encoded(picture())}"},
        {
            "type": "input_file",
            "filename": "a.pdf",
            "file_data": f"data:application/pdf;base64,{encoded(pdf('Invoice'))}",
        },
        {
            "type": "input_file",
            "filename": "b.csv",
            "file_data": encoded("städte,7".encode("utf-16")),
        },
    ]
    http, said = (
        tenant.http(),
        [user("Hello."), {"role": "assistant", "content": "Hi."}, user(content)],
    )
    tenant.sim.script(asks("Oslo"), "Seen.")
    first = await http.create(said, tools=[WEATHER])
    last = tenant.sim.requests[-1].last
    assert (len(last.images), "Invoice" in last.text, "städte,7" in last.text) == (1, True, True)
    await http.create(outputs(first, content[:2]), previous_response_id=first["id"])
    assert sum(len(message.images) for message in tenant.sim.requests[-1].messages) == 2
    path = f"/responses/{first['id']}/input_items"
    page = await http.ok("GET", f"{path}?limit=2")
    rest = await http.ok("GET", f"{path}?after={page['last_id']}")
    assert (page["has_more"], rest["has_more"]) == (True, False)
    assert [item["role"] for item in page["data"] + rest["data"]] == ["user", "assistant", "user"]
    assert [part.get("filename") for part in page["data"][0]["content"]] == [
        None,
        None,
        "a.pdf",
        "b.csv",
    ]


async def test_an_input_that_does_not_end_with_the_user_is_still_one_that_vendors_take(deploy):
    app = await deploy("anthropic")
    app.sim.script("One.", "Two.", "Three.")
    first = await app.http().create([{"role": "system", "content": "Count."}])
    await app.http().create([], previous_response_id=first["id"])
    await app.http().create([user("Count."), {"role": "assistant", "content": "One."}])
    assert [request.last.role for request in app.sim.requests] == ["user"] * 3


async def test_a_background_stream_resumes_exactly_at_any_point_through_any_process(app):
    http, gate = app.http(), Gate(2)
    app.sim.script(
        Reply(
            "one two three four",
            [Call("weather", {"city": "Oslo"})],
            "Hm, well.",
            gate=gate,
            delay=0.06,
        )
    )
    body = {"model": "sim", "input": "go", "tools": [WEATHER], "reasoning": {"summary": "auto"}}
    async with http.events(
        "POST", "/responses", body | {"background": True, "stream": True}
    ) as events:
        seen = await events.until("response.output_text.delta")
    path = f"/responses/{seen[0]['response']['id']}"
    assert (seen[0]["response"]["status"], (await http.ok("GET", path))["status"]) == (
        "queued",
        "in_progress",
    )
    other = app.http(url=f"http://127.0.0.1:{(await app.start_node('api')).http_port}")
    async with other.events("GET", f"{path}?stream=true&starting_after={len(seen) - 1}") as events:
        gate.open()
        whole = seen + await events.until()
    assert text_of(check_stream(whole)) == "one two three four"
    for after in range(len(whole)):
        assert (
            await other.all_events("GET", f"{path}?stream=true&starting_after={after}")
            == whole[after + 1 :]
        )
    await http.ok("POST", f"{path}/cancel")
    await app.reload(retention={"delta_seconds": 0.001})
    await app.sweep()
    assert (await http.ask("GET", f"{path}?stream=true")).error["param"] == "stream"
    assert text_of(await http.ok("GET", path)) == "one two three four"


async def break_off(app, *, once_sent):
    """A first call that streams some words, and then fails once `once_sent` has returned."""
    gate = Gate(2)
    app.sim.script(Reply("void words here", gate=gate, fault=Fault("drop", 2)), "The answer.")
    await gate.reached()
    await once_sent()
    gate.open()


async def has_delta(app):
    return await app.sql(
        "SELECT FROM events e JOIN sessions s ON s.id = session_id WHERE is_delta AND account_id = $1",
        app.account_id,
    )


async def test_void_text_is_invisible_when_not_streamed(tenant):
    breaking = asyncio.create_task(
        break_off(tenant, once_sent=lambda: until(lambda: has_delta(tenant)))
    )
    assert text_of(await tenant.http().create()) == "The answer."
    await breaking


async def test_a_failure_before_any_text_is_invisible_in_a_stream(tenant):
    tenant.sim.script(
        Fault("overloaded"), Reply(" ", reasoning="Hm.", fault=Fault("drop", 1)), "The answer."
    )
    response = await tenant.http().create(stream=True, reasoning={"summary": "auto"})
    assert [item["type"] for item in response["output"]] == ["message"]
    assert text_of(response) == "The answer."


@pytest.mark.parametrize("background", [True, False])
async def test_void_text_in_a_stream_is_closed_as_incomplete_and_left_out(tenant, background):
    sent = asyncio.Event()
    breaking = asyncio.create_task(break_off(tenant, once_sent=sent.wait))
    body = {"model": "sim", "input": "go", "stream": True, "background": background}
    async with tenant.http().events("POST", "/responses", body) as events:
        await events.until("response.output_text.delta")
        sent.set()
        response = check_stream(await events.until())
    await breaking
    statuses = [
        e["item"]["status"] for e in events.seen if e["type"] == "response.output_item.done"
    ]
    charges = [record.charged_micros > 0 for record in await tenant.usage()]
    if background:
        assert (statuses, text_of(response), charges) == (
            ["incomplete", "completed"],
            "The answer.",
            [False, True],
        )
    else:
        assert (statuses, response["output"], charges) == (["incomplete"], [], [False])
        assert (events.seen[-1]["type"], response["error"]["code"]) == (
            "response.failed",
            "server_error",
        )
        failure = (await turn_of(tenant, response)).failure
        assert (failure.code, failure.retryable) == ("stream_interrupted", True)


async def test_cancel_keeps_what_was_said_and_ends_its_stream(tenant):
    http, gate = tenant.http(), Gate(1)
    tenant.sim.script(Reply("one two", gate=gate), "Next.")
    made = await http.create(background=True)
    path = f"/responses/{made['id']}"
    async with http.events("GET", f"{path}?stream=true") as events:
        await events.until("response.output_text.delta")
        busy = await http.refusal(previous_response_id=made["id"])
        assert (busy.status, busy.headers["x-should-retry"]) == (409, "true")
        cancelled = await http.ok("POST", f"{path}/cancel")
        assert check_stream(await events.until()) == cancelled
    assert (cancelled["status"], text_of(cancelled), cancelled["output"][0]["status"]) == (
        "cancelled",
        "one ",
        "incomplete",
    )
    assert await http.ok("POST", f"{path}/cancel") == cancelled
    assert text_of(await http.create(previous_response_id=made["id"])) == "Next."


@pytest.mark.parametrize(
    ("store", "state"), [(True, pb.TURN_STATE_COMPLETED), (False, pb.TURN_STATE_CANCELLED)]
)
async def test_hanging_up_ends_a_turn_only_if_nobody_could_read_it(tenant, store, state):
    tenant.sim.script(Reply("one two", gate=(gate := Gate(1))))
    body = {"model": "sim", "input": "go", "stream": True, "store": store}
    async with tenant.http().events("POST", "/responses", body) as events:
        response = (await events.until("response.output_text.delta"))[0]["response"]
    if store:
        gate.open()
    assert (
        await (
            await tenant.client.session(session_of(response)).attach(
                response["turngate"]["turn_id"]
            )
        ).wait()
    ).state == state


async def test_deleting_a_sessions_last_response_deletes_the_session(tenant):
    http = tenant.http()
    tenant.sim.script("A.", Reply("B.", gate=Gate()), "C.")
    first = await http.create()
    second = await http.create(previous_response_id=first["id"], background=True)
    deleted = await http.ok("DELETE", f"/responses/{second['id']}")
    assert deleted == {"id": second["id"], "object": "response.deleted", "deleted": True}
    assert (await turn_of(tenant, second)).state == pb.TURN_STATE_CANCELLED
    assert (await http.ask("GET", f"/responses/{second['id']}")).status == 404
    assert await http.ok("GET", f"/responses/{first['id']}") == first
    await http.ok("DELETE", f"/responses/{first['id']}")
    assert await tenant.client.list_sessions() == []
    assert (await http.refusal(previous_response_id=first["id"])).error[
        "code"
    ] == "previous_response_not_found"


async def test_an_idempotency_key_gives_one_turn_and_the_same_response(tenant):
    http, key = tenant.http(), {"idempotency-key": "order-7"}
    tenant.sim.script("Once.")
    answers = await asyncio.gather(*(http.refusal(headers=key) for _ in range(4)))
    assert [(a.status, a.body) for a in answers] == [(200, answers[0].body)] * 4
    other = await http.refusal("something else", headers=key)
    assert (other.status, other.headers["x-should-retry"], len(tenant.sim.requests)) == (
        409,
        "false",
        1,
    )


async def test_an_sdks_retry_gets_the_first_trys_turn_but_a_new_request_does_not(tenant):
    http = tenant.http()
    tenant.sim.script("First.", "Second.", "Third.")

    async def answer_to(retries):
        return text_of((await http.refusal(headers={"x-stainless-retry-count": str(retries)})).body)

    assert [await answer_to(n) for n in (1, 2, 0, 1)] == ["First.", "First.", "Second.", "Second."]
    await tenant.sql(
        """UPDATE single_events SET time = time - interval '2 minutes'
           WHERE session_id IN (SELECT id FROM sessions WHERE account_id = $1)""",
        tenant.account_id,
    )
    assert await answer_to(1) == "Third."


async def test_a_failed_turn_is_retried_only_if_no_tool_can_have_had_an_effect(tenant):
    await tenant.client.put_agent("doer", pb.Agent(tools=[{"name": "echo"}]))
    http, retry = tenant.http(), {"x-stainless-retry-count": "1"}
    tenant.sim.script(*["Not JSON."] * 3, '{"city": "Oslo"}')
    failed = await http.refusal(text=CITY)
    assert (failed.status, failed.error["code"], failed.headers["x-should-retry"]) == (
        500,
        "output_invalid",
        "true",
    )
    assert (await http.refusal(text=CITY, headers=retry)).status == 200
    tenant.sim.script(Reply("", [Call("echo", {"text": "hi"})]), *["Not JSON."] * 3)
    for headers in (None, retry):
        failed = await http.refusal(model="doer", text=CITY, headers=headers)
        assert (failed.status, failed.headers["x-should-retry"]) == (500, "false")
    assert len(tenant.sim.requests) == 8


@either_way
async def test_a_foreground_request_fails_at_once_on_a_budget_and_says_which(
    tenant, stream, monkeypatch
):
    monkeypatch.setattr("turngate.api.http.following.HOLD_SECONDS", 600)
    limit = pb.Limit(
        scope="LIMIT_SCOPE_USER",
        subject="ada",
        meter="LIMIT_METER_COST",
        period="LIMIT_PERIOD_DAY",
        amount=1,
    )
    made = (await tenant.call("SetLimit", limit=limit)).limit
    answer = await tenant.http().refusal(user="ada", stream=stream)
    assert (answer.status, answer.error["code"], answer.headers["x-should-retry"]) == (
        429,
        "insufficient_quota",
        "false",
    )
    assert f"the user's daily cost limit ({made.id})" in answer.error["message"]
    broke = await tenant.new_account(f"{tenant.account_id}-broke", 0)
    assert (await tenant.http(broke.key).refusal(stream=stream)).error[
        "code"
    ] == "insufficient_quota"

    tenant.sim.script("Paid for.")
    waiting = await tenant.http().create(user="ada", background=True)

    async def is_parked():
        return (await turn_of(tenant, waiting)).wait_reason == pb.WAIT_REASON_BUDGET

    await until(is_parked)
    await tenant.call("DeleteLimit", limit_id=made.id)
    assert text_of(await ended(tenant.http(), waiting)) == "Paid for."


async def test_a_budget_that_runs_out_in_an_answer_or_is_held_by_others_is_named_too(tenant):
    poor = tenant.http((await tenant.new_account(f"{tenant.account_id}-poor", 3_000)).key)
    tenant.sim.script(Reply("It begins", finish="length", gate=(gate := Gate(1))))
    first = poor.later(stream=True)
    await gate.reached()
    second = await poor.refusal()
    assert (second.status, second.headers["x-should-retry"]) == (429, "true")
    assert "calls in flight to release the account's balance" in second.error["message"]
    await until(
        lambda: tenant.sql(
            "SELECT FROM delta_runs d JOIN sessions s ON s.id = session_id WHERE account_id LIKE $1",
            f"{tenant.account_id}-poor",
        )
    )
    gate.open()
    assert "the account's balance ran out" in (await first)["error"]["message"]


async def test_a_long_input_is_compacted_unless_truncation_is_disabled(deploy):
    app = await deploy(models={"sim": {"context_window": 4_000}})
    said = [{"role": role, "content": "word " * 400} for role in ("user", "assistant") * 6] + [
        user("So?")
    ]
    app.sim.context_window = 4_000
    refused = await app.http().refusal(said, truncation="disabled")
    assert (refused.status, refused.error["code"]) == (400, "context_length_exceeded")
    assert text_of(await app.http().create(said)) == "You said: So?"


async def test_identical_requests_that_were_told_to_retry_each_get_a_turn_of_their_own(deploy):
    app = await deploy(limits={"requests_per_second": 4})
    app.sim.script(*(f"Sample {n}." for n in range(8)))
    async with AsyncOpenAI(
        base_url=f"{app.http_url}/v1", api_key=app.client.key, max_retries=20
    ) as sdk:
        samples = await asyncio.gather(*(sdk.responses.create(input="A joke") for _ in range(8)))
    assert sorted(each.output_text for each in samples) == [f"Sample {n}." for n in range(8)]
    await until(lambda: app.client.list_sessions(), ignoring=TurngateError)


async def test_the_same_words_to_a_busy_conversation_are_not_taken_for_its_retry(tenant):
    http, gate = tenant.http(), Gate()
    conversation = (await http.ok("POST", "/conversations", {}))["id"]
    tenant.sim.script(Reply("First.", gate=gate), "Second.")

    def send(retries):
        headers = {"x-stainless-retry-count": str(retries)}
        return http.refusal("next", headers, conversation=conversation)

    noted = (
        "SELECT FROM refused_tries WHERE count > 0 AND expire_time > $1::timestamptz + '1 minute'"
    )
    [(started,)] = await tenant.sql("SELECT now()")
    first = asyncio.create_task(send(0))
    await gate.reached()
    assert (await send(0)).status == 409
    await until(lambda: tenant.sql(noted, started))
    gate.open()
    assert text_of((await first).body) == "First."
    assert [text_of((await send(retries)).body) for retries in (1, 2)] == ["Second."] * 2


async def test_a_retry_of_a_stream_that_was_hung_up_on_and_not_stored_starts_anew(tenant):
    http, gate = tenant.http(), Gate(1)
    tenant.sim.script(Reply("Too late.", gate=gate), "In time.")
    body = {"input": "go", "stream": True, "store": False}
    async with http.events("POST", "/responses", body) as events:
        [created] = await events.until("response.created")
    turn_id = created["response"]["turngate"]["turn_id"]
    await tenant.closed(await tenant.turn(turn_id))
    retry = {"x-stainless-retry-count": "1"}
    events = await http.all_events("POST", "/responses", body, headers=retry)
    assert text_of(events[-1]["response"]) == "In time."


async def test_a_request_without_a_model_goes_on_with_the_agent_of_the_last_response(tenant):
    asking = pb.ToolRef(name="echo", policy=pb.TOOL_POLICY_ASK)
    await tenant.client.put_agent("helper", pb.Agent(instructions="Be kind.", tools=[asking]))
    http = tenant.http()
    tenant.sim.script(Reply("", [Call("echo", {"text": "heard"})]), "Done.", "Again.")
    asked = await http.create(model="helper")
    answer = {"type": "mcp_approval_response", "approval_request_id": asked["output"][0]["id"]}
    done = await http.create(
        [answer | {"approve": True}], model=None, previous_response_id=asked["id"]
    )
    again = await http.create("more", model=None, previous_response_id=done["id"])
    assert [each["model"] for each in (done, again)] == ["helper"] * 2
    assert all("Be kind." in request.instructions for request in tenant.sim.requests)
    history = await tenant.client.session(done["turngate"]["session_id"]).history()
    assert [i.tool_result.result.is_error for i in history if i.HasField("tool_result")] == [False]


async def test_a_response_names_the_model_and_records_the_agent_version_that_it_ran(tenant):
    assert (await tenant.http().create(model=None))["model"] == "sim"
    await tenant.client.put_agent("helper", pb.Agent(instructions="One."))
    session = await tenant.client.create_session(agent_name="helper")
    await tenant.client.put_agent("helper", pb.Agent(instructions="Two."))
    response = await tenant.http().create(model=None, conversation=session.id)
    turn = await tenant.turn(response["turngate"]["turn_id"])
    assert (response["model"], turn.agent_version) == ("helper", 2)


async def test_no_retry_is_asked_for_if_an_earlier_part_of_the_turn_ran_a_tool(tenant):
    await tenant.client.put_agent("doer", pb.Agent(tools=[{"name": "echo"}]))
    http, body = tenant.http(), {"model": "doer", "tools": [WEATHER], "text": CITY}
    tenant.sim.script(Reply("", [Call("echo", {"text": "hi"})]), asks("Oslo"), *["Not JSON."] * 3)
    asked = await http.create([user("go")], **body)
    failed = await http.refusal([user("go"), *asked["output"], *outputs(asked, "cold")], **body)
    assert (failed.error["code"], failed.headers["x-should-retry"]) == ("output_invalid", "false")


async def test_references_cannot_multiply_a_small_request(tenant, monkeypatch):
    http = tenant.http()
    tenant.sim.script("a" * 600, "b" * 600)
    one, other = [{"id": (await http.create())["output"][0]["id"]} for _ in range(2)]
    monkeypatch.setattr(limits, "REFERRED_BYTES", 1000)
    for second, cause in ((one, "twice"), (other, "1000 bytes at most")):
        refused = await http.refusal([user("x"), one, second, user("y")])
        assert (refused.status, cause in refused.error["message"]) == (400, True)
