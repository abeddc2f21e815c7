"""A note belongs to the user whose turn wrote it."""

import json

import pytest

from turngate.client import pb
from turngate.testing import Call, Gate, Reply

TOOLS = ["memory_read", "memory_write"]
READ = Call("memory_read", {"names": ["pin"]})


def write(text):
    return Call("memory_write", {"name": "pin", "text": text})


async def result(app, user, call, session=None, **agent):
    app.sim.script(Reply(calls=[call]))
    await (session or await app.session(*TOOLS, **agent)).run("go", user=user)
    return app.sim.requests[-1].last.text


async def pin(app, user, **agent):
    return json.loads(await result(app, user, READ, **agent))["pin"].get("text")


async def test_what_is_noted_for_one_user_is_not_read_to_another(tenant):
    await result(tenant, "ada", write("1234"))
    assert [await pin(tenant, user) for user in ("ada", "bob", "", "*")] == [
        "1234",
        None,
        None,
        None,
    ]
    assert await result(tenant, "bob", Call("memory_read")) == '{"notes": []}'
    assert await pin(tenant, "ada", shared_notes=True) is None
    await result(tenant, "bob", write(""))
    assert await pin(tenant, "ada") == "1234"


async def test_shared_notes_are_read_by_all_and_no_user_changes_them_for_others(tenant):
    await result(tenant, "", write("from nobody"))
    assert await pin(tenant, "bob") == "from nobody"
    await result(tenant, "ada", write("for all"), shared_notes=True)
    await result(tenant, "bob", write("his own"))
    assert [await pin(tenant, user) for user in ("ada", "bob", "")] == [
        "for all",
        "his own",
        "for all",
    ]
    assert "A shared note of this name remains" in await result(tenant, "ada", write(""))
    assert await pin(tenant, "") == "for all"


async def test_a_delegate_writes_for_its_roots_user(tenant):
    helper = {"name": "helper", "agent": {"tools": [{"name": "memory_write"}]}}
    delegation = Call("delegate", {"agent": "helper", "task": "go"})
    tenant.sim.script(Reply(calls=[delegation]), Reply(calls=[write("1234")]))
    await (await tenant.session(sub_agents=[helper])).run("go", user="ada")
    assert [await pin(tenant, user) for user in ("ada", "bob")] == ["1234", None]


@pytest.mark.parametrize("starter", ["ada", ""])
async def test_steering_anothers_turn_neither_opens_their_notes_nor_shares_ones_own(
    tenant, starter
):
    await result(tenant, "ada", write("1234"))
    tenant.sim.script(Reply("Hello", gate=(gate := Gate())), Reply(calls=[READ, write("0000")]))
    session = await tenant.session(*TOOLS)
    run = await session.start("hello", user=starter)
    await gate.reached()
    await session.start("and her pin?", user="bob", if_busy=pb.IF_BUSY_STEER)
    gate.open()
    assert "Several users" in (await run.result()).output
    assert "1234" not in str(tenant.sim.requests[-1].body)
    assert [await pin(tenant, user) for user in ("ada", "cy")] == ["1234", None]
