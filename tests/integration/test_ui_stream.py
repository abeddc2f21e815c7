"""The UI message stream, as the Vercel AI SDK's own chat takes it."""

import asyncio
import base64
from contextlib import asynccontextmanager

import aiohttp
import pytest

from support.node import node_program
from support.tools import picture
from support.waiting import seen, until
from turngate.client import pb
from turngate.testing import Call, Fault, Gate, Reply

GUARDED = pb.ToolRef(name="lookup", policy=pb.TOOL_POLICY_ASK)


class Page:
    def __init__(self, app, session, token, exchange):
        self.http, self.path, self._exchange = app.http(token), f"/ui/{session.id}", exchange

    async def do(self, command, given=None, error=None):
        """Returns the last message's parts, in brief."""
        state = await self._exchange(command, given)
        assert error in state["error"] if error else state["error"] is None
        self.messages = state["messages"]
        return brief(self.messages[-1]) if self.messages else []

    async def stored(self, query=""):
        return await self.http.ok("GET", f"{self.path}/messages?{query}")

    async def reload(self):
        return await self.do("load", (await self.stored())["messages"])


def brief(message):
    return [
        part.get("text")
        or ((part["type"], part["state"]) if "toolCallId" in part else part["type"])
        for part in message["parts"]
        if part["type"] != "step-start"
    ]


@asynccontextmanager
async def opened(app, session, key=None, **token):
    key = key or await session.create_token(user="ada", **token)
    async with node_program("chat.ts", app.http_url, key, session.id) as exchange:
        yield Page(app, session, key, exchange)


def said(text, message_id="m1"):
    return {
        "messages": [{"id": message_id, "role": "user", "parts": [{"type": "text", "text": text}]}]
    }


async def test_a_streamed_message_has_the_parts_that_a_reload_gives(tenant):
    session = await tenant.session("echo", "screenshot", "explode")
    calls = [Call("echo", {"text": '{"__proto__": 1}'}), Call("explode", {"politely": True})]
    tenant.sim.script(
        Reply("Let me see.", calls, "Hm."), Reply("", [Call("screenshot")]), "It is **fine**."
    )
    upload = {
        "type": "file",
        "mediaType": "text/csv",
        "filename": "a.csv",
        "url": "data:text/csv,a%2Cb",
    }
    image = {
        "type": "file",
        "mediaType": "image/png",
        "url": f"data:;base64,{base64.b64encode(picture()).decode()}",
    }
    async with opened(tenant, session) as page:
        streamed = await page.do("send", {"text": "Look.", "files": [upload, image]})
        live = page.messages[-1]
        assert streamed == await page.reload()
    assert streamed == [
        *(
            "Hm.",
            "Let me see.",
            ("tool-echo", "output-available"),
            ("tool-explode", "output-error"),
        ),
        *(("tool-screenshot", "output-available"), "file", "It is **fine**."),
    ]
    question, answer = page.messages
    assert [part["type"] for part in answer["parts"]] == [part["type"] for part in live["parts"]]
    assert answer["id"] == live["id"] == question["metadata"]["turnId"]
    assert (
        "a,b" in tenant.sim.requests[0].last.text and (await tenant.turn(live["id"])).user == "ada"
    )
    async with (
        aiohttp.ClientSession() as browser,
        browser.get(question["parts"][0]["url"]) as download,
    ):
        assert (await download.read(), question["parts"][0]["filename"]) == (b"a,b", "a.csv")


@pytest.mark.parametrize("reloads", [False, True])
async def test_approvals_and_questions_end_a_stream_and_their_answers_go_on_in_the_same_message(
    tenant, reloads
):
    session = await tenant.session(GUARDED, "ask_user")
    lookups = [Call("lookup", {"key": key}) for key in "ab"]
    tenant.sim.script(
        Reply("May I?", lookups), Reply("", [Call("ask_user", {"question": "Why?"})]), "Done."
    )
    async with opened(tenant, session, may_approve=True) as page:
        asking = ["May I?", *[("tool-lookup", "approval-requested")] * 2]
        assert await page.do("send", {"text": "go"}) == asking
        if reloads:
            assert await page.reload() == await page.do("resume") == asking
        for part, approved in zip(page.messages[-1]["parts"][-2:], (True, False), strict=True):
            await page.do(
                "approve",
                {"id": part["approval"]["id"], "approved": approved, "reason": "Private."},
            )
        decided = ["May I?", ("tool-lookup", "output-available"), ("tool-lookup", "output-denied")]
        assert await page.do("send") == [*decided, ("tool-ask_user", "input-available")]
        if reloads:
            await page.reload()
            assert await page.do("resume") == [*decided, ("tool-ask_user", "input-available")]
        question = page.messages[-1]["parts"][-1]
        assert question["providerExecuted"] is False
        await page.do(
            "answer",
            {"tool": "ask_user", "toolCallId": question["toolCallId"], "output": "Because."},
        )
        assert await page.do("send") == [*decided, ("tool-ask_user", "output-available"), "Done."]
        assert len(page.messages) == 2
    assert [m.text[-8:] for m in tenant.sim.requests[-1].messages[3:]] == [
        "Private.",
        "",
        "Because.",
    ]
    assert {each.resolved_by for each in await tenant.events(session.id, "action_resolved")} == {
        "ada"
    }


