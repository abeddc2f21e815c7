"""Processes that run an account's caller tools, whichever session calls them."""

import asyncio
import signal
import sys
import threading
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from support import tool_worker
from support.calendar_server import calling
from support.waiting import refused, until
from turngate.client import ToolContext, caller_tool, idempotent, pb
from turngate.contracts import limits
from turngate.db.queries import actions as stored_actions
from turngate.devstack.processes import Process
from turngate.service import polling
from turngate.testing import Call, Reply

ACTION = pb.WAIT_REASON_ACTION
WORK = pb.CallerTool(name="work")


@asynccontextmanager
async def serving(client, *functions, **options):
    stop = asyncio.Event()
    task = asyncio.create_task(client.serve(functions, stop=stop, **options))
    try:
        yield stop
    finally:
        stop.set()
        await task


async def start(app, *tools, user=""):
    return await (await app.session(caller_tools=tools)).start("go", user=user)


async def poll(app, client=None, **fields):
    usual = {"tool_names": ["work"], "claimant": "one"}
    return list((await app.call("PollActions", client, **usual | fields)).actions)


@pytest.fixture
def boards(monkeypatch):
    """Counts the polls that wait in this process."""
    made, make = [], polling._Board
    monkeypatch.setattr(polling, "_Board", lambda *given: made.append(make(*given)) or made[-1])
    return lambda count: sum(len(board.waiting) for board in made) == count


async def test_each_call_of_any_session_goes_to_one_of_several_workers_on_two_apis(app):
    ran = []

    async def work(context: ToolContext) -> str:
        ran.append(context)
        return f"for {context.user}"

    other = await app.start_node("api")
    far = app.connect(app.client.key, f"127.0.0.1:{other.api_port}")
    app.sim.respond = lambda r: (
        r.last.text if r.last.role == "tool" else Reply(calls=[Call("work")] * 3)
    )
    async with (
        serving(app.client, work),
        serving(app.client, work),
        serving(far, work, concurrency=1),
    ):
        runs = await asyncio.gather(*(start(app, WORK, user=f"u{n}") for n in range(15)))
        turns = await asyncio.gather(*(run.result() for run in runs))
    assert [turn.output for turn in turns] == [f"for u{n}" for n in range(15)]
    assert len({context.idempotency_key for context in ran}) == len(ran) == 45
    assert Counter((c.account_id, c.session_id, c.turn_id) for c in ran) == {
        ("acme", turn.session_id, turn.id): 3 for turn in turns
    }


async def test_calls_run_side_by_side_up_to_the_bound_and_their_leases_are_renewed(tenant):
    started, release = [], threading.Event()

    def work() -> str:
        started.append(True)
        release.wait()
        return "done"

    tenant.sim.script(Reply(calls=[Call("work")] * 14))
    claims = (
        "SELECT claim_expire_time FROM actions WHERE account_id = $1 AND claimant <> '' ORDER BY 1"
    )
    async with serving(tenant.client, work, concurrency=12, lease_seconds=9):
        try:
            run = await start(tenant, WORK)
            await until(lambda: len(started) == 12)
            [*_, (latest,)] = await tenant.sql(claims, tenant.account_id)

            async def all_renewed():
                return (await tenant.sql(claims, tenant.account_id))[0][0] > latest

            await until(all_renewed)
            assert len(await tenant.sql(claims, tenant.account_id)) == len(started) == 12
        finally:
            release.set()
        await run.result()
    assert [m.text for m in tenant.sim.requests[-1].messages if m.role == "tool"] == ["done"] * 14


