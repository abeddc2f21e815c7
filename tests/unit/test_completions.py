"""Raw prompts: a model's chat template is rendered, and its reply read through the profile."""

import json
from dataclasses import replace

import pytest

from support.providers import REQUEST, decode, exchange
from support.templates import API, PLAIN, STRICT, WITH_TOOLS
from turngate.contracts.config import load_config
from turngate.contracts.errors import SetupError
from turngate.contracts.history import Step
from turngate.providers.catalog import Catalog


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
