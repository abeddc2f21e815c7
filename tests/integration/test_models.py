"""Models in whole turns: changing them, falling back, keys, prices and reloads."""

import json
import signal
from itertools import pairwise

import pytest

from support.deployment import PRICE, model
from support.providers import APIS
from support.waiting import until
from turngate.client import pb
from turngate.testing import Call, Fault, Gate, Reply, Tokens

THINKING = Reply("So. ", [Call("lookup", {"key": "a"}, id="call_1")], reasoning="Why.")


async def with_every_protocol(deploy):
    app = await deploy()
    providers = {
        api: {"api": api, "base_url": app.sim.url, "transport": "http-sse"} for api in APIS
    }
    await app.reload(providers=providers, models={api: model(provider=api) for api in APIS})
    return app


async def update_agent(app, session, **fields):
    mask = {"paths": [f"agent.{name}" for name in fields]}
    await app.call("UpdateSession", session_id=session.id, agent=fields, update_mask=mask)


async def test_a_session_changes_model_and_reasoning_goes_only_to_its_maker(deploy):
    app = await with_every_protocol(deploy)
    session = await app.session("lookup")
    for number, api in enumerate(APIS * 2):
        await update_agent(app, session, model=api)
        app.sim.script(THINKING, "Done")
        assert (await session.run("go")).model == api
        steps = [message for message in app.sim.requests[-1].messages if message.calls]
        assert [n for n, step in enumerate(steps) if step.reasoning] == list(
            range(number % 3, number + 1, 3)
        )


async def test_anthropic_reasoning_is_dropped_once_what_came_before_it_changes(deploy):
    app = await deploy("anthropic")
    session = await app.session("lookup")
    for instructions, replayed in (("One.", [1]), ("One.", [1, 1]), ("Two.", [0, 0, 1])):
        await update_agent(app, session, instructions=instructions)
        app.sim.script(THINKING, "Done")
        await session.run("go")
        assert [len(m.reasoning) for m in app.sim.requests[-1].messages if m.calls] == replayed


@pytest.mark.parametrize("api", APIS)
async def test_the_prompts_prefix_is_byte_stable_from_step_to_step(deploy, api):
    app = await deploy(api, providers={"sim": {"transport": "http-sse", "dialect": "openai"}})
    await app.run(THINKING, THINKING, THINKING, "Done", tools=["lookup"], instructions="Stay.")
    bodies = [json.dumps(request.body) for request in app.sim.requests]
    breakpoint = ', "cache_control": {"type": "ephemeral"}'
    assert bodies[-1].count(breakpoint) == (3 if api == "anthropic" else 0)
    for earlier, later in pairwise(body.replace(breakpoint, "") for body in bodies):
        assert later.startswith(earlier.removesuffix("]}"))
    await app.run("Another session")
    keys = [request.body.get("prompt_cache_key") for request in app.sim.requests]
    assert api == "anthropic" or (len(set(keys[:4])), len(set(keys))) == (1, 2)


async def test_a_declared_phase_wins_and_commentary_alone_is_no_answer(deploy):
    app = await deploy("openai-responses")
    script = [
        Reply("Early.", THINKING.calls, phase="final_answer"),
        Reply("Working.", phase="commentary"),
        "Done",
    ]
    turn = await app.run(*script, tools=["lookup"])
    messages = await app.events(turn.session_id, "message_completed")
    assert [m.phase for m in messages] == [
        pb.PHASE_FINAL_ANSWER,
        pb.PHASE_COMMENTARY,
        pb.PHASE_FINAL_ANSWER,
    ]
    assert (await app.events(turn.session_id, "text_delta"))[1].phase == pb.PHASE_COMMENTARY
    assert turn.output == "Done"


async def test_settings_are_sent_and_the_tier_is_priced_as_served(deploy):
    app = await deploy(models={"sim": {"service_tiers": {"priority": {"input": 2, "output": 10}}}})
    agent = {
        "service_tier": "priority",
        "reasoning_effort": "low",
        "temperature": 0.0,
        "top_p": 0.5,
    }
    served = await app.run(
        Reply("x", reasoning="y", usage=Tokens(10, 10), service_tier="priority"), **agent
    )
    demoted = await app.run(Reply("x", usage=Tokens(10, 10), service_tier="default"), **agent)
    assert (served.charged_micros, demoted.charged_micros) == (120, 60)
    assert agent.items() <= app.sim.requests[0].body.items()
    assert [delta.text for delta in await app.events(served.session_id, "reasoning_delta")] == ["y"]


async def test_a_provider_run_tool_is_an_event_and_a_line_item(deploy):
    search = {"type": "web_search_20260209", "name": "web_search", "max_uses": 2}
    settings = {"provider_tools": {"search": search}, "price": PRICE | {"web_search": 0.01}}
    app = await deploy("anthropic", models={"sim": settings})
    found = Reply(search=["https://example.com"], finish="pause", usage=Tokens(10, 0))
    turn = await app.run(found, Reply("Found.", usage=Tokens()), tools=["search"])
    [used] = await app.events(turn.session_id, "provider_tool_used")
    assert (used.name, used.citations[0].url, turn.output) == (
        "web_search",
        "https://example.com",
        "Found.",
    )
    assert app.sim.requests[0].body["tools"] == [search]
    assert turn.charged_micros == 10 + 10_000
    assert [(r.estimated, len(r.line_items)) for r in await app.usage()] == [(False, 2), (False, 0)]


