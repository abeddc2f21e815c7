"""Long sessions."""

import pytest

from support.deployment import model
from support.providers import APIS
from turngate.client import pb
from turngate.rules import compaction
from turngate.rules.prompts import SUMMARY_HEADING
from turngate.testing import Call, Fault, Gate, Reply, Tokens

SMALL = {"sim": {"context_window": 4000, "max_output_tokens": 500}}
STEP = Reply("Reading. ", [Call("long_output", {"lines": 100})], reasoning="Hm.")


def is_summary(request):
    return request.instructions.startswith("Summarise")


def working(app, steps, summary=lambda request: "The summary."):
    """A model that calls a tool `steps` times, and then answers."""

    def respond(request):
        nonlocal steps
        if is_summary(request):
            return summary(request)
        steps -= 1
        return STEP if steps >= 0 else "Done"

    app.sim.respond = respond


async def compactions(app, turn):
    return await app.events(turn.session_id, "context_compacted")


@pytest.mark.parametrize("api", APIS)
async def test_a_full_context_is_compacted_inside_the_same_attempt(deploy, api):
    app = await deploy(api, models=SMALL | {"cheap": model(price={"input": 0.5, "output": 1})})
    app.sim.context_window = 4000
    working(app, 30)
    session = await app.session("long_output", summary_model="cheap")
    turn = await session.run("the task")
    assert (turn.output, turn.execution_generation) == ("Done", 1)
    done = await compactions(app, turn)
    assert len(done) >= 2
    assert all(
        c.trigger == "threshold" and c.tokens_before >= 0.9 * 3500 > 2 * c.tokens_after
        for c in done
    )
    summary, task, *recent = app.sim.requests[-1].messages
    assert (summary.text, task.text, recent[0].role) == (
        f"{SUMMARY_HEADING}\nThe summary.",
        "the task",
        "assistant",
    )
    assert (
        "Earlier summary: The summary."
        in [r for r in app.sim.requests if is_summary(r)][1].last.text
    )
    records = await app.usage()
    assert [(r.purpose, r.model) for r in records if r.model != "sim"] == [
        ("compaction", "cheap")
    ] * len(done)
    assert (len(records), sum(r.charged_micros for r in records)) == (
        31 + len(done),
        turn.charged_micros,
    )
    kinds = [item.WhichOneof("kind") for item in await session.history()]
    assert (kinds.count("tool_result"), kinds.count("compaction_summary")) == (30, len(done))
    keys = {
        request.body.get("prompt_cache_key")
        for request in app.sim.requests
        if not is_summary(request)
    }
    assert len(keys) == (len(done) + 1 if api == "openai-responses" else 1)


async def test_an_overflow_is_recovered_even_when_the_summary_request_overflows_too(app):
    app.sim.context_window = 2500
    working(app, 12)
    turn = await app.run(tools=["long_output"])
    assert turn.output == "Done"
    assert {(c.trigger, c.elided) for c in await compactions(app, turn)} == {("overflow", False)}
    app.sim.context_window = None
    session = app.client.session(turn.session_id)
    working(app, 10, lambda request: Fault("overflow") if request.size > 2000 else "Short.")
    await session.run("more")
    before = len(app.sim.requests)
    asked = await app.call("CompactSession", session_id=session.id)
    await (await session.attach(asked.turn.id)).result()
    sizes = [request.size for request in app.sim.requests[before:]]
    assert sizes[0] > sizes[1] > 2000 > sizes[-1]
    assert not (await compactions(app, turn))[-1].elided


@pytest.mark.parametrize(
    ("bad", "tries"),
    [
        (Reply(" "), 4),
        (Reply("Let me see.", STEP.calls), 4),
        (Reply(["longer " * 9000], usage=Tokens(1, 1)), 3),
        (Fault("overflow"), 10),
    ],
)
async def test_a_bad_summary_is_never_installed_and_old_steps_go_only_once_they_do_not_fit(
    deploy, bad, tries
):
    app = await deploy(models=SMALL)
    working(app, 15, lambda request: bad)
    turn = await app.run(tools=["long_output"])
    [done] = await compactions(app, turn)
    assert (turn.output, done.elided, done.tokens_before > 3500) == ("Done", True, True)
    assert sum(map(is_summary, app.sim.requests)) == tries
    assert app.sim.requests[-1].messages[0].text.endswith(compaction.ELIDED)


async def test_the_providers_count_decides_even_where_it_is_far_above_our_estimate(app):
    app.sim.respond = lambda request: "The summary." if is_summary(request) else "Done"
    dense = Reply(calls=STEP.calls, usage=Tokens(95_000))
    [done] = await compactions(app, await app.run(*[STEP] * 5, dense, tools=["long_output"]))
    assert done.tokens_before > 95_000 > 2 * done.tokens_after


