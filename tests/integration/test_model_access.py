"""An account uses only the models and tools that it may, by whatever route."""

import pytest

from support.deployment import DOLLAR, model
from support.mcp import stdio_server
from support.waiting import refused, until
from turngate.client import pb
from turngate.testing import Call, Gate, Reply

CONFIG = {
    "models": {
        "theirs": model(externally_billed=True),
        "private": model(restricted=True),
        "gift": model(externally_billed=True, restricted=False),
    },
    "tools": {"lookup": {"restricted": True}},
    "mcp": {"desk": stdio_server(restricted=True)},
}


def deep(agent):
    return {"sub_agents": [{"name": "a", "agent": {"sub_agents": [{"name": "b", "agent": agent}]}}]}


async def allow(app, **access):
    changed = await app.as_admin("UpdateAccount", account_id="acme", terms={"access": access})
    return changed.account.terms.access


async def listed(app, client=None):
    return [each.name for each in (await app.call("ListModels", client)).models]


async def test_every_route_to_what_is_restricted_is_refused_until_access_names_it(deploy):
    app = await deploy(**CONFIG)
    agents = [{"tools": [{"name": name}]} for name in ("lookup", "desk")]
    for name in ("theirs", "private"):
        agents += [{"model": name}, {"summary_model": name}, {"fallback_models": [name]}]
    agents += [deep(agent) for agent in agents]
    session = await app.session()
    for agent in agents:
        with refused("PERMISSION_DENIED", "no access"):
            await app.call("CreateSession", agent=agent)
        with refused("PERMISSION_DENIED", "no access"):
            await app.call("UpdateSession", session_id=session.id, agent=agent)
    assert await listed(app) == ["sim", "gift"]
    await allow(app, models=["sim", "theirs", "private"], tools=["lookup", "desk"])
    for agent in agents:
        await app.call("CreateSession", agent=agent)
    assert await listed(app) == ["sim", "theirs", "private"]
    assert await listed(app, await app.new_account("other", DOLLAR)) == ["sim", "gift"]
    assert (await app.run("Yours", model="theirs")).output == "Yours"


async def test_a_list_allows_only_what_it_names_and_other_terms_leave_it_alone(deploy):
    app = await deploy(**CONFIG)
    await allow(app, models=["gift"], tools=["echo"])
    changed = await app.as_admin("UpdateAccount", account_id="acme", terms={"markup_percent": "1"})
    assert changed.account.terms.access == pb.Access(models=["gift"], tools=["echo"])
    with refused("PERMISSION_DENIED", "agent.model: the account has no access to model 'sim'"):
        await app.session()
    with refused("PERMISSION_DENIED", "agent.tools[1]"):
        await app.session("echo", "whoami", model="gift")
    await app.session("echo", "ask_user", model="gift")
    assert await allow(app) == pb.Access()
    await app.session("whoami")


async def test_access_is_checked_again_when_work_is_accepted(deploy):
    app = await deploy(**CONFIG)
    await allow(app, models=["sim", "theirs"])
    helper = {"name": "helper", "agent": {"model": "theirs"}}
    session = await app.session(sub_agents=[helper])
    delegation = Call("delegate", {"agent": "helper", "task": "go"})
    app.sim.script(Reply(calls=[delegation], gate=(gate := Gate())))
    run = await session.start("go")
    await gate.reached()
    await allow(app)
    for if_busy in (pb.IF_BUSY_QUEUE, pb.IF_BUSY_STEER, pb.IF_BUSY_INTERRUPT):
        with refused("PERMISSION_DENIED", "'theirs'"):
            await session.start("more", if_busy=if_busy)
    gate.open()
    assert "That agent cannot run" in (await run.result()).output
    with refused("PERMISSION_DENIED", "'theirs'"):
        await app.call("CompactSession", session_id=session.id)
    assert {request.model for request in app.sim.requests} == {"sim"}


async def test_a_restriction_that_is_configured_later_binds_old_sessions(app):
    session = await app.session("lookup")
    await app.reload(tools={"lookup": {"restricted": True}})
    with refused("PERMISSION_DENIED", "'lookup'"):
        await session.start("go")


async def test_a_title_is_not_written_on_anothers_key(deploy):
    app = await deploy(**CONFIG, title_model="theirs")
    session = await app.client.create_session(generate_title=True)
    await session.run("go")
    await until(lambda: app.events(session.id, "title_generated"))
    assert {request.model for request in app.sim.requests} == {"sim"}


@pytest.mark.parametrize("agent", [{"model": "nope"}, {"tools": [{"name": "nope"}]}])
async def test_an_error_names_nothing_that_is_restricted(deploy, agent):
    app = await deploy(**CONFIG)
    with pytest.raises(Exception, match="use ") as caught:
        await app.call("CreateSession", agent=agent)
    assert not [n for n in ("theirs", "private", "lookup", "desk") if n in str(caught.value)]


async def test_the_command_changes_one_list_and_keeps_the_other(app):
    await app.cli("accounts", "update", "acme", "--models", "a, b", "--tools", "lookup")
    await app.cli("accounts", "update", "acme", "--tools", "")
    assert (await app.account()).terms.access == pb.Access(models=["a", "b"])
