"""Tools that the provider runs: each has a price, a cap on its uses, and a hold that covers them."""

import pytest

from support.deployment import PRICE
from turngate.testing import Reply, Tokens

SEARCH = {"type": "web_search_20260318", "name": "web_search"}


@pytest.mark.parametrize(
    ("api", "tool"), [("anthropic", SEARCH), ("openai-responses", {"type": "web_search"})]
)
async def test_a_call_that_uses_its_whole_cap_stays_within_its_hold(deploy, api, tool):
    settings = {"provider_tools": {"search": tool}, "price": PRICE | {"web_search": 0.01}}
    app = await deploy(api, models={"sim": settings})

    def search_as_often_as_allowed(request):
        uses = request.body.get("max_tool_calls") or request.body["tools"][0]["max_uses"]
        # Each search adds 15,000 tokens, and the model reads the whole context after each.
        read = sum(request.prompt_tokens + 15_000 * done for done in range(uses + 1))
        return Reply("Found.", search=["https://example.com"], usage=Tokens(read, 1000))

    app.sim.respond = search_as_often_as_allowed
    turn = await app.run(tools=["search"])
    [call] = await app.sql("SELECT hold_micros, hold_tokens FROM model_calls")
    # The simulator counts one of the five searches.
    assert 200_000 < turn.charged_micros + 40_000 <= call["hold_micros"]
    assert turn.usage.input_tokens < call["hold_tokens"]
