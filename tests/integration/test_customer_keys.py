"""An account's own key for a provider: its calls use it, and nothing of the operator's."""

import pytest

from support.stored import everything_stored, places_of
from support.waiting import refused, until
from turngate.client import pb
from turngate.testing import Call, Fault, Gate, Reply

OPERATORS, CUSTOMERS = "the-operators-key", "the-customers-own-key"
KEYED = {"api_key_env": "SIM_KEY", "headers": {"OpenAI-Organization": "ours", "X-Team": "a"}}


@pytest.fixture
def keyed(deploy, monkeypatch):
    monkeypatch.setenv("SIM_KEY", OPERATORS)
    return lambda api="openai-chat", **more: deploy(api, providers={"sim": KEYED | more})


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_its_calls_use_it_on_connections_of_their_own_and_are_not_charged(keyed, api):
    app = await keyed(api)
    clients = {OPERATORS: app.client}
    for name in ("one", "two"):
        clients[f"key-of-{name}"] = await app.new_account(name, 0)
        await clients[f"key-of-{name}"].put_credential("sim", f"key-of-{name}")
    sessions = {key: await app.session(client=client) for key, client in clients.items()}
    for key, session in [*sessions.items()] * 2:
        await session.run("go")
        sent = app.sim.requests[-1]
        assert (sent.key, sent.headers["x-team"]) == (key, "a")
        assert ("openai-organization" in sent.headers) == (key == OPERATORS)
    used = {(request.peer, request.key) for request in app.sim.requests}
    assert len(used) == len({peer for peer, _ in used})
    records = await app.billing("usage_recorded", "one")
    assert [(r.externally_billed, r.charged_micros, r.cost_micros > 0) for r in records] == [
        (True, 0, True)
    ] * 2
    assert (await app.call("ListModels", clients["key-of-one"])).models[0].externally_billed
    assert (await app.account()).balance_micros < 10**8


async def test_delegates_titles_and_summaries_use_it_too(keyed):
    app = await keyed()
    await app.client.put_credential("sim", CUSTOMERS)
    agent = pb.Agent(sub_agents=[pb.SubAgent(name="helper")])
    task = Call("delegate", {"agent": "helper", "task": "Help."})
    app.sim.respond = lambda r: (
        Reply(calls=[task]) if r.tools and r.last.text == "go" else "word " * 500
    )
    session = await app.client.create_session(agent=agent, generate_title=True)
    for said in ("go", "more", "more"):
        await session.run(said)
    await app.call("CompactSession", session_id=session.id)

    async def has_made_all():
        return {r.purpose for r in await app.usage()} == {"step", "title", "compaction"}

    await until(has_made_all)
    assert {request.key for request in app.sim.requests} == {CUSTOMERS}
    assert {record.externally_billed for record in await app.usage()} == {True}


async def test_a_key_that_is_refused_fails_the_turn_and_is_not_quoted(keyed, logs):
    app = await keyed()
    await app.client.put_credential("sim", CUSTOMERS)
    echo = {"error": {"message": f"Incorrect API key: {CUSTOMERS}", "code": "invalid_api_key"}}
    app.sim.respond = lambda request: [echo] if len(app.sim.requests) == 1 else Fault("auth")
    turn = await app.run()
    assert (turn.failure.code, "account's own key for sim" in turn.failure.message) == (
        "provider_credentials",
        True,
    )
    assert {request.key for request in app.sim.requests} == {CUSTOMERS}
    stored = await everything_stored(app, [turn.workflow_id]) | {"logs": str(logs).encode()}
    assert (places_of(CUSTOMERS, stored), "key: [hidden]" in str(logs)) == (set(), True)


async def test_a_turn_whose_key_is_deleted_fails_and_only_later_ones_use_the_operators(keyed):
    app = await keyed()
    await app.client.put_credential("sim", CUSTOMERS)
    app.sim.script(Reply(calls=[Call("echo", {"text": "a"})], gate=(gate := Gate())))
    run = await (session := await app.session("echo")).start("go")
    await gate.reached()
    await app.client.delete_credential("sim")
    gate.open()
    assert (await run.wait()).failure.code == "provider_credentials"
    await session.run("again")
    assert [request.key for request in app.sim.requests] == [CUSTOMERS, OPERATORS]
    assert (await app.usage())[-1].charged_micros > 0


async def test_a_provider_takes_a_key_only_from_an_account_and_only_if_the_operator_lets_it(keyed):
    app = await keyed()
    with refused("INVALID_ARGUMENT", "user: must be empty"):
        await app.client.put_credential("sim", CUSTOMERS, user="ada")
    await app.client.put_credential("sim", CUSTOMERS)
    await app.reload(providers={"sim": {"customer_keys": False}})
    with refused("INVALID_ARGUMENT", "takes a credential"):
        await app.client.put_credential("sim", CUSTOMERS)
    assert ((await app.run()).failure.code, app.sim.requests) == ("provider_credentials", [])


async def test_its_calls_neither_take_nor_wait_for_the_operators_slots(keyed):
    app = await keyed(max_concurrent_calls=1)
    customer = await app.new_account("customer", 0)
    await customer.put_credential("sim", CUSTOMERS)
    gates, runs = [Gate() for _ in range(3)], []
    app.sim.script(*(Reply("Done.", gate=gate) for gate in gates))
    for client, gate in zip((customer, app.client, customer), gates, strict=True):
        runs.append(await (await app.session(client=client)).start("go"))
        await gate.reached()
    for gate, run in zip(gates, runs, strict=True):
        gate.open()
        assert (await run.result()).output == "Done."