@pytest.mark.parametrize(
    ("kind", "requests", "code"),
    [
        ("server_error", 9, "provider_unavailable"),
        ("overloaded", 9, "provider_overloaded"),
        ("rate_limit", 11, "provider_rate_limited"),
        ("quota", 2, "provider_credentials"),
        ("invalid", 1, "provider_rejected"),
    ],
)
async def test_each_failure_class_has_a_bounded_policy(deploy, kind, requests, code):
    app = await deploy(turns={"retry_base_seconds": 0.001})
    app.sim.respond = lambda request: Fault(kind)
    turn = await app.run()
    assert (turn.failure.code, len(app.sim.requests), turn.charged_micros) == (code, requests, 0)
    assert turn.failure.retryable == (kind != "invalid")


async def test_retry_after_sets_the_durable_timer(app):
    app.sim.script(Fault("rate_limit", retry_after=600))
    run = await (await app.session()).start("go")
    assert "rate_limited" in (await app.waiting(run, pb.WAIT_REASON_RETRY)).wait_detail
    [row] = await app.sql("SELECT wait_until - progress_time FROM turns")
    assert 600 <= row[0].total_seconds() < 601


async def test_a_fallback_model_takes_over_at_its_own_price(deploy):
    app = await deploy(models={"spare": model(price={"input": 7, "output": 9})})
    app.sim.respond = lambda r: (
        Fault("overloaded") if r.model == "sim" else Reply("Spare", usage=Tokens(1, 1))
    )
    turn = await app.run(fallback_models=["spare"])
    assert (turn.output, turn.charged_micros) == ("Spare", 16)
    assert [record.model for record in await app.usage()] == ["sim"] * 3 + ["spare"]


async def test_a_refused_key_rests_files_are_read_again_and_no_key_leaks(deploy, tmp_path, logs):
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfsk-bad\r\nsk-good\r\n")
    app = await deploy(providers={"sim": {"api_key_file": "keys"}})
    app.sim.respond = lambda request: "Fine" if "good" in request.key else Fault("auth")
    turns = []
    while "sk-bad" not in [request.key for request in app.sim.requests] or len(turns) < 6:
        turns.append(await app.run())
    assert {(turn.output, turn.execution_generation) for turn in turns} == {("Fine", 1)}
    assert [request.key for request in app.sim.requests].count("sk-bad") == 1
    keys.write_text("sk-worse")
    failed = await app.run()
    assert (failed.failure.code, app.sim.requests[-1].key) == ("provider_credentials", "sk-worse")
    stored = (
        await app.events(failed.session_id),
        (await app.workflow_history(failed)).to_json(),
        logs,
    )
    assert "[key]" in str(logs) and "sk-worse" not in str(stored)


async def test_a_stored_item_that_the_provider_rejects_does_not_poison_the_session(app):
    app.sim.respond = lambda r: (
        Fault("invalid") if "poison" in str(r.body) else f"Saw {len(r.messages)}"
    )
    session = await app.session()
    assert (await (await session.start("poison")).wait()).failure.code == "provider_rejected"
    assert (await session.run("harmless")).output == "Saw 1"
    assert ((await session.run("more")).output, len(app.sim.requests)) == ("Saw 3", 9)
    [withheld] = await app.events(session.id, "history_withheld")
    assert (withheld.positions, withheld.reason) == ([1], "rejected")


async def test_a_rejected_answer_or_a_template_that_wants_alternating_roles_heals_too(app):
    def strict(request):
        roles = [message.role for message in request.messages]
        is_refused = "poison" in str(request.body) or any(a == b for a, b in pairwise(roles))
        return Fault("invalid") if is_refused else " | ".join(m.text[:4] for m in request.messages)

    app.sim.respond = strict
    app.sim.script("Kept", "poison")
    session = await app.session()
    ends = [await (await session.start(text)).wait() for text in ("one", "two", "three", "four")]
    assert [turn.failure.code for turn in ends] == ["", "", "provider_rejected", ""]
    assert (
        ends[-1].output.startswith("one | Kept | two | [Con")
        and "four" in app.sim.requests[-1].last.text
    )


async def test_a_schema_with_a_huge_integer_is_sent_as_it_is(app):
    schema = {"type": "object", "properties": {"n": {"maximum": 10**30}}}
    await app.run(caller_tools=[{"name": "mine", "parameters_json": json.dumps(schema)}])
    assert app.sim.requests[0].body["tools"][0]["function"]["parameters"] == schema


async def test_list_models_shows_the_accounts_own_rates(app):
    client = await app.new_account("reseller", 0, markup_percent="12.5")
    [listed] = (await app.call("ListModels", client)).models
    assert (listed.name, listed.is_default, listed.rates["output_tokens"]) == ("sim", True, "5.625")


async def test_sighup_reloads_and_leaves_running_turns_and_a_good_configuration_alone(deploy):
    app = await deploy(worker=False)
    processes = [await app.spawn("api"), await app.spawn("worker")]
    client = app.connect(app.client.key, processes[0].address)

    async def hang_up(outcome):
        for process in processes:
            process.send(signal.SIGHUP)
        await until(lambda: all(outcome in process.log.read_text() for process in processes))

    app.sim.script(
        Reply("x", THINKING.calls, gate=(gate := Gate()), usage=Tokens(1)),
        Reply("y", usage=Tokens(1)),
    )
    run = await (await client.create_session(tools=["lookup"])).start("go")
    await gate.reached()
    await hang_up("is unchanged")
    app.configure(models={"sim": {"price": {"input": 100}}})
    await hang_up("was reloaded")
    app.configure(mystery=1)
    await hang_up("mystery: unknown key")
    gate.open()
    assert (await run.result()).charged_micros == 2
    app.sim.script(Reply("z", usage=Tokens(1)))
    assert (await (await client.create_session()).run("go")).charged_micros == 100