async def test_an_outage_at_the_threshold_leaves_the_context_whole(app):
    app.sim.script(Reply("Remember me.", usage=Tokens(95_000)))
    session = await app.session()
    await session.run("one")
    app.sim.respond = lambda request: Fault("quota")
    turn = await (await session.start("two")).wait()
    assert (turn.failure.code, await compactions(app, turn)) == ("provider_credentials", [])


@pytest.mark.parametrize(
    ("instructions", "task", "lines"),
    [("x" * 11_000, "task", 20), ("", "t" * 2400, 100), ("", "task", 3000)],
    ids=["long instructions", "a long task", "long output"],
)
async def test_the_task_and_the_newest_result_survive_a_small_window(
    deploy, instructions, task, lines
):
    app = await deploy(models=SMALL)
    app.sim.context_window, left = 4000, iter(range(20))
    step = Reply(calls=[Call("long_output", {"lines": lines})])
    app.sim.respond = lambda r: (
        " " if is_summary(r) else "Done" if next(left, None) is None else step
    )
    turn = await (await app.session("long_output", instructions=instructions)).run(task)
    assert await compactions(app, turn)
    for request in [request for request in app.sim.requests if not is_summary(request)][1:]:
        assert request.last.role == "tool" and task in [
            message.text for message in request.messages
        ]


async def test_a_transient_failure_of_the_summary_is_retried(deploy):
    app = await deploy(models=SMALL)
    answers = iter([Fault("overloaded"), "The summary."])
    working(app, 14, lambda request: next(answers))
    assert [c.elided for c in await compactions(app, await app.run(tools=["long_output"]))] == [
        False
    ]


@pytest.mark.parametrize("configured_window", [4000, 100_000])
async def test_only_input_that_cannot_fit_fails_and_the_next_turn_works(deploy, configured_window):
    app = await deploy(
        models={"sim": {"context_window": configured_window, "max_output_tokens": 500}}
    )
    app.sim.context_window = 4000
    working(app, 0)
    session = await app.session()
    await session.run("small")
    turn = await (await session.start("huge " * 10_000)).wait()
    assert (turn.failure.code, turn.failure.retryable) == ("context_compaction_failed", False)
    assert (await session.run("small again")).output == "Done"
    assert app.sim.requests[-1].last.text == "small again"


async def test_input_during_compaction_waits_for_it_and_a_real_response_follows(deploy):
    app = await deploy(models=SMALL)
    gate = Gate()
    working(app, 14, lambda request: Reply("The summary.", gate=gate))
    session = await app.session("long_output")
    run = await session.start("go")
    await gate.reached()
    await session.start("meanwhile", if_busy=pb.IF_BUSY_STEER, priority=pb.INPUT_PRIORITY_NOW)
    gate.open()
    assert (await run.result()).output == "Done"
    [at] = [index for index, request in enumerate(app.sim.requests) if is_summary(request)]
    assert app.sim.requests[at + 1].last.text == "meanwhile"
    assert "The summary." not in str(await app.events(session.id))


async def test_compact_session_runs_at_the_next_boundary_or_as_a_maintenance_turn(app):
    working(app, 4)
    session = await app.session("long_output")
    asked = await app.call("CompactSession", session_id=session.id)
    assert (
        await (await session.attach(asked.turn.id)).result()
    ).stop_reason == pb.STOP_REASON_MAINTENANCE
    assert app.sim.requests == []
    await session.run("one")
    asked = await app.call("CompactSession", session_id=session.id)
    turn = await (await session.attach(asked.turn.id)).result()
    assert (turn.stop_reason, turn.output, turn.charged_micros > 0) == (
        pb.STOP_REASON_MAINTENANCE,
        "",
        True,
    )
    app.sim.script(STEP, STEP, Reply("Last. ", STEP.calls, gate=(gate := Gate())))
    run = await session.start("two")
    await gate.reached()
    assert (await app.call("CompactSession", session_id=session.id)).turn.id == run.turn.id
    gate.open()
    assert (await run.result()).output == "Done"
    assert [c.trigger for c in await compactions(app, turn)] == ["request"] * 2


async def test_events_say_how_full_the_context_is_and_guidance_comes_once_per_mark(deploy):
    app = await deploy(models={"sim": {"context_window": 10_000, "max_output_tokens": 100}})
    counts = [1000, 6100, 6500, 8100, 8200]
    script = [
        Reply(calls=[Call("lookup", {"key": "a"})], usage=Tokens(count, 0)) for count in counts
    ]
    turn = await app.run(*script, "Done", tools=["lookup"], context_guidance=True)
    measured = await app.events(turn.session_id, "context_measured")
    assert [(m.used_tokens, m.context_window) for m in measured[:5]] == [
        (n, 10_000) for n in counts
    ]
    tails = [request.last.text for request in app.sim.requests]
    assert [("60%" in tail, "80%" in tail) for tail in tails if "full" in tail] == [
        (True, False),
        (False, True),
    ]
