"""History is left out only when nothing else can work, and never in silence."""

import re
from datetime import timedelta

import pytest

from support.deployment import model
from turngate.rules import compaction
from turngate.testing import Fault, Reply, Tokens

SMALL = {"sim": {"context_window": 3000, "max_output_tokens": 400}, "cheap": model()}
FACTS = {f"fact-{number}" for number in range(24)}


def facts_in(text):
    return list(dict.fromkeys(re.findall(r"fact-\d+", text)))


def known(request):
    return set(facts_in(" ".join(message.text for message in request.messages)))


def is_summary(request):
    return request.instructions.startswith("Summarise")


def faithful(request):
    return " ".join(facts_in(request.last.text)) + "." if is_summary(request) else "Noted."


def wordy(request):
    """Its summaries pass their cap. Asked for the rest, it gives the facts that are missing."""
    if not is_summary(request):
        return "Noted."
    transcript, _, draft = request.last.text.partition("[Your summary was cut off")
    missing = [fact for fact in facts_in(transcript) if fact not in facts_in(draft)]
    if draft:
        return " ".join(missing) + "."
    return Reply(" ".join(missing[: len(missing) // 2]), finish="length")


def cut_after_the_facts(request):
    return Reply(faithful(request), finish="length" if is_summary(request) else "stop")


def without_cheap_model(fault):
    return lambda request: Fault(fault) if request.model == "cheap" else faithful(request)


async def tell_all(session):
    for number in range(24):
        await session.run(f"fact-{number} is " + "well worth keeping. " * 35)


@pytest.mark.parametrize(
    "respond",
    [wordy, cut_after_the_facts, *map(without_cheap_model, ["invalid", "auth", "server_error"])],
    ids=["wordy", "cut off", "rejected", "no key", "down"],
)
async def test_a_session_keeps_every_fact_whatever_befalls_its_summaries(deploy, respond):
    app = await deploy(models=SMALL)
    app.sim.respond = respond
    session = await app.session(summary_model="cheap")
    await tell_all(session)
    done = await app.events(session.id, "context_compacted")
    assert done and not any(each.elided for each in done)
    assert known(app.sim.requests[-1]) == FACTS


async def test_the_agents_own_model_stands_in_for_a_summary_model_that_is_not_found(deploy):
    app = await deploy(models=SMALL)
    nowhere = {"api": "openai-chat", "base_url": f"{app.sim.url}/nowhere"}
    await app.reload(providers={"gone": nowhere}, models={"cheap": {"provider": "gone"}})
    app.sim.respond = faithful
    await tell_all(await app.session(summary_model="cheap"))
    assert known(app.sim.requests[-1]) == FACTS


async def test_a_summary_model_with_a_small_window_reads_all_of_the_history_in_parts(deploy):
    app = await deploy(models=SMALL | {"cheap": model(context_window=1000, max_output_tokens=200)})
    app.sim.respond = faithful
    await tell_all(await app.session(summary_model="cheap"))
    assert max(r.prompt_tokens for r in app.sim.requests if r.model == "cheap") < 1000
    assert known(app.sim.requests[-1]) == FACTS


@pytest.mark.parametrize("rejections", range(1, 10))
async def test_rejections_that_pass_leave_the_history_whole(app, rejections):
    app.sim.respond = faithful
    session = await app.session()
    for number in range(6):
        await session.run(f"fact-{number}")
    app.sim.script(*[Fault("invalid")] * rejections)
    while (await (await session.start("and now?")).wait()).HasField("failure"):
        pass
    await session.run("and now?")
    assert len(known(app.sim.requests[-1])) == 6
    assert await app.events(session.id, "history_withheld") == []


async def test_only_the_item_that_a_provider_keeps_rejecting_is_withheld_with_an_event(app):
    app.sim.respond = faithful
    session = await app.session()
    for number in range(8):
        await session.run(f"fact-{number}")
    app.sim.respond = lambda r: Fault("invalid") if "fact-2" in known(r) else faithful(r)
    assert (await (await session.start("fact-8")).wait()).failure.code == "provider_rejected"
    await session.run("fact-9")
    assert known(app.sim.requests[-1]) == {f"fact-{number}" for number in range(10) if number != 2}
    [withheld] = await app.events(session.id, "history_withheld")
    assert (list(withheld.positions), withheld.reason) == ([5], "rejected")


async def overflowing_session(deploy, fault):
    """One that can go on only with a summary, and how many facts it has been told."""
    app = await deploy(models=SMALL, turns={"retry_base_seconds": 0.0001})
    app.sim.respond = lambda r: Fault(fault, retry_after=0) if is_summary(r) else "Noted."
    app.sim.context_window = 3000
    session = await app.session()
    for told in range(1, 100):
        if (await (await session.start(f"fact-{told} " + "word " * 150)).wait()).failure.code:
            break
    return app, session, told


@pytest.mark.parametrize("fault", ["server_error", "overloaded", "rate_limit"])
async def test_an_outage_fails_turns_and_loses_no_history_however_often_they_are_retried(
    deploy, fault
):
    app, session, told = await overflowing_session(deploy, fault)
    for _ in range(4):
        assert (await (await session.start("and now?")).wait()).failure.retryable
    app.sim.respond = faithful
    await session.run("and now?")
    assert len(known(app.sim.requests[-1])) == told


@pytest.mark.parametrize("fault", ["invalid", "server_error"])
async def test_a_session_whose_summary_always_fails_goes_on_in_the_end(deploy, monkeypatch, fault):
    if fault == "server_error":
        monkeypatch.setattr(compaction, "_LONGEST_OUTAGE", timedelta(0))
    app, session, _ = await overflowing_session(deploy, fault)
    assert (await (await session.start("and now?")).wait()).failure.code
    await session.run("and now?")
    assert [each.elided for each in await app.events(session.id, "context_compacted")] == [True]


@pytest.mark.parametrize(("before", "after"), [(3, 1), (4, 3), (2, 1), (5, 2)])
async def test_rejections_with_a_break_in_them_leave_the_history_whole(app, before, after):
    app.sim.respond = faithful
    session = await app.session()
    for number in range(6):
        await session.run(f"fact-{number}")
    app.sim.script(*[Fault("invalid")] * before, "Noted.", *[Fault("invalid")] * after)
    for _ in range(8):
        await (await session.start("and now?")).wait()
    assert len(known(app.sim.requests[-1])) == 6
    assert await app.events(session.id, "history_withheld") == []


async def test_a_prompt_that_takes_most_of_ollamas_window_is_answered(deploy):
    app = await deploy(
        providers={"sim": {"dialect": "ollama"}}, models={"sim": {"max_output_tokens": None}}
    )
    app.sim.dialect, app.sim.context_window, app.sim.respond = "ollama", 4096, faithful
    assert (await (await app.session()).run("word " * 2500)).output == "Noted."


@pytest.mark.parametrize("configured_window", [None, 100_000])
async def test_ollama_is_never_left_to_truncate(deploy, configured_window):
    app = await deploy(
        providers={"sim": {"dialect": "ollama"}},
        models={"sim": {"context_window": configured_window}},
    )
    app.sim.dialect, app.sim.context_window, app.sim.respond = "ollama", 3000, faithful
    session = await app.session()
    await tell_all(session)
    assert known(app.sim.requests[-1]) == FACTS
    turn = await (await session.start("too long " * 3000)).wait()
    assert turn.failure.code == "context_compaction_failed"
    assert not any(request.was_truncated for request in app.sim.requests)


async def test_an_answer_to_a_prompt_that_ollama_cut_after_all_is_void(deploy):
    app = await deploy(providers={"sim": {"dialect": "ollama"}})
    app.sim.dialect, app.sim.context_window = "ollama", 8000
    session = await app.session()
    await session.run("learn the window")
    # As if the text had more than twice the tokens that its size suggests.
    app.sim.script(Reply("Based on half of it", usage=Tokens(4002, 5)))
    turn = await (await session.start("dense " * 2000)).wait()
    assert "half" not in turn.output
    assert (await app.events(session.id, "output_discarded"))[0].reason == "provider_overflow"