async def test_a_poll_gets_only_its_accounts_calls_of_its_names_and_each_once(tenant, monkeypatch):
    monkeypatch.setattr(polling, "WAIT_SECONDS", 0.2)
    tenant.sim.script(Reply(calls=[Call("work"), Call("other"), Call("work"), Call("work")]))
    run = await start(tenant, WORK, pb.CallerTool(name="other"))
    await tenant.waiting(run, ACTION)
    assert await poll(tenant, await tenant.new_account(f"{tenant.account_id}-2", 1)) == []
    monkeypatch.setattr(polling, "WAIT_SECONDS", 600)
    first, second = (
        await poll(tenant, request_id="a", max_actions=2),
        await poll(tenant, max_actions=9),
    )
    assert [(a.call.name, a.claimant) for a in first + second] == [("work", "one")] * 3
    assert len({a.id for a in first + second}) == 3
    assert [a.id for a in await poll(tenant, request_id="a")] == [a.id for a in first]
    assert await poll(tenant, request_id="a", claimant="two", only_repeat=True) == []
    with refused("ABORTED"):
        await tenant.call("ClaimAction", action_id=first[0].id, claimant="two")
    for fields in (
        {"tool_names": []},
        {"tool_names": ["a b"]},
        {"claimant": ""},
        {"max_actions": 101},
    ):
        with refused("INVALID_ARGUMENT", next(iter(fields))):
            await poll(tenant, **fields)


async def test_no_worker_sees_a_call_before_it_is_approved_or_after_it_has_timed_out(tenant):
    ran = []

    def work(n: int) -> str:
        ran.append(n)
        return "done"

    tenant.sim.respond = calling("work", n=0)
    late = await (await start(tenant, caller_tool(work, timeout_seconds=0.05))).result()
    assert "expired before anyone answered" in late.output
    async with serving(tenant.client, work):
        for n, approved in ((1, False), (2, True)):
            tenant.sim.respond = calling("work", n=n)
            run = await start(tenant, caller_tool(work, policy=pb.TOOL_POLICY_ASK))
            [action] = (await tenant.waiting(run, ACTION)).pending_actions
            await tenant.call("ResolveAction", action_id=action.id, approval={"approved": approved})
            await run.result()
    assert ran == [2]


async def test_the_functions_of_a_response_stay_with_its_client(tenant, monkeypatch):
    monkeypatch.setattr(polling, "WAIT_SECONDS", 0.2)
    tenant.sim.respond = calling("work")
    response = await tenant.http().create(tools=[{"type": "function", "name": "work"}])
    assert (response["output"][0]["name"], await poll(tenant)) == ("work", [])


async def test_a_poll_that_is_hung_up_on_as_it_claims_leaves_the_call_to_another(
    tenant, monkeypatch
):
    claimed, go_on, try_to_claim = asyncio.Event(), asyncio.Event(), polling.Polling._try
    claim, has_left = polling.Polling._claim, asyncio.Event()

    async def slowly(*arguments):
        result = await try_to_claim(*arguments)
        claimed.set()
        await go_on.wait()
        return result

    async def noting(*arguments):
        try:
            return await claim(*arguments)
        finally:
            has_left.set()

    monkeypatch.setattr(polling.Polling, "_try", slowly)
    monkeypatch.setattr(polling.Polling, "_claim", noting)
    tenant.sim.respond = calling("work")
    leaving = asyncio.create_task(poll(tenant, lease_seconds=3600))
    await start(tenant, WORK)
    await claimed.wait()
    leaving.cancel()
    await has_left.wait()
    go_on.set()
    assert [action.claimant for action in await poll(tenant, claimant="two")] == ["two"]


async def test_a_worker_that_stops_runs_what_its_last_poll_had_claimed(tenant, monkeypatch):
    call, claimed = tenant.client.call, asyncio.Event()

    async def losing_the_answer(method, request):
        response = await call(method, request)
        if isinstance(request, pb.PollActionsRequest) and not request.only_repeat:
            claimed.set()
            await asyncio.Future()
        return response

    def work() -> str:
        return "done"

    monkeypatch.setattr(tenant.client, "call", losing_the_answer)
    tenant.sim.respond = calling("work")
    async with serving(tenant.client, work, lease_seconds=3600):
        run = await start(tenant, WORK)
        await claimed.wait()
    assert (await run.result()).output == "done"


async def test_idle_polls_share_one_query_and_leave_room_for_other_requests(
    app, monkeypatch, boards
):
    monkeypatch.setattr(limits, "OPEN_POLLS", 100)
    monkeypatch.setattr(polling, "POLL_SECONDS", 600)
    monkeypatch.setattr(polling, "WAIT_SECONDS", 600)
    polls = [asyncio.create_task(poll(app)) for _ in range(100)]
    await until(lambda: boards(100))
    with refused("RESOURCE_EXHAUSTED", "100 polls"):
        await poll(app)
    looks, look = [], stored_actions.unclaimed
    monkeypatch.setattr(stored_actions, "unclaimed", lambda *given: looks.append(1) or look(*given))
    app.sim.respond = calling("work")
    await start(app, WORK)
    done, waiting = await asyncio.wait(polls, return_when="FIRST_COMPLETED")
    assert (len(done), len(looks) < 5) == (1, True)
    for each in waiting:
        each.cancel()
    await until(lambda: boards(0))


