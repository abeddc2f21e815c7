"""The promises under seeded faults, judged from outside as well as by audit. See `make chaos`."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import chain

from support.calendar_server import config_for
from support.chaos import greedy, scenario
from support.chaos.conversations import Histories, Resumers, Schedules
from support.chaos.faults import Faults
from support.chaos.load import ACCOUNTS, PLENTY, Load
from support.chaos.money import Plans
from support.chaos.tools import Credentials, Jobs, Sandboxes, ToolWorkers
from support.deployment import model
from support.mcp import http_server
from support.providers import APIS
from support.proxy import PostgresProxy
from support.receiver import SECRET, Receiver
from support.tools import effects
from support.waiting import until
from turngate.client import pb
from turngate.contracts.errors import Outage, SetupError
from turngate.ops.audit import find_breaches

IMPATIENT = {"progress_seconds": 2}
# A run in which one of these never happened has not tested it.
EXPECTED = (
    *("message_completed", "context_compacted", "delegated", "image_routed", "output_discarded"),
    *("TURN_STATE_CANCELLED", "WAIT_REASON_ACTION", "WAIT_REASON_BUDGET"),
)


async def configure(app, receiver, calendar):
    tight = {"context_window": 3500, "max_output_tokens": 300}
    await app.reload(
        # Delegates use `sim`. At the default, one of their stalls would last five minutes.
        providers={api: {"api": api, "base_url": app.sim.url, **IMPATIENT} for api in APIS}
        | {"sim": IMPATIENT},
        models={api: model(provider=api, **tight) for api in APIS}
        | {
            scenario.MODEL: model(),
            greedy.MODEL: model(context_window=10**7, max_output_tokens=300_000),
        },
        mcp={"remote": await http_server(app)} | config_for(calendar)["mcp"],
        tools={"render": {"function": "support.jobs:start", "price": 0.001}},
        sandboxes={"box": {}},
        sinks={"books": receiver.sink()},
        turns={"attempt_timeout_seconds": 4, "drain_seconds": 1},
    )


async def test_the_promises_hold_under_chaos(deploy_alone, calendar, request, monkeypatch):
    seed, turns = request.config.getoption("chaos_seed"), request.config.getoption("chaos_turns")
    monkeypatch.setenv("SINK_SECRET", SECRET)
    app, began = await deploy_alone(worker=False), time.monotonic()
    async with PostgresProxy(app.env["TURNGATE_DATABASE_URL"]) as proxy, Receiver() as receiver:
        receiver.status = lambda event: 500 if len(receiver.attempts) % 50 == 0 else 204
        await configure(app, receiver, calendar)
        through_proxy = {"TURNGATE_DATABASE_URL": proxy.url, "TURNGATE_DATABASE_POOL_SIZE": "8"}
        started = await asyncio.gather(
            *(app.spawn(role, **through_proxy) for role in ["api"] * 2 + ["worker"] * 2),
            app.spawn("worker", **through_proxy, TURNGATE_BUSY_STREAMS="0"),
        )
        both = f"ipv4:{started[0].address},{started[1].address}"
        accounts = {
            "roomy": await app.new_account("roomy", PLENTY, markup_percent="7.5"),
            "tight": await app.new_account("tight", 500),
            "capped": await app.new_account("capped", PLENTY, max_concurrent_calls=3),
            "limited": await app.new_account("limited", PLENTY),
        }
        clients = {
            name: app.connect(c.key, both, retry_seconds=300) for name, c in accounts.items()
        }
        load = Load(app, clients, seed, turns)
        faults = Faults(app, proxy, started[:2], started[2:], seed)
        usual = (app, load, faults, seed)
        kinds = (Histories, Resumers, Schedules, ToolWorkers, Sandboxes, Jobs, Plans, greedy.Greedy)
        scenarios = [*(kind(*usual) for kind in kinds), Credentials(*usual, calendar=calendar)]
        app.sim.respond = lambda request: (
            scenario.scripted_reply(request, load.provider_fault())
            if request.model in (scenario.MODEL, greedy.MODEL)
            else load.respond(request)
        )
        await asyncio.gather(load.raise_limit(), *(each.prepare() for each in scenarios))
        audits, is_over = [], asyncio.Event()
        async with asyncio.TaskGroup() as group:
            beside = (load.top_up(), load.fail_if_stuck(), audit_meanwhile(app, audits))
            helpers = [group.create_task(each) for each in beside]
            playing = [group.create_task(each.run(is_over)) for each in scenarios]
            await asyncio.gather(group.create_task(load.run()), group.create_task(faults.run(load)))
            is_over.set()
            await asyncio.gather(run_until_all_has_happened(load), *playing)
            for helper in helpers:
                helper.cancel()
        proxy.commits_to_lose = 0
        assert audits and proxy.commits_lost
        await until(lambda: app.sql("SELECT FROM accounts HAVING sum(open_calls) = 0"), seconds=120)
        await until(
            lambda: app.sql("SELECT FROM sessions HAVING count(active_turn_id) = 0"), seconds=120
        )
        for each in scenarios:
            await each.judge()
        assert await find_breaches(app.settings) == []
        await load.raise_limit()
        endings = await judge_turns(app, load)
        calls = await judge_money(app, receiver)
        done = await judge_streams_and_effects(app, load)
        total = len({record.turn_id for record in await app.usage()})
        await app.stop_processes()
    print(
        f"\nseed {seed}: {total} turns in {time.monotonic() - began:.0f} s, "
        f"the load's ending as {dict(endings)}; "
        f"{sum(faults.injected.values())} faults {dict(faults.injected)} "
        f"and {load.provider_faults} of the provider; "
        f"{proxy.commits_lost} commits unacknowledged; {len(audits)} audits meanwhile; "
        f"model calls {dict(calls)}; {dict(done)}"
    )
    for each in scenarios:
        print(f"{each.name}: {dict(each.seen)}")


async def run_until_all_has_happened(load):
    """Timing decides which turn gets which reply, so a short run can lack a rare event."""
    for _ in range(5):
        received = chain.from_iterable(load.received.values())
        if {kind for event in received for kind in happenings(event)} >= set(EXPECTED):
            return
        load.turns += 40
        await load.run()


async def audit_meanwhile(app, audits):
    """The audit raises no false alarm under load."""
    while True:
        with suppress(SetupError, Outage):
            audits.append(await find_breaches(app.settings))
            assert audits[-1] == []
        await asyncio.sleep(3 + len(app.sim.requests) / 50)


async def judge_turns(app, load):
    rows = await app.sql(
        "SELECT id, state, failure_code, root_turn_id FROM turns WHERE account_id = ANY($1)",
        ACCOUNTS,
    )
    assert load.turn_ids <= {row["id"] for row in rows}
    for row in rows:
        may_be_cancelled = row["root_turn_id"] in load.cancelled
        assert row["state"] in ("completed", may_be_cancelled and "cancelled"), row
    taken = Counter(
        row[0]
        for row in await app.sql(
            """SELECT item->>'input_id' FROM history JOIN sessions s ON s.id = session_id
               WHERE item->>'kind' = 'user' AND account_id = ANY($1)""",
            ACCOUNTS,
        )
    )
    assert set(taken.values()) == {1}
    # Some steering has joined a turn.
    assert len(load.input_ids) > len(load.turn_ids)
    assert load.input_ids - set(taken) <= set(load.cancelled.values())
    return Counter(row["state"] for row in rows)


async def judge_money(app, receiver):
    ledger = await app.billing()
    records = [event.usage_recorded for event in ledger if event.HasField("usage_recorded")]
    served = {request.response_id: request.usage for request in app.sim.requests}
    reported = [
        record for record in records if record.provider_response_id and not record.estimated
    ]
    assert len(records) == len(await app.sql("SELECT FROM model_calls"))
    records = [record for record in records if record.purpose != "tool"]
    assert len(served) <= len(records)
    assert len({record.provider_response_id for record in reported}) == len(reported)
    for record in reported:
        used = served[record.provider_response_id]
        assert (record.usage.input_tokens, record.usage.output_tokens) == (used.input, used.output)
        assert record.cost_micros == used.input + 5 * used.output
    # What the provider billed and no record reports must have been estimated.
    assert sum(map(bool, served.values())) - len(reported) <= sum(
        record.estimated for record in records
    )
    assert not any(
        record.charged_micros for record in records if record.outcome in ("lost", "failed")
    )
    assert min(event.balance_after_micros for event in ledger) >= 0
    await until(
        lambda: len({event["id"] for event in receiver.accepted}) >= len(ledger), seconds=300
    )
    for account in {event.account_id for event in ledger}:
        own = [event for event in ledger if event.account_id == account]
        assert [e["id"] for e in receiver.events if e["subject"] == account] == [
            event.id for event in own
        ]
        moved = sum(e.credit_granted.amount_micros - e.credit_expired.amount_micros for e in own)
        moved -= sum(event.usage_recorded.charged_micros for event in own)
        assert (await app.account(account)).balance_micros == moved
    return Counter(record.outcome for record in records)


async def judge_streams_and_effects(app, load):
    ran, seen = Counter(effects(load.effects)), Counter()
    assert set(ran.values()) == set(load.charges.values()) == {1}
    for session_id, received in load.received.items():
        assert received and received == (await app.events(session_id))[: len(received)]
    for (session_id,) in await app.sql(
        "SELECT id FROM sessions WHERE account_id = ANY($1)", ACCOUNTS
    ):
        streamed = defaultdict(str)
        for event in await app.events(session_id):
            seen.update(happenings(event))
            streamed[event.text_delta.message_id] += event.text_delta.text
            if message := event.HasField("message_completed") and event.message_completed:
                assert streamed[message.message_id] == message.content[0].text
            if event.tool_finished.result.content[:1] == [pb.Part(text="done")]:
                assert ran[event.tool_finished.call_id] == 1
            for part in event.tool_finished.result.content:
                if part.text.startswith('{"mine": {"text"'):
                    assert json.loads(part.text)["mine"]["text"] == " ".join(
                        load.owners[session_id]
                    )
                    seen["notes read"] += 1
    [[seen["fenced writes"]]] = await app.sql("SELECT count(*) FROM refused_writes")
    assert [kind for kind in EXPECTED if not seen[kind]] == []
    counted = {kind: seen[kind] for kind in ("fenced writes", "notes read", *EXPECTED)}
    return {"effects": len(ran), "callers' effects": len(load.charges), **counted}


def happenings(event):
    yield event.WhichOneof("kind")
    yield pb.TurnState.Name(event.turn_changed.state)
    yield pb.WaitReason.Name(event.turn_changed.wait_reason)
