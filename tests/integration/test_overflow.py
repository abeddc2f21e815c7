"""A prompt that is too long leads to a summary, in whatever words the provider says so."""

import pytest

from turngate.testing import Fault

FACT = "Fact {} is " + "worth keeping. " * 60


def is_summary(request):
    return request.instructions.startswith("Summarise")


@pytest.mark.parametrize("facts_a_turn", [1, 4])
async def test_a_rejection_of_a_larger_prompt_leads_to_a_summary(app, facts_a_turn):
    def small_model(request):
        if request.prompt_tokens > 1500:
            return Fault("invalid")
        return "A summary." if is_summary(request) else "Noted."

    app.sim.respond = small_model
    session = await app.session()
    for number in range(10):
        assert (await session.run(FACT.format(number) * facts_a_turn)).output == "Noted."
    done = await app.events(session.id, "context_compacted")
    assert {(compaction.trigger, compaction.elided) for compaction in done} == {("overflow", False)}
    assert "left out" not in str(app.sim.requests[-1].body)


async def test_a_guess_that_gets_no_summary_leaves_the_history_whole(app):
    session = await app.session()
    app.sim.respond = lambda request: "Noted."
    for number in range(5):
        await session.run(FACT.format(number))
    app.sim.respond = lambda request: Fault("invalid")
    assert (await (await session.start("And now?")).wait()).failure.code == "provider_rejected"
    assert any(map(is_summary, app.sim.requests))
    app.sim.respond = lambda request: "Noted."
    await session.run("And now?")
    assert all(f"Fact {number}" in str(app.sim.requests[-1].body) for number in range(5))
    assert await app.events(session.id, "context_compacted") == []