async def test_a_worker_whose_key_is_revoked_while_it_waits_gets_no_call(tenant, boards):
    def work() -> None:
        raise AssertionError

    key = await tenant.as_admin("CreateApiKey", account_id=tenant.account_id)
    worker = asyncio.create_task(tenant.connect(key.secret).serve([work], stop=asyncio.Event()))
    await until(lambda: boards(1))
    await tenant.as_admin("RevokeApiKey", key_id=key.key_id)
    tenant.sim.respond = calling("work")
    await start(tenant, WORK)
    with refused("UNAUTHENTICATED"):
        await worker
    assert len(await poll(tenant)) == 1


async def test_a_worker_outlasts_its_api(app):
    def work() -> str:
        return "done"

    api = await app.spawn("api")
    app.sim.respond = calling("work")
    async with serving(app.connect(app.client.key, api.address, retry_seconds=0), work):
        await app.kill(api)
        run = await start(app, WORK)
        await app.spawn("api", TURNGATE_LISTEN=api.address)
        assert (await run.result()).output == "done"


async def in_a_call(app, declared, lease_seconds):
    """A worker's process, and a run whose call it has begun."""
    log, release = app.folder / "refunds", app.folder / "release"
    command = [sys.executable, tool_worker.__file__, str(lease_seconds)]
    worker = Process(
        "tool worker", command, app.folder / "tools.log", env=app.environ(PYTHONSAFEPATH="1")
    )
    app.processes.append(worker)
    worker.start()
    app.sim.respond = calling("refund", log=str(log), wait_for=str(release))
    run = await start(app, caller_tool(declared))
    await until(log.exists)
    return worker, run, log, release


async def test_on_sigterm_a_worker_finishes_its_calls_and_takes_no_more(app, boards):
    worker, run, log, release = await in_a_call(app, tool_worker.refund, 600)
    await until(lambda: boards(1))
    worker.send(signal.SIGTERM)
    await until(lambda: boards(0))
    await app.waiting(await start(app, caller_tool(tool_worker.refund)), ACTION)
    release.touch()
    assert (await run.result()).output == "refunded"
    await until(lambda: not worker.is_running)
    assert (worker.stop(), len(log.read_text().split())) == (0, 1)


@pytest.mark.parametrize("is_idempotent", [False, True])
async def test_the_call_of_a_killed_worker_runs_again_only_if_that_is_safe(app, is_idempotent):
    declared = idempotent(tool_worker.refund) if is_idempotent else tool_worker.refund
    worker, run, log, release = await in_a_call(app, declared, 4)
    await app.kill(worker)
    release.touch()
    async with serving(app.client, declared):
        output = (await run.result()).output
    keys = log.read_text().split()
    assert keys == keys[:1] * (1 + is_idempotent)
    assert ("refunded" if is_idempotent else "outcome of this call is unknown") in output


async def test_a_result_that_is_too_large_is_cut_and_its_call_is_not_run_again(tenant):
    ran = []

    def work() -> str:
        ran.append(True)
        return "a" * limits.REQUEST_BYTES + "the end"

    tenant.sim.respond = calling("work")
    async with serving(tenant.client, work):
        await (await start(tenant, caller_tool(idempotent(work)))).result()
    output = tenant.sim.requests[-1].last.text
    assert (output.startswith("[Only the ends"), output.endswith("the end"), ran) == (
        True,
        True,
        [True],
    )


async def test_the_names_of_all_open_polls_are_bounded(tenant, boards):
    names = [f"tool{n}" for n in range(1000)]
    waiting = [asyncio.create_task(poll(tenant, tool_names=some)) for some in (names, names[:5])]
    await until(lambda: boards(2))
    with refused("RESOURCE_EXHAUSTED", "1000 tool names"):
        await poll(tenant)
    for each in waiting:
        each.cancel()