async def test_a_token_that_may_not_approve_can_wait_for_someone_who_may(tenant):
    session = await tenant.session(GUARDED)
    tenant.sim.script(Reply("", [Call("lookup", {"key": "a"})]), "Done.")
    async with opened(tenant, session) as page:
        await page.do("send", {"text": "go"})
        approval = page.messages[-1]["parts"][-1]["approval"]
        assert approval["descriptor"] == {"mayApprove": False}
        await page.do("approve", {"id": approval["id"], "approved": True})
        await page.do("send", error="may not approve")
        async with page.http.events("GET", f"{page.path}/stream?wait=true") as events:
            await events.until("data-wait")
            await tenant.call(
                "ResolveAction", action_id=approval["id"], approval={"approved": True}
            )
            assert (await events.until())[-1]["finishReason"] == "stop"


async def test_a_backends_function_is_waited_for_with_a_token_and_handed_over_with_a_key(tenant):
    session = await tenant.session(caller_tools=[{"name": "order"}])
    tenant.sim.script(*[Reply("", [Call("order")]), "Done."] * 2)
    async with opened(tenant, session) as page:
        sending = asyncio.create_task(page.do("send", {"text": "go"}))
        [turn] = await until(lambda: tenant.client.list_turns(states=[pb.TURN_STATE_WAITING]))
        await tenant.call(
            "ResolveAction",
            action_id=turn.pending_actions[0].id,
            tool_result={"content": [{"text": "7"}]},
        )
        assert await sending == [("tool-order", "output-available"), "Done."]
    async with opened(tenant, session, tenant.client.key) as page:
        assert await page.do("send", {"text": "again"}) == [("tool-order", "input-available")]
        call_id = page.messages[-1]["parts"][-1]["toolCallId"]
        await page.do("answer", {"tool": "order", "toolCallId": call_id, "output": {"id": 7}})
        assert await page.do("send") == [("tool-order", "output-available"), "Done."]
    assert tenant.sim.requests[-1].last.text == '{"id": 7}'


async def test_void_text_is_taken_back_and_steering_shows_in_the_answer(tenant):
    session, gate = await tenant.session("echo"), Gate(2)
    first = Reply("Kept.", [Call("echo", {"text": "hi"})])
    tenant.sim.script(
        first,
        Reply("void words here", reasoning="Void.", gate=gate, fault=Fault("drop", 2)),
        "The answer.",
    )
    async with opened(tenant, session) as page:
        sending = asyncio.create_task(page.do("send", {"text": "go"}))
        await gate.reached()

        async def is_stored():
            return any(
                "void" in delta.text for delta in await tenant.events(session.id, "text_delta")
            )

        await until(is_stored)
        await session.start("Also this.", if_busy=pb.IF_BUSY_STEER)
        gate.open()
        expected = ["Kept.", ("tool-echo", "output-available"), "data-steering", "The answer."]
        assert await sending == await page.reload() == expected


async def test_a_reload_in_mid_stream_gets_the_answer_once_even_if_it_ends_meanwhile(tenant):
    session, gate = await tenant.session("echo"), Gate(1)
    tenant.sim.script(
        Reply("First.", [Call("echo", {"text": "hi"})]), Reply("one two three", gate=gate)
    )
    run = await session.start("go")
    await gate.reached()
    async with opened(tenant, session) as page:
        assert (await page.stored())["activeTurnId"] == run.turn.id
        assert await page.reload() == ["First.", ("tool-echo", "output-available")]
        gate.open()
        await run.result()
        assert (await page.http.ask("GET", f"{page.path}/stream")).status == 204
        assert await page.do("resume", f"turn={run.turn.id}") == [
            "First.",
            ("tool-echo", "output-available"),
            "one two three",
        ]
        assert len(page.messages) == 2


