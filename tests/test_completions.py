"""Raw prompts: a model's chat template is rendered, and its reply read through the profile."""

import json
from dataclasses import replace

import pytest

from support.deployment import model
from support.providers import REQUEST, decode, exchange
from turngate.contracts.config import load_config
from turngate.contracts.errors import SetupError
from turngate.contracts.history import Step
from turngate.providers.catalog import Catalog
from turngate.testing import Call, Reply

API = "openai-completions"
PLAIN = """{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
WITH_TOOLS = """{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}
{% for message in messages %}
<|{{ message.role }}|>{% generation %}{{ message.content }}{% endgeneration %}
{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{ eos_token }}
{% endfor %}
<|assistant|>{% if enable_thinking is not false %}<think>{% endif %}"""
STRICT = """{{ bos_token }}{% for message in messages %}
{% if (message.role == "user") != (loop.index is odd) %}{{ raise_exception("Alternate!") }}{% endif %}
{{ message.role | capitalize }}: {{ message.content }}
{% endfor %}Assistant:"""


def load(folder, template, name="model.jinja", **settings):
    (folder / name).write_bytes(template if isinstance(template, bytes) else template.encode())
    lines = [
        f"{key} = {json.dumps(value)}"
        for key, value in ({"chat_template": name} | settings).items()
    ]
    (folder / "turngate.toml").write_text(
        f'[providers.raw]\napi = "{API}"\nbase_url = "http://127.0.0.1:9/v1"\n'
        '[models.raw]\nprovider = "raw"\ncontext_window = 4096\nprice = {input = 1, output = 1}\n'
        + "\n".join(lines)
    )
    return replace(REQUEST, model=Catalog(load_config(folder / "turngate.toml")).find("raw"))


def completion(*texts):
    return [
        *({"choices": [{"text": text}]} for text in texts),
        {"choices": [{"finish_reason": "stop"}]},
    ]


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


def test_the_prompt_is_the_templates_and_the_model_is_stopped_where_its_turn_ends(tmp_path):
    body = exchange(API, replace(load(tmp_path, PLAIN), tools=())).body
    assert body["prompt"] == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert (body["stop"], body["max_tokens"]) == (["<|im_end|>"], 1000)
    body = exchange(API, replace(load(tmp_path, STRICT), tools=())).body
    assert (body["prompt"], body["stop"]) == ("User: Be brief.\n\nhi\nAssistant:", ["\nUser:"])


def test_a_prefill_ends_the_prompt_and_begins_the_answer(tmp_path):
    request = load(tmp_path, PLAIN, prefill='{"answer": ')
    assert exchange(API, request).body["prompt"].endswith('assistant\n{"answer": ')
    assert Step("", "", decode(API, completion("4", "2}"), request).blocks).text == '{"answer": 42}'


def test_thinking_that_the_template_opens_is_reasoning(tmp_path):
    request = load(tmp_path, WITH_TOOLS, eos_token="<|end|>")
    reasoning, answer = decode(API, completion("Hm.</th", "ink>Hi"), request).blocks
    assert (reasoning.kind, reasoning.text, answer.text) == ("reasoning", "Hm.", "Hi")


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("model.jinja", b"\xef\xbb\xbf" + f"{PLAIN}\n \n".replace("\n", "\r\n").encode()),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": PLAIN, "eos_token": {"content": "x"}}),
        ),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": PLAIN}]}),
        ),
    ],
)
def test_a_template_as_people_save_it_gives_the_same_prompt(tmp_path, name, saved):
    assert (
        exchange(API, load(tmp_path, saved, name)).body == exchange(API, load(tmp_path, PLAIN)).body
    )


@pytest.mark.parametrize(
    ("template", "settings", "problem"),
    [
        ("{% for %}", {}, "line 1"),
        ("Hello", {}, "does not write the conversation"),
        ("{{ ''.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        (WITH_TOOLS, {}, "set `eos_token`"),
        (PLAIN.encode("utf-16"), {}, "not UTF-8"),
        ("{}", {"name": "tokenizer_config.json"}, "has no `chat_template`"),
        (PLAIN, {"chat_template": "missing.jinja"}, "No such file"),
        (PLAIN, {"chat_template": ""}, "needs one"),
    ],
)
def test_a_bad_template_is_an_error_at_start_up(tmp_path, template, settings, problem):
    with pytest.raises(SetupError, match=f"models.raw.chat_template: .*{problem}"):
        load(tmp_path, template, **settings)
