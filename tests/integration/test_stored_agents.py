"""Agents that are kept under a name."""

import asyncio

from support.waiting import refused
from turngate.client import pb
from turngate.testing import Call, Gate, Reply


def agent(instructions):
    return pb.Agent(instructions=instructions, tools=[{"name": "lookup"}])


async def ran(app, session):
    turn = await session.run("Hello")
    return turn.agent_version, app.sim.requests[-1].instructions


async def test_a_session_follows_the_latest_version_or_stays_pinned(app):
    client = app.client
    assert [
        (await client.put_agent("support", agent(text))).version for text in ("One", "One", "Two")
    ] == [1, 1, 2]
    follows, pinned = [
        await client.create_session(agent_name=name) for name in ("support", "support@1")
    ]
    fork = await follows.fork()
    app.sim.script(Reply(calls=[Call("lookup", {"key": "a"})], gate=(gate := Gate())))
    running = await follows.start("Hello")
    await gate.reached()
    await client.put_agent("support", agent("Three"))
    gate.open()
    assert ((await running.result()).agent_version, app.sim.requests[-1].instructions) == (2, "Two")
    assert [await ran(app, each) for each in (follows, fork, pinned)] == [
        (3, "Three"),
        (3, "Three"),
        (1, "One"),
    ]
    shown = [(s.agent_name, s.agent.instructions) for s in await client.list_sessions()]
    assert sorted(shown) == [("support", "Three"), ("support", "Three"), ("support@1", "One")]
    assert (await client.get_agent("support@2")).agent == agent("Two")

    await client.delete_agent("support")
    assert [await ran(app, each) for each in (follows, pinned)] == [(3, "Three"), (1, "One")]
    assert await client.list_agents() == []
    for gone in (
        client.get_agent("support@1"),
        client.create_session(agent_name="support"),
        client.delete_agent("support"),
    ):
        with refused("NOT_FOUND", "support"):
            await gone
    assert (await client.put_agent("support", agent("Three"))).version == 4


async def test_puts_at_once_each_get_their_own_version(app):
    stored = await asyncio.gather(
        *(app.client.put_agent(n, agent(str(i % 5))) for n in "ab" for i in range(5))
    )
    assert sorted(each.version for each in stored) == sorted([1, 2, 3, 4, 5] * 2)
    request = pb.ListAgentsRequest(page_size=1)
    listed = await app.client.list_all(app.client.turns.ListAgents, request, "stored_agents")
    assert [(each.name, each.version) for each in listed] == [("a", 5), ("b", 5)]


async def test_bad_names_and_agents_are_refused_and_accounts_are_apart(app):
    await app.client.put_agent("support", agent("Secret"))
    other = await app.new_account("other", 1)
    for code, naming, attempt in (
        ("INVALID_ARGUMENT", "name", app.client.put_agent("a b", agent(""))),
        ("INVALID_ARGUMENT", "version", app.client.put_agent("support@2", agent(""))),
        ("INVALID_ARGUMENT", "agent.model", app.client.put_agent("a", pb.Agent(model="unknown"))),
        (
            "INVALID_ARGUMENT",
            "agent_name",
            app.client.create_session(agent_name="support", model="sim"),
        ),
        ("INVALID_ARGUMENT", "agent_name", app.client.create_session(agent_name="support@0")),
        ("NOT_FOUND", "support@2", app.client.create_session(agent_name="support@2")),
        ("NOT_FOUND", "support", other.create_session(agent_name="support")),
        ("NOT_FOUND", "support", other.delete_agent("support")),
    ):
        with refused(code, naming):
            await attempt


async def test_update_changes_only_what_it_is_given(app):
    await app.client.put_agent("support", agent("One"))
    session = await app.client.create_session(
        agent_name="support", title="Tea", labels={"a": "b"}, user="ada"
    )
    assert (await session.update(title="Coffee")).agent_name == "support"
    own = await session.update(instructions="Mine")
    assert (own.agent, own.agent_name, own.title, dict(own.labels), own.user) == (
        agent("Mine"),
        "",
        "Coffee",
        {"a": "b"},
        "ada",
    )
    await app.client.put_agent("support", agent("Two"))
    assert await ran(app, session) == (0, "Mine")
    assert (await session.update(tools=[], labels={})).agent == pb.Agent(instructions="Mine")
    assert (await session.update()).title == "Coffee"
    await session.update(agent_name="support")
    assert await ran(app, session) == (2, "Two")


async def test_the_commands_store_an_agent_and_chat_with_it(app):
    (app.folder / "support.toml").write_text('instructions = "Be brief."\ntools = ["lookup"]')
    assert await app.cli("agents", "put", "support.toml") == (0, "support@1\n", "")
    _, shown, _ = await app.cli("agents", "show", "support")
    assert await app.cli("agents", "put", "-", stdin=shown.encode()) == (0, "support@1\n", "")
    assert "You said: Hello" in (await app.cli("chat", "--agent", "support", stdin=b"Hello\n"))[1]
    assert (app.sim.requests[-1].instructions, app.sim.requests[-1].tools) == (
        "Be brief.",
        ["lookup"],
    )
