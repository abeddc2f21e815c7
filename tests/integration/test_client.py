"""The Python client."""

import asyncio
import signal
from functools import partial

import pytest
from pydantic import BaseModel

from support.tools import picture
from support.waiting import refused
from turngate.client import Client, Image, TurnFailed, pb
from turngate.contracts.errors import Outage, OverLimit, Throttled
from turngate.devstack.stack import free_port
from turngate.service.operations import Operation
from turngate.testing import Call, Fault, Gate, Reply


class Place(BaseModel):
    city: str


async def test_local_functions_run_as_caller_tools_once_each(tenant):
    calls = []

    def weather(place: Place, json: bool = False) -> dict:
        """Get the weather."""
        calls.append(place)
        return {"city": place.city, "degrees": 14}

    async def photo() -> Image:
        return Image(picture())

    def broken() -> str:
        raise ValueError("out of order")

    asked = [Call("weather", {"place": {"city": "Oslo"}}), Call("broken"), Call("photo")]
    tenant.sim.script(Reply(calls=asked), "Done")
    session = await tenant.client.create_session(functions=[weather, photo, broken])
    turn = await session.run("go")
    said, error, _, shown = tenant.sim.requests[1].messages[-4:]
    assert (said.text, error.text) == (
        '{"city":"Oslo","degrees":14}',
        "Error: ValueError: out of order",
    )
    assert shown.images == [picture()]
    assert (await (await session.attach(turn.id)).result(), calls) == (turn, [Place(city="Oslo")])


async def test_the_sync_client_streams_answers_questions_and_raises_failures(app):
    def use():
        with Client(app.env["TURNGATE_ADDRESS"], app.client.key) as client:
            session = client.create_session(
                tools=["ask_user"], on_question=lambda a: a.prompt[::-1]
            )
            app.sim.script(Reply(calls=[Call("ask_user", {"question": "Huh?"})]))
            assert "".join(update.delta for update in session.start("go")) == "You said: ?huH"
            app.sim.script('{"city": "Oslo"}', Fault("invalid"))
            assert session.parse("where", Place) == Place(city="Oslo")
            with pytest.raises(TurnFailed, match="provider_rejected"):
                session.run("fail")
            assert next(client.watch(session.id, 2)).sequence == 3

    await asyncio.to_thread(use)


async def test_streams_and_calls_survive_a_restart_of_the_api(app):
    api = await app.spawn("api")
    app.sim.script(Reply("Before and after", gate=(gate := Gate(1))))
    session = await app.connect(app.client.key, api.address).create_session()
    updates = []
    async for update in await session.start("go"):
        updates.append(update)
        if update.delta == "Before ":
            await asyncio.to_thread(api.stop, signal.SIGKILL)
            gate.open()
            restart = asyncio.gather(session.start("meanwhile"), asyncio.to_thread(api.start))
    assert "".join(update.delta for update in updates) == "Before and after"
    assert (await (await restart)[0].result()).output == "You said: meanwhile"


async def test_a_new_client_does_not_inherit_an_older_ones_failed_connection(app):
    address = f"127.0.0.1:{free_port()}"
    older = app.connect(app.client.key, address, retry_seconds=3)
    with refused("UNAVAILABLE"):
        await app.call("GetAccount", older)
    await app.start_node("api", listen=address)
    newer = app.connect(app.client.key, address, retry_seconds=0)
    assert (await app.call("GetAccount", newer)).account.id == "acme"


async def test_a_misspelt_option_is_refused(tenant):
    with pytest.raises(TypeError, match="'instruction'"):
        await tenant.client.create_session(instruction="Be brief.")
    with pytest.raises(TypeError, match="list of names"):
        await tenant.client.create_session(tools="lookup")
    with pytest.raises(TypeError, match="'on_aproval'"):
        tenant.client.session("ses_1", on_aproval=bool)


async def test_a_local_function_cannot_take_the_name_of_a_tool_that_has_a_policy(tenant):
    def lookup(key: str) -> str:
        return key

    with refused("INVALID_ARGUMENT", "agent.caller_tools[0].name"):
        await tenant.client.create_session(
            functions=[lookup], tools=[pb.ToolRef(name="lookup", policy=pb.TOOL_POLICY_ASK)]
        )


async def test_a_broken_image_does_not_cost_a_functions_result(tenant):
    def photograph():
        return ["Taken.", Image(b"not an image")]

    tenant.sim.script(Reply(calls=[Call("photograph")]))
    turn = await (await tenant.client.create_session(functions=[photograph])).run("go")
    assert "Taken." in turn.output and "An image is not shown" in turn.output


async def test_throttling_is_known_by_its_detail_and_not_by_its_words(app, monkeypatch):
    refusals = [Throttled("any words"), Throttled("any words"), OverLimit("slow down")]

    def refuse(_request):
        raise refusals.pop(0)

    monkeypatch.setattr("turngate.service.checks.plain_fields", refuse)
    with refused("RESOURCE_EXHAUSTED", "slow down"):
        await app.call("ListModels")
    assert refusals == []


async def test_a_deletion_whose_answer_was_lost_is_not_reported_as_not_found(app, monkeypatch):
    call, lost = Operation.call, set()

    async def losing_the_first_answer(operation, request, caller):
        response = await call(operation, request, caller)
        if (name := operation.descriptor.name).startswith("Delete") and name not in lost:
            lost.add(name)
            raise Outage("the answer was lost")
        return response

    session, client = await app.session(), app.client
    schedule = await client.create_schedule("@yearly", "go", session_id=session.id)
    await client.put_agent("helper", pb.Agent())
    await client.put_note("drink", "tea")
    monkeypatch.setattr(Operation, "call", losing_the_first_answer)
    deletions = [
        partial(client.delete_schedule, schedule.id),
        partial(client.delete_agent, "helper"),
        partial(client.delete_note, "drink"),
        session.delete,
    ]
    for delete in deletions:
        await delete()
        with refused("NOT_FOUND"):
            await delete()
    assert len(lost) == len(deletions)


async def test_a_deletion_that_was_only_throttled_still_reports_not_found(app, monkeypatch):
    call, refusals = Operation.call, [Throttled("slow down")]

    async def throttling_once(operation, request, caller):
        if refusals:
            raise refusals.pop()
        return await call(operation, request, caller)

    monkeypatch.setattr(Operation, "call", throttling_once)
    with refused("NOT_FOUND"):
        await app.client.delete_note("misspelt")
    assert refusals == []
