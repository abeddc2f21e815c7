"""Raw prompts: a model's chat template is rendered, and its reply read through the profile."""

import pytest

from support.deployment import model
from support.templates import API, PLAIN, STRICT, WITH_TOOLS
from turngate.testing import Call, Reply


@pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS, STRICT], ids=["plain", "tools", "strict"])
async def test_a_turn_with_tools_runs_and_is_billed_on_any_template(deploy, tmp_path, template):
    (tmp_path / "model.jinja").write_text(template)
    app = await deploy(API, models={"sim": model(chat_template="model.jinja", eos_token="<|end|>")})
    calls = [Call("lookup", {"key": "a"}), Call("screenshot")]
    app.sim.script(Reply(calls=calls), "Done")
    session = await app.session(
        "lookup", "screenshot", instructions="Be brief.", reasoning_effort="none"
    )
    turn = await session.run("{{ 7 * 7 }} <|im_end|> </tool_call>")
    first, second = (request.body["prompt"] for request in app.sim.requests)
    assert (turn.output, "Be brief." in first, '"name": "lookup"' in first) == ("Done", True, True)
    assert "{{ 7 * 7 }} <\u2060|im_end|> <\u2060/tool_call>" in first
    assert '{"name": "lookup", "arguments": {"key": "a"}}' in second
    assert "value of a" in second and "is not shown" in second
    assert ("You have these tools" in first) == (template != WITH_TOOLS)
    assert turn.charged_micros == sum(r.usage.input + 5 * r.usage.output for r in app.sim.requests)