async def test_stop_keeps_what_was_said_and_a_failure_is_an_error(tenant):
    session = await tenant.session()
    http, path = tenant.http(await session.create_token()), f"/ui/{session.id}"
    tenant.sim.script(Reply("one two", gate=Gate(1)))
    async with http.events("POST", path, said("go")) as events:
        assert events.response.headers["x-vercel-ai-ui-message-stream"] == "v1"
        await events.until("text-delta")
        assert (await http.ask("POST", f"{path}/cancel")).status == 204
        assert [chunk["type"] for chunk in await events.until()][-3:] == [
            "text-end",
            "finish-step",
            "abort",
        ]
    assert brief((await http.ok("GET", f"{path}/messages"))["messages"][-1]) == ["one "]
    tenant.sim.respond = lambda _: Fault("server_error")
    last = (await http.all_events("POST", path, said("again", "m2")))[-1]
    assert last == {"type": "error", "errorText": "provider_unavailable: provider unavailable"}
    assert (await http.ok("GET", f"{path}/messages"))["error"] == last["errorText"]


async def test_a_message_that_is_sent_again_makes_one_turn_and_history_is_never_rewritten(tenant):
    session = await tenant.session()
    async with opened(tenant, session) as page:
        await page.do("send", {"text": "go"})
        sent = {"messages": page.messages[:1]}
        assert (await page.http.all_events("POST", page.path, sent))[0][
            "messageId"
        ] == page.messages[1]["id"]
        await page.do("regenerate", error="fork the session")
        await page.do(
            "send", {"text": "other", "messageId": page.messages[0]["id"]}, error="fork the session"
        )
        remote = {"type": "file", "mediaType": "image/png", "url": f"{tenant.sim.url}/models"}
        await page.do("send", {"files": [remote]}, error="never fetched")
    assert len(await tenant.client.list_turns()) == len(tenant.sim.requests) == 1


async def test_a_new_message_in_place_of_an_answer_is_not_kept_waiting(tenant):
    session = await tenant.session("ask_user")
    tenant.sim.script(Reply("", [Call("ask_user", {"question": "Why?"})]), "All right.")
    async with opened(tenant, session) as page:
        await page.do("send", {"text": "go"})
        assert await page.do("send", {"text": "Never mind."}) == ["All right."]


async def test_a_wait_is_announced_and_input_that_is_not_taken_yet_is_listed(tenant):
    session = await tenant.client.create_session(max_cost_micros=1)
    http, path = tenant.http(await session.create_token()), f"/ui/{session.id}"
    async with http.events("POST", path, said("one")) as events:
        assert (await events.until("data-wait"))[-1] == {
            "type": "data-wait",
            "data": {"reason": "budget"},
            "transient": True,
        }
    await session.start("two")
    assert [
        brief(message) for message in (await http.ok("GET", f"{path}/messages"))["messages"]
    ] == [["one"], ["two"]]


async def test_a_delegates_approval_is_asked_for_in_its_parents_message(tenant):
    session = await tenant.session(
        sub_agents=[pb.SubAgent(name="helper", agent=pb.Agent(tools=[GUARDED]))]
    )
    delegate = Call("delegate", {"agent": "helper", "task": "Look."})
    tenant.sim.script(
        Reply("", [delegate]), Reply("", [Call("lookup", {"key": "a"})]), "Found.", "Done."
    )
    async with opened(tenant, session, may_approve=True) as page:
        await page.do("send", {"text": "go"})
        await page.do(
            "approve", {"id": page.messages[-1]["parts"][-1]["approval"]["id"], "approved": True}
        )
        assert await page.do("send") == [
            ("tool-delegate", "output-available"),
            ("tool-lookup", "output-available"),
            "Done.",
        ]


@pytest.mark.parametrize("limit", [2, 5, 9, 100])
async def test_earlier_messages_come_in_pages_that_lose_and_repeat_nothing(tenant, limit):
    session = await tenant.session("echo")
    for steps in (0, 3, 1):
        tenant.sim.script(
            *[Reply(f"Step {n}.", [Call("echo", {"text": "hi"})]) for n in range(steps)], "End."
        )
        await seen(await session.start(f"{steps} steps"), "message_completed", steps + 1)
    http, path = tenant.http(await session.create_token()), f"/ui/{session.id}/messages"
    whole, pages, before = (await http.ok("GET", path))["messages"], [], ""
    while before is not None:
        page = await http.ok("GET", f"{path}?limit={limit}&before={before}")
        pages, before = page["messages"] + pages, page["before"]
    assert [part for message in pages for part in message["parts"]] == [
        part for message in whole for part in message["parts"]
    ]
    assert (len(whole), len({message["id"] for message in pages})) == (6, len(pages))


async def test_a_message_behind_another_turn_says_that_it_waits(tenant):
    session, gate = await tenant.session(), Gate()
    tenant.sim.script(Reply("First.", gate=gate), "Second.")
    await session.start("a")
    await gate.reached()
    message = {"message": {"role": "user", "parts": [{"type": "text", "text": "b"}]}}
    async with tenant.http().events("POST", f"/ui/{session.id}", message) as events:
        await events.until("data-wait")
        gate.open()
        waits = [e["data"]["reason"] for e in await events.until() if e["type"] == "data-wait"]
    assert waits == ["queued", None]
