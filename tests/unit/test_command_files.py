"""The files that `sessions import` and `agents put` read, as people save them."""

import json

import pytest

from turngate.cli.agent_files import read_agent
from turngate.cli.transcripts import read_conversations
from turngate.client import pb
from turngate.contracts.errors import SetupError

MESSAGES = [{"role": "user", "content": "Café\u2028?"}, {"role": "assistant", "content": "Oui."}]
AGENT = """
instructions = \"\"\"
Be brief.
Café.\"\"\"
tools = ["lookup", { name = "refund", policy = "ask" }]
[[caller_tools]]
name = "mine"
parameters = { type = "object", properties = { policy = { type = "string" } } }
[[sub_agents]]
name = "helper"
agent = { tools = ["lookup"] }
"""


def saved(folder, name, data):
    (path := folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    lines = [json.dumps(message, ensure_ascii=False) for message in MESSAGES]
    for text in (
        "\n\n".join(lines),
        json.dumps(MESSAGES, indent=1),
        json.dumps({"messages": MESSAGES}),
    ):
        [found] = read_conversations(
            saved(tmp_path, "a", text.replace("\n", "\r\n").encode(encoding))
        )
        assert found.items == [
            pb.HistoryItem(user_message={"input": [{"text": "Café\u2028?"}]}),
            pb.HistoryItem(model_step={"messages": [{"content": [{"text": "Oui."}]}]}),
        ]
    _, agent = read_agent(saved(tmp_path, "a.toml", AGENT.replace("\n", "\r\n").encode(encoding)))
    schema = '{"type": "object", "properties": {"policy": {"type": "string"}}}'
    assert agent == pb.Agent(
        instructions="Be brief.\nCafé.",
        tools=[{"name": "lookup"}, {"name": "refund", "policy": pb.TOOL_POLICY_ASK}],
        caller_tools=[{"name": "mine", "parameters_json": schema}],
        sub_agents=[{"name": "helper", "agent": {"tools": [{"name": "lookup"}]}}],
    )


@pytest.mark.parametrize(
    ("read", "data", "cause"),
    [
        (read_conversations, "", "no messages"),
        (read_conversations, '{"note": "a"}\n{"note": }', "line 2"),
        (read_conversations, '{"note": "a"}\n\n{"nope": 1}', "line 3: .*nope"),
        (read_conversations, '[{"role": "human"}]', "message 1: its role is 'human'"),
        (
            read_conversations,
            '[{"role": "user", "content": [{"image_url": "https://x/a"}]}]',
            "not fetched",
        ),
        (
            read_conversations,
            '[{"role": "user", "content": "é"}]'.encode("cp1252"),
            "save it as UTF-8",
        ),
        (read_agent, 'instrucions = "a"', "instrucions"),
        (read_agent, "model = ", "line 1|end of document"),
        (read_agent, "", "no agent"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, read, data, cause):
    with pytest.raises(SetupError, match=cause):
        read(saved(tmp_path, "file", data))
