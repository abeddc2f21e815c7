"""A caller's function runs once, and every action's end is on record."""

import asyncio
from datetime import timedelta

import pytest

from support.waiting import refused, until
from turngate.client import idempotent, pb
from turngate.db.queries import actions
from turngate.testing import Call, Reply

REFUND = Reply(calls=[Call("refund", {"order": 7})])
DONE = {"content": [{"text": "refunded"}]}


@pytest.fixture(autouse=True)
def postgres_has_been_up_for_long(monkeypatch):
    monkeypatch.setattr(actions, "_RESTART_GRACE", timedelta(0))


class Shop:
    def __init__(self):
        self.refunds, self.may_finish = [], asyncio.Event()

    async def refund(self, order: int) -> str:
        self.refunds.append(order)
        await self.may_finish.wait()
        return "refunded"


async def pending(app, *script, **tool):
    app.sim.script(*script or [REFUND])
    run = await (await app.session(caller_tools=[{"name": "refund", **tool}])).start("go")
    [action] = (await app.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
    return run, action


async def claim(app, action, claimant, seconds=60):
    request = {"action_id": action.id, "claimant": claimant, "lease_seconds": seconds}
    return (await app.call("ClaimAction", **request)).action


async def outcomes(app, run):
    return [each.outcome for each in await app.events(run.turn.session_id, "action_resolved")]


async def follow(app, run, *functions, **options):
    """As another process would."""
    session = app.connect(app.client.key).session(
        run.turn.session_id, functions=functions, **options
    )
    return await (await session.attach(run.turn.id)).result()


async def test_of_many_replicas_one_runs_the_function_and_keeps_its_claim_alive(app):
    shop, (run, _) = Shop(), await pending(app)
    replicas = asyncio.gather(*(follow(app, run, shop.refund, lease_seconds=3) for _ in range(4)))
    await until(lambda: shop.refunds)
    [first] = (await app.turn(run.turn.id)).pending_actions

    async def has_outlived_its_first_lease():
        [now] = (await app.turn(run.turn.id)).pending_actions
        return now.claim_expire_time.seconds > first.claim_expire_time.seconds + 4

    await until(has_outlived_its_first_lease)
    shop.may_finish.set()
    assert {turn.output for turn in await replicas} == {"You said: refunded"}
    assert (shop.refunds, await outcomes(app, run)) == ([7], ["answered"])


@pytest.mark.parametrize("is_safe", [False, True])
async def test_after_a_restart_a_function_runs_again_only_if_it_is_idempotent(app, is_safe):
    shop = Shop()
    function = idempotent(shop.refund) if is_safe else shop.refund
    app.sim.script(REFUND)
    session = await app.client.create_session(functions=[function], lease_seconds=1)
    run = await session.start("go")
    dying = asyncio.create_task(run.result())
    await until(lambda: shop.refunds)
    dying.cancel()
    await asyncio.wait([dying])
    shop.may_finish.set()
    turn = await follow(app, run, function)
    if is_safe:
        assert (shop.refunds, turn.output) == ([7, 7], "You said: refunded")
    else:
        assert (shop.refunds, await outcomes(app, run)) == ([7], ["lapsed"])
        assert "unknown" in turn.output


async def test_a_claim_is_one_claimants_until_the_action_ends(app):
    run, action = await pending(app)
    won = await asyncio.gather(*(claim(app, action, n) for n in "abcde"), return_exceptions=True)
    [winner] = [each for each in won if isinstance(each, pb.Action)]
    assert [each.code.name for each in won if each is not winner] == ["ABORTED"] * 4
    renewed = await claim(app, action, winner.claimant, 600)
    assert renewed.claim_expire_time.seconds > winner.claim_expire_time.seconds + 500
    other = await app.new_account("other", 0)
    with refused("NOT_FOUND"):
        await app.call("ClaimAction", other, action_id=action.id, claimant="a")
    for seconds in (-1, 3601, float("nan")):
        with refused("INVALID_ARGUMENT", "lease_seconds"):
            await claim(app, action, "a", seconds)
    await app.call("ResolveAction", action_id=action.id, tool_result=DONE)
    with refused("FAILED_PRECONDITION", "answered"):
        await claim(app, action, winner.claimant)
    assert (await run.result()).output == "You said: refunded"


async def test_after_a_lapse_the_same_call_needs_an_approval(app):
    run, action = await pending(app, REFUND, REFUND)
    await claim(app, action, "doomed", 0.01)

    async def next_action():
        found = (await app.turn(run.turn.id)).pending_actions
        return [each for each in found if each.id != action.id]

    [approval] = await until(next_action)
    assert (approval.kind, "unknown" in approval.prompt) == (pb.ACTION_KIND_APPROVAL, True)
    with refused("FAILED_PRECONDITION", "lapsed"):
        await app.call("ResolveAction", action_id=action.id, tool_result=DONE)
    with refused("FAILED_PRECONDITION", "not a caller's tool"):
        await claim(app, approval, "a")


async def test_a_claimed_call_that_times_out_or_is_cancelled_has_an_unknown_outcome(app):
    run, action = await pending(app, timeout_seconds=3)
    await claim(app, action, "slow")
    assert "unknown" in (await run.result()).output
    cancelled, action = await pending(app)
    await claim(app, action, "slow")
    await cancelled.cancel()
    [finished] = await app.events(cancelled.turn.session_id, "tool_finished")
    assert "unknown" in finished.result.content[0].text
    assert [*await outcomes(app, run), *await outcomes(app, cancelled)] == ["expired", "closed"]


async def test_an_approval_comes_before_a_callers_tool_and_leaves_a_record(app):
    shop, (run, approval) = Shop(), await pending(app, policy=pb.TOOL_POLICY_ASK)
    shop.may_finish.set()
    following = asyncio.create_task(follow(app, run, shop.refund))
    decision = {"action_id": approval.id, "approval": {"approved": True, "reason": "Fair."}}
    await app.call("ResolveAction", **decision, resolved_by="ada")
    await app.call("ResolveAction", **decision, resolved_by="bob")
    assert ((await following).output, shop.refunds) == ("You said: refunded", [7])
    [key] = (await app.as_admin("ListApiKeys", account_id="acme")).keys
    approved, answered = await app.events(run.turn.session_id, "action_resolved")
    assert approved == pb.ActionResolved(
        action_id=approval.id,
        kind=pb.ACTION_KIND_APPROVAL,
        call_id=approval.call.id,
        outcome="approved",
        reason="Fair.",
        resolved_by="ada",
        key_id=key.id,
    )
    assert (answered.kind, answered.outcome) == (pb.ACTION_KIND_CALLER_TOOL, "answered")


async def test_an_approval_that_expires_leaves_a_record(deploy):
    app = await deploy(tools={"lookup": {"policy": "ask"}}, turns={"action_seconds": 0.05})
    turn = await app.run(Reply(calls=[Call("lookup", {"key": "a"})]), tools=["lookup"])
    [resolved] = await app.events(turn.session_id, "action_resolved")
    assert (resolved.kind, resolved.outcome) == (pb.ACTION_KIND_APPROVAL, "expired")
