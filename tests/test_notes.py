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


async def test_what_is_noted_for_one_user_is_not_read_to_another(app):
    await result(app, "ada", write("1234"))
    assert [await pin(app, user) for user in ("ada", "bob", "", "*")] == ["1234", None, None, None]
    assert await result(app, "bob", Call("memory_read")) == '{"notes": []}'
    assert await pin(app, "ada", shared_notes=True) is None
    await result(app, "bob", write(""))
    assert await pin(app, "ada") == "1234"


async def test_shared_notes_are_read_by_all_and_no_user_changes_them_for_others(app):
    await result(app, "", write("from nobody"))
    assert await pin(app, "bob") == "from nobody"
    await result(app, "ada", write("for all"), shared_notes=True)
    await result(app, "bob", write("his own"))
    assert [await pin(app, user) for user in ("ada", "bob", "")] == [
        "for all",
        "his own",
        "for all",
    ]
    assert "A shared note of this name remains" in await result(app, "ada", write(""))
    assert await pin(app, "") == "for all"


async def test_a_delegate_writes_for_its_roots_user(app):
    helper = {"name": "helper", "agent": {"tools": [{"name": "memory_write"}]}}
    delegation = Call("delegate", {"agent": "helper", "task": "go"})
    app.sim.script(Reply(calls=[delegation]), Reply(calls=[write("1234")]))
    await (await app.session(sub_agents=[helper])).run("go", user="ada")
    assert [await pin(app, user) for user in ("ada", "bob")] == ["1234", None]


@pytest.mark.parametrize("starter", ["ada", ""])
async def test_steering_anothers_turn_neither_opens_their_notes_nor_shares_ones_own(app, starter):
    await result(app, "ada", write("1234"))
    app.sim.script(Reply("Hello", gate=(gate := Gate())), Reply(calls=[READ, write("0000")]))
    session = await app.session(*TOOLS)
    run = await session.start("hello", user=starter)
    await gate.reached()
    await session.start("and her pin?", user="bob", if_busy=pb.IF_BUSY_STEER)
    gate.open()
    assert "Several users" in (await run.result()).output
    assert "1234" not in str(app.sim.requests[-1].body)
    assert [await pin(app, user) for user in ("ada", "cy")] == ["1234", None]
