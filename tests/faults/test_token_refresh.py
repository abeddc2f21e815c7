"""An OAuth token is refreshed in time, by exactly one worker, and stored before it is used."""

import asyncio
import signal
from datetime import timedelta

import aiohttp
import pytest

from support.calendar_server import calling, config_for
from support.waiting import until
from turngate.client import pb
from turngate.contracts.errors import Outage
from turngate.db.queries import credentials
from turngate.testing import Call, Gate, Reply

ACTION = pb.WAIT_REASON_ACTION


async def start(app, tool="calendar"):
    return await (await app.session(tool)).start("go", user="ada")


async def answer(app, tool="calendar"):
    return (await (await start(app, tool)).result()).output


async def connected(deploy, calendar, seconds, *, worker=True, **settings):
    app = await deploy(worker=worker, **config_for(calendar, **settings))
    await app.client.put_credential("calendar", user="ada", oauth=calendar.oauth("ada", seconds))
    app.sim.respond = calling("events")
    return app


@pytest.mark.parametrize("place", ["path", "challenge", "root", "configured"])
async def test_a_token_is_refreshed_before_it_expires_where_the_server_or_operator_says(
    deploy, calendar, place
):
    calendar.metadata_at = place
    token_url = calendar.token_url if place == "configured" else None
    app = await connected(deploy, calendar, 30, token_url=token_url)
    assert [await answer(app), await answer(app)] == ["events of ada"] * 2
    _, first_refresh_token, second_access_token, _ = calendar.issued
    assert calendar.refreshes == [
        {
            "grant_type": "refresh_token",
            "refresh_token": first_refresh_token,
            "client_id": "shop",
            "resource": calendar.url,
            "login": None,
        }
    ]
    assert {token for _, token, _ in calendar.requests} == {second_access_token}


async def test_a_401_refreshes_once_and_keeps_the_connection(deploy, calendar):
    app, gates = await connected(deploy, calendar, 3600), [Gate(), Gate()]
    app.sim.script(*(Reply(calls=[Call("events")] * 3, gate=gate) for gate in gates))
    run = await start(app)
    for gate in gates:
        await gate.reached()
        calendar.access_tokens.clear()
        gate.open()
    assert (await run.result()).output == "events of ada"
    assert (len(calendar.refreshes), len(calendar.calls), calendar.reused) == (2, 6, [])
    assert [method for method, _, _ in calendar.requests].count("initialize") == 1


async def test_a_server_that_refuses_the_new_token_too_makes_the_turn_ask(deploy, calendar):
    app = await connected(deploy, calendar, 3600)
    app.sim.respond = calling("events", how="refuse")
    [action] = (await app.waiting(await start(app), ACTION)).pending_actions
    assert (action.prompt.endswith("was refused."), len(calendar.refreshes)) == (True, 1)


async def test_a_revoked_token_is_tried_once_and_then_asked_for(deploy, calendar):
    app = await connected(deploy, calendar, -1)
    calendar.revoke("ada")
    runs = [await start(app) for _ in range(3)]
    for run in runs:
        await app.waiting(run, ACTION)
    [listed] = await app.client.list_credentials(user="ada")
    assert (listed.revoked, len(calendar.refreshes)) == (True, 1)
    await app.client.put_credential("calendar", user="ada", oauth=calendar.oauth("ada"))
    assert [(await run.result()).output for run in runs] == ["events of ada"] * 3


@pytest.mark.parametrize(
    "failure",
    [(503, {}), (401, {"error": "invalid_client"}), (403, {"error": "rate limit exceeded"})],
)
async def test_a_failure_that_is_not_the_tokens_loses_nothing(
    deploy, calendar, monkeypatch, failure
):
    monkeypatch.setenv("SHOP_SECRET", "s3cret")
    app = await connected(deploy, calendar, 50, client_id="shop", client_secret_env="SHOP_SECRET")
    calendar.token_failure = failure
    assert await answer(app) == "events of ada"
    await app.sql("UPDATE credentials SET expire_time = now()")
    assert "its token could not be refreshed: the token endpoint answered" in await answer(app)
    calendar.token_failure = None
    assert await answer(app) == "events of ada"
    assert calendar.refreshes[-1]["login"] == aiohttp.encode_basic_auth("shop", "s3cret")


async def test_no_token_goes_to_an_issuer_that_is_not_who_the_server_named(deploy, calendar):
    app = await connected(deploy, calendar, -1)
    calendar.origin = "http://127.0.0.1:9"
    assert "names no token endpoint" in await answer(app)
    assert calendar.refreshes == []


