"""An upgrade from the last release, in the order that docs/operations.md gives.

Each kind of stored thing is a `Case`. To cover another, write a class and add it to `CASES`. Whatever
a case stores is also read back through every Get, List and Watch, by `support.release.Snapshot`.
"""

import asyncio
import json
from contextlib import aclosing

import aiohttp
import pytest
from yarl import URL

from support.deployment import DOLLAR
from support.release import (
    CHECKOUT,
    RELEASED_SCHEMA,
    SUMMARY,
    ReleasedApi,
    Site,
    Snapshot,
    artifacts_in,
    install_release,
    use,
)
from support.steady_load import SteadyLoad
from support.tools import long_output, picture
from support.waiting import refused, seen, until
from turngate.client import pb
from turngate.devstack.stack import free_port
from turngate.testing import Gate, Reply
from turngate.tools import Image

HELPER = pb.SubAgent(
    name="helper", description="Helps.", agent=pb.Agent(tools=[pb.ToolRef(name="ask_user")])
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return install_release(tmp_path_factory.mktemp("release"))


@pytest.fixture
async def site(stack, tmp_path):
    site = Site(stack, tmp_path)
    try:
        yield await site.start()
    finally:
        await site.close()


async def test_what_the_release_stored_and_began_survives_an_upgrade(site, release, tmp_path):
    released_api = ReleasedApi(release, tmp_path)
    cases = [case(site) for case in CASES]

    # The release runs on its own schema.
    await site.command(release, "migrate")
    api, worker = await asyncio.gather(site.serve(release, "api"), site.serve(release, "worker"))
    site.client = await site.new_account("acme", 100 * DOLLAR, markup_percent="12.5")
    for case in cases:
        await case.store()
    assert await site.schema() == RELEASED_SCHEMA
    # While a worker is up, a turn that waits for budget looks again every now and then.
    restless = [case.session.id for case in cases if isinstance(case, WaitingForBudget)]
    before_migration = await Snapshot.take(site, restless)

    # The schema is migrated under the release's processes, which go on serving.
    await site.command(CHECKOUT, "migrate")
    await before_migration.check(released_api)
    for case in cases:
        await case.after_migration()

    # The release stops. Its worker is killed, so that a stream is cut off.
    await site.kill(worker)
    before_new_code = await Snapshot.take(site)
    assert await asyncio.to_thread(api.stop) == 0

    # The new API starts alone, because a worker would move the turns on while they are compared.
    await site.serve(CHECKOUT, "api")
    await before_new_code.check(released_api)
    await site.serve(CHECKOUT, "worker")
    for case in cases:
        await case.check()
    await site.command(CHECKOUT, "audit")


async def test_an_upgrade_under_load_loses_nothing(site, release):
    site.configure(tools={"effect": {"function": "support.tools:effect"}})
    addresses = [site.env["TURNGATE_LISTEN"], f"127.0.0.1:{free_port()}"]
    places = [("api", {"TURNGATE_LISTEN": address}) for address in addresses] + [("worker", {})] * 2
    await site.command(release, "migrate")
    released = await asyncio.gather(*(site.serve(release, role, **env) for role, env in places))
    site.client = await site.new_account("acme", 100 * DOLLAR)
    load = await SteadyLoad().send_to(site, addresses)

    await site.command(CHECKOUT, "migrate")
    for process, (role, env) in zip(released, places, strict=True):
        await load.progress()
        assert await asyncio.to_thread(process.stop) == 0
        await site.serve(CHECKOUT, role, **env)
    done = await load.finish()

    assert len(set(done)) == len(done) == len(load.turns)
    records = await site.usage()
    assert {record.outcome for record in records} == {"completed"}
    assert len(records) == len(site.sim.requests) == 2 * len(load.turns)
    spent = sum(record.charged_micros for record in records)
    assert (await site.account("acme")).balance_micros == 100 * DOLLAR - spent
    await site.command(CHECKOUT, "audit")


async def test_the_releases_api_serves_what_a_new_worker_streams(site, release):
    await site.command(CHECKOUT, "migrate")
    await asyncio.gather(site.serve(release, "api"), site.serve(CHECKOUT, "worker"))
    site.client = await site.new_account("acme", DOLLAR)
    words = [f"{number}é " for number in range(40)]
    site.sim.script(Reply(words, delay=0.02, gate=Gate(30)))
    session = await site.session()
    run, said = await session.start("go"), ""
    while said != "".join(words[:30]):
        said += (await seen(run, "text_delta")).text
    assert await site.sql("SELECT FROM delta_runs WHERE later_count > 0")

    # The release adds events between the new worker's, and reads the streamed text to keep it.
    await (await session.start("queued")).cancel()
    await run.cancel()
    assert (await run.wait()).output == said
    assert "".join([update.delta async for update in await session.attach(run.turn.id)]) == said
    await site.command(CHECKOUT, "audit")
    await until(lambda: site.sql("SELECT FROM turns HAVING count(check_time) = 0"))
    await site.call("DeleteSession", session_id=session.id)
    assert await site.sql("SELECT FROM events") == []


class Case:
    """The cases run one at a time, in the order of `CASES`, at each of these three stages.

    Until the new code runs, a case may use only the calls, fields and tools that the release has.
    """

    def __init__(self, site):
        self.site = site

    async def store(self):
        """The release runs, on its own schema. Leave no turn moving, as a snapshot follows."""

    async def after_migration(self):
        """The release still runs, on the new schema."""

    async def check(self):
        """The new code runs."""
        raise NotImplementedError


async def output(run):
    """What a turn answers. A turn that is stuck fails here, long before the whole test times out."""
    async with asyncio.timeout(120):
        return (await run.result()).output


async def ask(session, input, **options):
    return await output(await session.start(input, **options))


async def download(site, artifact):
    url = (await site.call("GetArtifact", artifact_id=artifact.id)).url
    async with aiohttp.ClientSession() as http, http.get(URL(url, encoded=True)) as response:
        assert response.status == 200
        return await response.read()


async def answer(site, run, **resolution):
    [action] = (await site.turn(run.turn.id)).pending_actions
    await site.call("ResolveAction", action_id=action.id, **resolution)


# What is stored.


class Conversation(Case):
    async def store(self):
        self.session = await self.site.client.create_session(
            agent=pb.Agent(instructions="Be brief.", max_steps=7, temperature=0.5),
            tools=["lookup"],
            workspace="support",
            title="Tea ☕",
            labels={"plan": "pro", "région": "eu"},
        )
        self.site.sim.script(Reply("Good morning", reasoning="A greeting."))
        await ask(self.session, "Hello", user="ada")
        await ask(self.session, use("lookup", key="tea"))
        await ask(self.session, "Thanks", user="bob")
        self.shown = self.site.model_request("Thanks").messages

    async def check(self):
        assert await ask(self.session, "Again") == "You said: Again"
        request = self.site.model_request("Again")
        assert request.messages[:-2] == self.shown
        assert (request.instructions, request.tools) == ("Be brief.", ["lookup"])


class FoundForkedAndErased(Case):
    """Of sessions that the release made, before the migration and after it."""

    async def store(self):
        self.client, self.sessions = await self.site.new_account("umbrella", DOLLAR), []
        await self.after_migration()

    async def after_migration(self):
        session = await self.client.create_session(tools=["ask_user"], labels={"plan": "é"})
        await ask(session, ["First", Image(picture(seed=4))], user="ada")
        second = await session.start(use("ask_user", question="Which?"), user="ada")
        await self.site.waiting(second, pb.WAIT_REASON_ACTION, self.client)
        # Nothing but this input names her.
        await session.start("Nul\0", user='eve "\\', if_busy=pb.IF_BUSY_STEER)
        self.sessions.append((session, second.turn.id))

    async def check(self):
        found = await self.client.list_sessions(labels={"plan": "é"}, order_by="update_time")
        assert [each.id for each in found] == [session.id for session, _ in self.sessions[::-1]]
        forks = [await session.fork(turn_id) for session, turn_id in self.sessions]
        await self.client.erase_user('eve "\\')
        assert {each.id for each in await self.client.list_sessions()} == {f.id for f in forks}
        for fork in forks:
            await ask(fork, "Forked")
            assert self.site.model_request("Forked").messages[0].images == [picture(seed=4)]
            assert all(item.time.seconds for item in await fork.history())


class DeletedSession(Case):
    async def store(self):
        self.session = await self.site.session()
        await ask(self.session, "Forget me")
        await self.site.call("DeleteSession", session_id=self.session.id)

    async def check(self):
        with refused("NOT_FOUND"):
            await self.session.get()


class NamedDelegate(Case):
    async def store(self):
        self.session = await self.site.session(sub_agents=[HELPER])
        await ask(self.session, use("delegate", agent="helper", name="hal", task="First task"))

    async def check(self):
        task = use("delegate", agent="helper", name="hal", task="Second task")
        assert "You said: Second task" in await ask(self.session, task)
        remembered = [message.text for message in self.site.model_request("Second task").messages]
        assert remembered == ["First task", "You said: First task", "Second task"]


class Compaction(Case):
    async def store(self):
        self.session = await self.site.session()
        for topic in ("Kettles", "Teapots"):
            await ask(self.session, f"{topic}! " * 200)
        turn = (await self.site.call("CompactSession", session_id=self.session.id)).turn
        await output(await self.session.attach(turn.id))
        assert SUMMARY in (await self.session.history())[-1].compaction_summary

    async def check(self):
        await ask(self.session, "Go on")
        summary, *rest = self.site.model_request("Go on").messages
        assert SUMMARY in summary.text
        assert not any("Kettles!" in message.text for message in rest)


class LongToolOutput(Case):
    async def store(self):
        self.session = await self.site.session("long_output")
        await ask(self.session, use("long_output", lines=1000))
        [self.artifact] = artifacts_in(await self.session.history())

    async def check(self):
        assert await download(self.site, self.artifact) == long_output(1000).encode()
        middle = len(long_output(500).encode())
        read = use("read_artifact", artifact_id=self.artifact.id, offset=middle)
        assert (await ask(self.session, read)).startswith("line 500 é\nline 501 é\n")


class Images(Case):
    callers, tools = picture(seed=1, noise=True), picture(seed=2)

    async def store(self):
        self.session = await self.site.session("screenshot")
        await ask(self.session, ["What is this?", Image(self.callers)])
        await ask(self.session, use("screenshot", seed=2))
        self.artifacts = artifacts_in(await self.session.history())

    async def check(self):
        both = [self.callers, self.tools]
        assert [await download(self.site, artifact) for artifact in self.artifacts] == both
        await ask(self.session, "Look again")
        shown = self.site.model_request("Look again").messages
        assert [image for message in shown for image in message.images] == both


class Notes(Case):
    WORKSPACES = ("", "kitchen")

    async def store(self):
        self.notes = {workspace: {} for workspace in self.WORKSPACES}
        for workspace in self.WORKSPACES:
            await self.write(workspace, "by nobody", user="")
            await self.write(workspace, "by ada", user="ada")
        agent = pb.Agent(tools=[pb.ToolRef(name="memory_read")])
        made = await self.site.call(
            "CreateSession", agent=agent, workspace="kitchen", muted_notes=["by ada"]
        )
        self.muted = self.site.client.session(made.session.id)

    async def after_migration(self):
        # One note is new, and one replaces a note that has been migrated.
        await self.write("kitchen", "by bob", user="bob")
        await self.write("", "by nobody", user="", adjective="revised")
        await self.read_all("kitchen", user="bob")

    async def check(self):
        for workspace in self.WORKSPACES:
            for user in ("", "ada", "cy"):
                await self.read_all(workspace, user)
        read = json.loads(await ask(self.muted, use("memory_read", names=["by ada"]), user="ada"))
        assert "muted" in read["by ada"]["error"]

    async def session(self, workspace):
        tools = ["memory_read", "memory_write"]
        return await self.site.client.create_session(tools=tools, workspace=workspace)

    async def write(self, workspace, name, user, adjective="first"):
        text = self.notes[workspace][name] = f"The {adjective} note {name} in «{workspace}»"
        session = await self.session(workspace)
        assert await ask(session, use("memory_write", name=name, text=text), user=user) == "Saved."

    async def read_all(self, workspace, user):
        notes, session = self.notes[workspace], await self.session(workspace)
        read = json.loads(await ask(session, use("memory_read", names=[*notes]), user=user))
        assert {name: note.get("text") for name, note in read.items()} == notes, (workspace, user)


class ApiKeys(Case):
    async def store(self):
        self.kept, self.revoked = [
            await self.site.as_admin("CreateApiKey", account_id="acme") for _ in range(2)
        ]
        await self.site.as_admin("RevokeApiKey", key_id=self.revoked.key_id)

    async def check(self):
        got = await self.site.call("GetAccount", self.site.connect(self.kept.secret))
        assert got.account.id == "acme"
        with refused("UNAUTHENTICATED"):
            await self.site.call("GetAccount", self.site.connect(self.revoked.secret))


class Limits(Case):
    async def store(self):
        monthly = {"meter": pb.LIMIT_METER_COST, "period": pb.LIMIT_PERIOD_MONTH}
        account = pb.Limit(scope=pb.LIMIT_SCOPE_ACCOUNT, amount=50 * DOLLAR, **monthly)
        self.admins = (await self.site.as_admin("SetLimit", account_id="acme", limit=account)).limit
        for user, amount in (("lou", DOLLAR), ("broke", 1)):
            limit = pb.Limit(scope=pb.LIMIT_SCOPE_USER, subject=user, amount=amount, **monthly)
            await self.site.call("SetLimit", limit=limit)
        self.session = await self.site.client.create_session(max_cost_micros=DOLLAR)
        self.first = await self.session.run("One", user="lou")

    async def check(self):
        second = await self.session.run("Two", user="lou")
        used = {limit.subject: limit.used for limit in (await self.site.call("ListLimits")).limits}
        spent = self.first.charged_micros + second.charged_micros
        assert used["lou"] == used[self.session.id] == spent > 0
        stopped = await self.session.start("Three", user="broke")
        await self.site.waiting(stopped, pb.WAIT_REASON_BUDGET)
        await stopped.cancel()
        with refused("PERMISSION_DENIED"):
            await self.site.call("DeleteLimit", limit_id=self.admins.id)


class Ledger(Case):
    async def store(self):
        client = await self.site.new_account("globex", 5 * DOLLAR, credit_line_micros=DOLLAR)
        self.session = await self.site.session(client=client)
        await ask(self.session, "Charge me")
        [self.usage] = await self.site.billing("usage_recorded", "globex")
        await self.refund(amount_micros=3)
        await self.site.as_admin(
            "AdjustBalance", account_id="globex", amount_micros=-1000, reason="A fee"
        )
        page = await self.site.as_admin("ListBillingEvents", account_id="globex")
        self.cursor = page.next_cursor

    async def after_migration(self):
        """The release moves money without knowing of grants."""
        self.newcomer = await self.site.new_account("hooli", DOLLAR)
        await ask(await self.site.session(client=self.newcomer), "Charge me")

    async def check(self):
        for account_id in ("globex", "hooli"):
            [grant] = await self.site.admin.list_grants(account_id)
            balance = (await self.site.account(account_id)).balance_micros
            assert (grant.remaining_micros, grant.HasField("expire_time")) == (balance, False)
        await self.refund()
        turn = await self.session.run("Charge me again")
        listed = await self.site.as_admin(
            "ListBillingEvents", account_id="globex", cursor=self.cursor
        )
        refund, usage = listed.events
        assert (refund.account_sequence, usage.account_sequence) == (5, 6)
        assert refund.charge_refunded.amount_micros == self.usage.charged_micros - 3
        assert usage.balance_after_micros == 5 * DOLLAR - 1000 - turn.charged_micros
        async with aclosing(self.site.admin.watch_billing(self.cursor, "globex")) as pages:
            assert (await anext(pages)).events == listed.events

    async def refund(self, **amount):
        call_id = self.usage.model_call_id
        await self.site.as_admin(
            "RefundCharge", account_id="globex", model_call_id=call_id, reason="Sorry", **amount
        )


class RequestIds(Case):
    async def store(self):
        self.sent = []
        client, admin = self.site.client, self.site.admin
        labels = {"b": "2", "a": "1"}
        made = await self.send(client, "CreateSession", {"title": "Other"}, labels=labels)
        self.session = client.session(made.session.id)
        where = {"session_id": self.session.id}
        for part in (pb.Part(text="Once"), pb.Part(blob=pb.Blob(data=picture(seed=3)))):
            started = await self.send(client, "StartTurn", {"user": "eve"}, input=[part], **where)
            await output(await self.session.attach(started.turn.id))
        elsewhere = {"session_id": (await self.site.session()).id}
        compacting = await self.send(client, "CompactSession", elsewhere, **where)
        await output(await self.session.attach(compacting.turn.id))

        await self.site.as_admin("CreateAccount", account_id="initech")
        more, money = {"amount_micros": 2}, {"account_id": "initech", "amount_micros": 1}
        await self.send(admin, "GrantCredit", more, **money)
        await self.send(admin, "AdjustBalance", more, reason="A gift", **money)
        call_id = (await self.site.billing("usage_recorded", "acme"))[0].model_call_id
        refund = {"account_id": "acme", "model_call_id": call_id, "amount_micros": 1}
        await self.send(admin, "RefundCharge", more, reason="Sorry", **refund)

    async def check(self):
        before = await self.effects()
        for client, rpc, fields, change, first in self.sent:
            repeated = await self.site.call(rpc, client, **fields)
            assert self.result(repeated) == self.result(first), rpc
            with refused("ALREADY_EXISTS"):
                await self.site.call(rpc, client, **fields | change)
        assert await self.effects() == before

    async def send(self, client, rpc, change, **fields):
        """`change` turns the request into another, which the same id must not be accepted for."""
        fields["request_id"] = f"request {len(self.sent)}"
        response = await self.site.call(rpc, client, **fields)
        self.sent.append((client, rpc, fields, change, response))
        return response

    def result(self, response):
        """A repeat shows the same session, turn or account as it is now, so only ids are compared."""
        return {field.name: getattr(value, "id", value) for field, value in response.ListFields()}

    async def effects(self):
        by_hand = ("credit_granted", "balance_adjusted", "charge_refunded")
        return await self.session.get(), [await self.site.billing(kind) for kind in by_hand]


class AnsweredAction(Case):
    async def store(self):
        run = await (await self.site.session("ask_user")).start(use("ask_user", question="Milk?"))
        [self.action] = (await self.site.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
        await answer(self.site, run, answer="Yes")
        await output(run)

    async def check(self):
        repeated = await self.site.call("ResolveAction", action_id=self.action.id, answer="Yes")
        assert repeated.turn.output == "Yes"
        with refused("ALREADY_EXISTS"):
            await self.site.call("ResolveAction", action_id=self.action.id, answer="No")


# Turns that the release leaves unfinished.


class WaitingForCallerTool(Case):
    async def store(self):
        session = await self.site.session(caller_tools=[pb.CallerTool(name="order_status")])
        self.run = await session.start(use("order_status"))
        await self.site.waiting(self.run, pb.WAIT_REASON_ACTION)

    async def check(self):
        await answer(self.site, self.run, tool_result={"content": [{"text": "Shipped"}]})
        assert await output(self.run) == "Shipped"


class WaitingForApproval(Case):
    async def store(self):
        session = await self.site.session(pb.ToolRef(name="lookup", policy=pb.TOOL_POLICY_ASK))
        self.run = await session.start(use("lookup", key="the safe"))
        await self.site.waiting(self.run, pb.WAIT_REASON_ACTION)

    async def check(self):
        await answer(self.site, self.run, approval={"approved": True})
        assert await output(self.run) == "value of the safe"


class WaitingForAnswer(Case):
    async def store(self):
        session = await self.site.session("ask_user")
        self.run = await session.start(use("ask_user", question="Which?", choices=["Red", "Blue"]))
        await self.site.waiting(self.run, pb.WAIT_REASON_ACTION)

    async def check(self):
        with refused("INVALID_ARGUMENT", "choices"):
            await answer(self.site, self.run, answer="Green")
        await answer(self.site, self.run, answer="Blue")
        assert await output(self.run) == "Blue"


class WaitingForDelegate(Case):
    async def store(self):
        session = await self.site.session(sub_agents=[HELPER])
        task = use("ask_user", question="Where?")
        self.run = await session.start(use("delegate", agent="helper", task=task))
        child = await seen(self.run, "delegated")
        child_run = await self.site.client.session(child.session_id).attach(child.turn_id)
        await self.site.waiting(child_run, pb.WAIT_REASON_ACTION)
        await self.site.waiting(self.run, pb.WAIT_REASON_DELEGATE)

    async def check(self):
        await answer(self.site, self.run, answer="Lisbon")
        assert await output(self.run) == "Lisbon"


class WaitingForBudget(Case):
    async def store(self):
        self.session = await self.site.client.create_session(max_cost_micros=1)
        self.run = await self.session.start("Pay later")
        await self.site.waiting(self.run, pb.WAIT_REASON_BUDGET)

    async def check(self):
        assert (await self.site.turn(self.run.turn.id)).wait_reason == pb.WAIT_REASON_BUDGET
        ceiling = {"scope": pb.LIMIT_SCOPE_SESSION, "meter": pb.LIMIT_METER_COST}
        limit = pb.Limit(subject=self.session.id, amount=DOLLAR, **ceiling)
        await self.site.call("SetLimit", limit=limit)
        assert await output(self.run) == "You said: Pay later"


class Paused(Case):
    async def store(self):
        self.site.sim.script(Reply("Cut short", gate=Gate(1)))
        self.run = await (await self.site.session()).start("Hold on")
        await seen(self.run, "text_delta")
        await self.site.call("PauseTurn", turn_id=self.run.turn.id)
        await self.site.timer_started(self.run.turn)

    async def check(self):
        assert (await self.site.turn(self.run.turn.id)).wait_reason == pb.WAIT_REASON_PAUSED
        await self.site.call("ResumeTurn", turn_id=self.run.turn.id)
        assert await output(self.run) == "You said: Hold on"


class SleepingUntilInput(Case):
    async def store(self):
        self.session = await self.site.session("sleep")
        self.run = await self.session.start(use("sleep", seconds=86_400))
        await self.site.waiting(self.run, pb.WAIT_REASON_TIMER)

    async def check(self):
        assert (await self.site.turn(self.run.turn.id)).wait_reason == pb.WAIT_REASON_TIMER
        await self.session.start("Wake up", if_busy=pb.IF_BUSY_STEER)
        assert await output(self.run) == "You said: Wake up"


class SleepingUntilItsTimer(Case):
    """It falls asleep just before the release stops, so that the new code gets the timer."""

    async def after_migration(self):
        self.run = await (await self.site.session("sleep")).start(use("sleep", seconds=5))
        await self.site.timer_started(self.run.turn)

    async def check(self):
        assert await output(self.run) == "Slept."


class Queued(Case):
    async def store(self):
        session = await self.site.session("ask_user")
        self.first = await session.start(use("ask_user", question="Ready?"))
        await self.site.waiting(self.first, pb.WAIT_REASON_ACTION)
        self.queued = [await session.start(text) for text in ("Second", "Third")]
        assert {run.turn.state for run in self.queued} == {pb.TURN_STATE_QUEUED}

    async def check(self):
        await answer(self.site, self.first, answer="Ready")
        outputs = [await output(run) for run in (self.first, *self.queued)]
        assert outputs == ["Ready", "You said: Second", "You said: Third"]
        assert self.site.model_request("Third").messages[-2].text == "You said: Second"


class Streaming(Case):
    """The gate never opens, so the reply is still streaming when the release's worker is killed."""

    async def store(self):
        self.site.sim.script(Reply("Lost words", gate=Gate(1)))
        self.run = await (await self.site.session()).start("Tell a story")
        self.delta = await seen(self.run, "text_delta")

    async def after_migration(self):
        assert (await self.site.turn(self.run.turn.id)).state == pb.TURN_STATE_RUNNING

    async def check(self):
        # The caller's stream resumes after the last event that the release sent it.
        async with asyncio.timeout(120):
            updates = [update async for update in self.run]
        assert [update.retracted for update in updates if update.retracted] == ["Lost "]
        assert updates[-1].text == self.run.turn.output == "You said: Tell a story"
        [lost] = [u for u in await self.site.usage() if u.model_call_id == self.delta.model_call_id]
        assert (lost.outcome, lost.charged_micros) == ("lost", 0)


# What spans the other cases.


class ToolCallOnTheNewSchema(Case):
    async def after_migration(self):
        self.session = await self.site.session("lookup")
        assert await ask(self.session, use("lookup", key="between")) == "value of between"

    async def check(self):
        assert await ask(self.session, use("lookup", key="after")) == "value of after"


class Sinks(Case):
    """Both receivers take the start of their feeds, and are then down until the new code runs."""

    async def store(self):
        await until(lambda: self.all_sinks(lambda sink: not sink.lag_seconds))
        self.delivered = {topic: len(sink.accepted) for topic, sink in self.site.sinks.items()}
        assert all(self.delivered.values())
        self.respond_with(503)
        await ask(await self.site.session(), "Report this later")
        await until(lambda: self.all_sinks(lambda sink: sink.last_error))

    async def check(self):
        self.respond_with(204)
        await until(lambda: self.all_sinks(lambda sink: not sink.lag_seconds))
        for topic, sink in self.site.sinks.items():
            # Delivery is at least once, but the release had recorded that these were delivered.
            ids, count = [event["id"] for event in sink.accepted], self.delivered[topic]
            assert set(ids[:count]).isdisjoint(ids[count:]), topic

        feed = await self.site.billing()
        for account in {event.account_id for event in feed}:
            got = [e["id"] for e in self.site.sinks["billing"].events if e["subject"] == account]
            assert got == [event.id for event in feed if event.account_id == account]
        endings = [e for e in self.site.sinks["turns"].events if e["type"] == "turngate.turn_ended"]
        billed = {event.usage_recorded.turn_id for event in feed} - {""}
        assert billed <= {event["data"]["turn_id"] for event in endings}

    def respond_with(self, status):
        for sink in self.site.sinks.values():
            sink.status = lambda event: status

    async def all_sinks(self, condition):
        return all(map(condition, (await self.site.as_admin("ListSinks")).sinks))


CASES = [
    Conversation,
    FoundForkedAndErased,
    DeletedSession,
    NamedDelegate,
    Compaction,
    LongToolOutput,
    Images,
    Notes,
    ApiKeys,
    Limits,
    Ledger,
    RequestIds,
    AnsweredAction,
    ToolCallOnTheNewSchema,
    WaitingForCallerTool,
    WaitingForApproval,
    WaitingForAnswer,
    WaitingForDelegate,
    WaitingForBudget,
    Paused,
    SleepingUntilInput,
    Queued,
    Streaming,
    # Nothing slow may come between this one's `after_migration` and the end of the release.
    SleepingUntilItsTimer,
    # This is checked last, when every turn has ended.
    Sinks,
]
