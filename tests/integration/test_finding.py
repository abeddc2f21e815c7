"""Finding sessions, turns and history."""

import json
import random
from datetime import UTC, datetime

import pytest

from support.waiting import refused, until
from turngate.client import pb
from turngate.db.queries import session_lists
from turngate.testing import Call, Reply

ASK = Reply(calls=[Call("ask_user", {"question": "Which?"})])


async def ids(app, rpc, field, **fields):
    """Through pages of two."""
    request = getattr(pb, f"{rpc}Request")(page_size=2, **fields)
    return [
        each.id
        for each in await app.client.list_all(getattr(app.client.turns, rpc), request, field)
    ]


@pytest.mark.parametrize("few", [1000, 4])
async def test_every_filter_and_order_lists_exactly_the_sessions_that_match(app, monkeypatch, few):
    monkeypatch.setattr(
        session_lists, "_RAREST", session_lists._RAREST.replace("<= 1000", f"<= {few}")
    )
    chance, by_activity, facts = random.Random(1), [], {}

    def some_labels():
        return {
            key: chance.choice(["1", "'%"])
            for key in chance.sample(["a", "b", "é"], chance.randrange(4))
        }

    await (await app.new_account("other", 1)).create_session(user="ada", labels={"a": "1"})
    for _ in range(30):
        about = {"user": chance.choice(["", "ada", "bob"]), "workspace": chance.choice(["", "w"])}
        session = await app.client.create_session(labels=(labels := some_labels()), **about)
        facts[session.id] = about | {"labels": labels}
        by_activity.append(session)
    for session in chance.sample(by_activity, 12):
        by_activity.remove(session)
        if (luck := chance.random()) < 0.2:
            await session.delete()
            continue
        by_activity.append(session)
        if luck < 0.6:
            await session.run("Hello")
        else:
            facts[session.id]["labels"] = labels = some_labels() | {"new": "1"}
            await session.update(labels=labels)
    newest = [session.id for session in reversed(by_activity)]
    for _ in range(30):
        wanted = {"user": chance.choice(["", "ada"]), "workspace": chance.choice([None, "", "w"])}
        labels = dict(list(some_labels().items())[:2])
        expected = [
            each
            for each in newest
            if wanted["user"] in ("", facts[each]["user"])
            and wanted["workspace"] in (None, facts[each]["workspace"])
            and labels.items() <= facts[each]["labels"].items()
        ]
        for order_by, in_order in (("update_time", expected), ("", sorted(expected, reverse=True))):
            assert (
                await ids(
                    app, "ListSessions", "sessions", order_by=order_by, labels=labels, **wanted
                )
                == in_order
            )
    with refused("INVALID_ARGUMENT", "order_by"):
        await app.call("ListSessions", order_by="title")
    with refused("INVALID_ARGUMENT", "page_token"):
        token = (await app.call("ListSessions", page_size=1)).next_page_token
        await app.call("ListSessions", order_by="update_time", page_token=token)


async def test_one_call_says_what_is_waiting_for_a_user(app):
    helper = pb.SubAgent(name="helper", agent=pb.Agent(tools=[{"name": "ask_user"}]))
    delegate = Reply(calls=[Call("delegate", {"agent": "helper", "task": "Ask"})])
    runs = []
    for user, script in [
        ("ada", [ASK]),
        ("bob", [ASK]),
        ("ada", ["Done"]),
        ("ada", [delegate, ASK]),
        ("ada", [ASK]),
    ]:
        app.sim.script(*script)
        runs.append(
            run := await (await app.session("ask_user", sub_agents=[helper])).start("go", user=user)
        )
        await (run.result() if script == ["Done"] else until_asked(app, run))
    await runs.pop().session.delete()
    first, bobs, done, delegating = (run.turn.id for run in runs)

    waiting = await app.client.list_turns(user="ada", states=[pb.TURN_STATE_WAITING])
    assert [(turn.id, turn.pending_actions[0].prompt) for turn in waiting] == [
        (delegating, "Which?"),
        (first, "Which?"),
    ]
    assert await ids(app, "ListTurns", "turns") == [delegating, done, bobs, first]
    assert await ids(app, "ListTurns", "turns", user="ada") == [delegating, done, first]
    in_session = {"session_id": runs[0].turn.session_id}
    assert await ids(app, "ListTurns", "turns", user="ada", **in_session) == [first]
    assert await ids(app, "ListTurns", "turns", states=[pb.TURN_STATE_FAILED], **in_session) == []
    assert await (await app.new_account("other", 1)).list_turns(user="ada") == []
    with refused("INVALID_ARGUMENT", "states"):
        await app.call("ListTurns", states=[99])


async def until_asked(app, run):
    async def is_asked():
        turn = await app.turn(run.turn.id)
        return turn.pending_actions and turn.state == pb.TURN_STATE_WAITING

    await until(is_asked)


async def test_history_pages_from_the_newest_with_times(app):
    session, began = await app.session(), datetime.now(UTC)
    for number in range(3):
        await session.run(str(number))
    history = await session.history()
    request = pb.ListHistoryRequest(session_id=session.id, newest_first=True, page_size=4)
    assert (
        await app.client.list_all(app.client.turns.ListHistory, request, "items") == history[::-1]
    )
    assert await session.history(newest_first=True, limit=1) == history[-1:]
    times = [item.time.ToDatetime(UTC) for item in history]
    assert [began, *times] == sorted([began, *times]) and times[-1] <= datetime.now(UTC)


async def test_an_operator_gets_from_a_user_to_the_workflow(app):
    session = await app.client.create_session(
        user="ada", title="\x1b[2JTea", labels={"plan": "pro"}
    )
    turn = await session.run("Hello", user="ada")
    await (await app.session()).run("Hello", user="bob")
    link = f"{app.env['TURNGATE_TEMPORAL_UI']}/namespaces/default/workflows/turn%2F{turn.id}"
    for who, env in (
        (["--account", "acme"], {"TURNGATE_API_KEY": ""}),
        ([], {"TURNGATE_DATABASE_URL": ""}),
    ):
        _, listed, _ = await app.cli(
            "sessions", "list", "--label", "plan=pro", "--format", "json", *who, **env
        )
        assert [row["session"] for row in json.loads(listed)] == [session.id]
        _, shown, _ = await app.cli("sessions", "show", session.id, *who, **env)
        assert link in shown and "user: ada" in shown and "\x1b" not in shown
        _, listed, _ = await app.cli(
            "turns", "list", "--user", "ada", "--state", "completed", *who, **env
        )
        assert link in listed and "bob" not in listed
    assert (
        "account 'nobody' not found" in (await app.cli("turns", "list", "--account", "nobody"))[2]
    )