async def test_a_python_tool_gets_a_refreshed_token_and_a_repeated_put_does_not_undo_that(
    deploy, calendar
):
    mail = {"function": "support.mail:mail", "credential": "user", "token_url": calendar.token_url}
    app = await deploy(tools={"mail": mail})
    oauth = calendar.oauth("ada")
    oauth.access_token = "bad token"
    app.sim.respond = calling("mail")
    for _ in range(2):
        await app.call("PutCredential", request_id="once", name="mail", user="ada", oauth=oauth)
        assert await answer(app, "mail") == "mail of ada"
    assert ["resource" in form for form in calendar.refreshes] == [False]


async def test_a_lease_that_was_taken_without_an_acknowledgement_holds_nobody_up(
    deploy, calendar, monkeypatch
):
    app, take = await connected(deploy, calendar, -1), credentials.take_refresh

    outages = [Outage("the connection was lost")]

    async def unacknowledged(*arguments):
        is_taken = await take(*arguments[:-1], timedelta(days=1))
        if outages:
            raise outages.pop()
        return is_taken

    monkeypatch.setattr(credentials, "take_refresh", unacknowledged)
    assert (await answer(app), len(calendar.refreshes)) == ("events of ada", 1)


async def waiting_on_two_workers(app, calendar):
    """Turns on both, all behind one refresh. Returns them, and the process that refreshes."""
    await app.workers(2)
    runs, holders = [], "SELECT DISTINCT worker_id FROM turns WHERE attempt_open"
    while len(runs) < 6 or len(await app.sql(holders)) < 2:
        runs.append(run := await start(app))
        await until(lambda id=run.turn.id: app.sql(f"{holders} AND id = $1", id))
    await until(lambda: calendar.refreshes)
    [(refresher,)] = await app.sql("SELECT refresher_id FROM credentials")
    return runs, next(p for p in app.processes if refresher.startswith(f"{p.pid}@"))


async def test_of_two_workers_one_refreshes_even_if_its_turns_are_cancelled(deploy, calendar):
    app = await connected(deploy, calendar, -1, worker=False)
    calendar.may_answer.clear()
    runs, refresher = await waiting_on_two_workers(app, calendar)
    others = [run for run in runs if await app.owner(run.turn) is not refresher]
    for run in set(runs) - set(others):
        await app.closed(await run.cancel())
    calendar.may_answer.set()
    assert {(await run.result()).output for run in others} == {"events of ada"}
    assert (len(calendar.refreshes), calendar.reused) == (1, [])


async def test_a_worker_that_is_stopped_stores_the_token_that_it_has_asked_for(deploy, calendar):
    app = await connected(deploy, calendar, -1, worker=False)
    calendar.may_answer.clear()
    runs, refresher = await waiting_on_two_workers(app, calendar)
    refresher.send(signal.SIGTERM)
    owned = "SELECT count(*) = 0 FROM turns WHERE attempt_open AND worker_id LIKE $1"

    async def has_handed_over():
        return (await app.sql(owned, f"{refresher.pid}@%"))[0][0]

    await until(has_handed_over)
    calendar.may_answer.set()
    assert {(await run.result()).output for run in runs} == {"events of ada"}
    assert (len(calendar.refreshes), calendar.reused) == (1, [])


async def test_a_crash_before_the_token_is_used_up_costs_nothing(deploy, calendar):
    app = await connected(deploy, calendar, -1, worker=False)
    calendar.may_rotate.clear()
    runs, refresher = await waiting_on_two_workers(app, calendar)
    await app.kill(refresher)
    await until(lambda: len(calendar.refreshes) == 2)
    calendar.may_rotate.set()
    assert {(await run.result()).output for run in runs} == {"events of ada"}
    assert (len(calendar.refreshes), calendar.reused) == (2, [])


async def test_a_crash_with_the_only_copy_of_the_new_token_asks_the_user_and_loses_no_turn(
    deploy, calendar
):
    app = await connected(deploy, calendar, -1, worker=False)
    calendar.may_answer.clear()
    runs, refresher = await waiting_on_two_workers(app, calendar)
    await app.kill(refresher)
    await asyncio.gather(*(app.waiting(run, ACTION) for run in runs))
    assert (len(calendar.refreshes), calendar.requests) == (2, [])
    await app.client.put_credential("calendar", user="ada", oauth=calendar.oauth("ada"))
    assert {(await run.result()).output for run in runs} == {"events of ada"}


async def test_a_crash_after_the_new_token_was_used_finds_it_stored(deploy, calendar):
    app = await connected(deploy, calendar, -1, worker=False)
    await app.workers(2)
    app.sim.script(Reply("Lost", gate=(gate := Gate())))
    run = await start(app)
    await gate.reached()
    await app.kill(await app.owner(run.turn))
    assert (await run.result()).output == "events of ada"
    assert (len(calendar.refreshes), calendar.reused) == (1, [])
