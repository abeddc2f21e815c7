"""Conversations move in and out, and none that is let in keeps its session from taking a turn."""

import base64
import json
import random

import pytest

from support.deployment import model
from support.files import pdf
from support.tools import picture
from support.waiting import refused
from turngate.client import File, Image, TurngateError, pb
from turngate.testing import Call, Reply

APIS = ["openai-chat", "openai-responses", "anthropic"]


def user(text, **more):
    return pb.HistoryItem(user_message={"input": [{"text": text}], **more})


def step(text="", *call_ids, name="lookup", arguments="{}"):
    calls = [{"id": each, "name": name, "arguments_json": arguments} for each in call_ids]
    return pb.HistoryItem(
        model_step={"messages": [{"content": [{"text": text}]}], "tool_calls": calls}
    )


def result(call_id, text="value"):
    return pb.HistoryItem(tool_result={"call_id": call_id, "result": {"content": [{"text": text}]}})


async def busy_session(app):
    session = await app.session("lookup", "screenshot")
    app.sim.script(
        Reply("Looking. ", [Call("lookup", {"key": "\0é"}), Call("screenshot")]), "Done. " * 300
    )
    await session.run(["One", Image(picture()), File(pdf("A page"), "a.pdf")], user="ada")
    await session.run("Two " * 300)
    await (
        await session.attach((await app.call("CompactSession", session_id=session.id)).turn.id)
    ).result()
    await session.run("Three")
    return session


async def test_a_history_comes_back_as_it_went_in_and_gives_the_same_prompt(app):
    source = await busy_session(app)
    history = await source.history()
    assert any(item.kept_positions for item in history)
    copy = await app.client.create_session(history=history, tools=["lookup", "screenshot"])
    assert await copy.history() == history
    for session in (source, copy):
        await session.run("Four")
    ours, theirs = ([(m.role, m.text, m.images) for m in r.messages] for r in app.sim.requests[-2:])
    assert ours == theirs
    await source.delete()
    await (await copy.regenerate(history[0].turn_id)).result()
    assert app.sim.requests[-1].last.images == [picture()]


async def test_a_history_with_a_hidden_note_that_its_summary_keeps_can_be_imported(app):
    session = await app.session()
    for _ in range(4):
        await session.run("Words " * 300)
    app.sim.script("", "Here")
    await session.run("Speak")
    await (
        await session.attach((await app.call("CompactSession", session_id=session.id)).turn.id)
    ).result()
    history = await session.history()
    assert set(history[-1].kept_positions) - {item.position for item in history}
    await (await app.client.create_session(history=history)).run("Go on")
    assert [message.text for message in app.sim.requests[-1].messages][-3:] == [
        "Speak",
        "Here",
        "Go on",
    ]


@pytest.mark.parametrize(
    ("history", "cause"),
    [
        ([user("a"), pb.HistoryItem()], "history[1]: is empty"),
        ([user(" ")], "history[0].user_message.input: must have some text"),
        ([user("a", user="\0")], "history[0].user_message.user: may not contain NUL"),
        ([user("a"), step(" ")], "history[1].model_step: has neither"),
        ([user("a"), result("x")], "history[1].tool_result: 'x' is no unanswered call"),
        ([user("a"), step("", "x")], "history[1].model_step: the call 'x' has no result"),
        (
            [step("", "x"), user("a"), result("x")],
            "history[0].model_step: the call 'x' has no result",
        ),
        (
            [step("", "x", "y"), result("x"), result("x")],
            "history[2].tool_result: 'x' is no unanswered",
        ),
        ([step("", "x"), result("x"), result("x")], "history[2].tool_result"),
        (
            [step("", "x", "x"), result("x"), result("x")],
            "history[0].model_step.tool_calls: two calls",
        ),
        ([step("", ""), result("")], "history[0].model_step.tool_calls[0].id: is required"),
        ([step("", *map(str, range(129)))], "history[0].model_step.tool_calls: may have 128"),
        ([pb.HistoryItem(note="")], "history[0].note: is blank"),
        (
            [pb.HistoryItem(compaction_summary="s", kept_positions=[1])],
            "history[0].kept_positions: 1 is not",
        ),
        (
            [pb.HistoryItem(note="a", time={"seconds": 2**60})],
            "history[0].time: is not a valid time",
        ),
        ([user("a"), step("x" * 2**21)], "history[1]: may have 2097152 bytes"),
        (
            [pb.HistoryItem(user_message={"input": [{"blob": {"data": b"?"}}]})],
            "history[0].user_message.input[0].blob",
        ),
    ],
    ids=lambda value: value[:45] if isinstance(value, str) else "",
)
async def test_a_bad_item_is_refused_by_its_position_and_nothing_is_stored(tenant, history, cause):
    upload = pb.HistoryItem(user_message={"input": [{"blob": {"data": picture()}}]})
    with refused("INVALID_ARGUMENT", cause):
        await tenant.client.create_session(
            history=[*history, upload] if "has no" not in cause else history
        )
    assert (await tenant.client.list_sessions(), (await tenant.account()).artifact_bytes) == ([], 0)


async def test_an_import_cannot_name_another_accounts_artifact(app):
    session = await app.session()
    await session.run(["Secret", Image(picture())])
    history, other = await session.history(), await app.new_account("other", 10**8)
    with refused(
        "INVALID_ARGUMENT", "history[0].user_message.input[1].artifact: the account has no"
    ):
        await other.create_session(history=history)
    history[0].user_message.input[1].artifact.unavailable_reason = "expired"
    await (await other.create_session(history=history)).run("Show it")
    assert not any(message.images for message in app.sim.requests[-1].messages)
    assert await app.sql("SELECT FROM artifact_shares") == []


def random_history(chance):
    texts = ["", " ", "\0", "é🙂", "<|im_start|>", "Some words."]
    history = []
    for _ in range(chance.randrange(1, 8)):
        ids = chance.sample(["call_0", "functions.f:1", "x" * 99, "é"], chance.choice([0, 1, 3]))
        arguments = chance.choice(["", "[]", "{", '{"a": NaN}', '{"a": "\\ud800"}', '{"a": 1}'])
        called = step(
            chance.choice(texts), *ids, name=chance.choice(["", "a.b c", "f"]), arguments=arguments
        )
        results = [result(each, chance.choice(texts)) for each in chance.sample(ids, len(ids))]
        kept = [n for n in range(1, len(history) + 1) if chance.random() < 0.3]
        history += chance.choice(
            [
                *[[user(chance.choice(texts[2:]))]] * 2,
                *[[called, *results]] * 4,
                [pb.HistoryItem(note="Mind this.")],
                [pb.HistoryItem(compaction_summary="Earlier.", kept_positions=kept)],
            ]
        )
    return history


@pytest.mark.parametrize("api", APIS)
async def test_any_history_that_is_let_in_is_one_that_the_provider_takes(deploy, api):
    app, chance, taken = await deploy(api), random.Random(api), 0
    for _ in range(50):
        try:
            session = await app.client.create_session(history=random_history(chance))
        except TurngateError as error:
            assert "history[" in str(error)
            continue
        taken += 1
        assert (await session.run("Go on")).output == "You said: Go on"
        items = await session.history()
        await (await session.fork(chance.choice(items).turn_id)).run("Go on")
    assert [request.rejection for request in app.sim.requests if request.rejection] == []
    assert taken > 20 and len(app.sim.requests) == 2 * taken


async def test_a_history_that_is_too_long_is_compacted_by_the_first_turn(deploy):
    app = await deploy(models={"sim": model(context_window=4000, max_output_tokens=500)})
    app.sim.respond = lambda r: "A summary." if r.instructions.startswith("Summarise") else "Fine."
    history = [
        item
        for n in range(200)
        for item in (user(f"Question {n}? " * 9), step(f"Answer {n}. " * 9))
    ]
    session = await app.client.create_session(history=history)
    assert (await session.run("Go on")).output == "Fine."
    [compacted] = await app.events(session.id, "context_compacted")
    assert not compacted.elided and max(r.prompt_tokens for r in app.sim.requests) < 4000
    assert "Question 0?" in app.sim.requests[0].last.text


async def test_export_and_import_move_a_session_with_its_files_to_another_account(app):
    source = await busy_session(app)
    app.sim.script(Reply(calls=[Call("ask_user", {"question": "?"})]))
    await source.update(tools=["ask_user"])
    history = await source.history()
    await app.waiting(await source.start("Unfinished"), pb.WAIT_REASON_ACTION)
    other = await app.new_account("other", 10**8)

    _, lines, _ = await app.cli("sessions", "export", source.id)
    status, made, _ = await app.cli("sessions", "import", "-", stdin=lines.encode())
    assert (status, await app.client.session(made.strip()).history()) == (0, history)
    status, _, error = await app.cli(
        "sessions", "import", "-", stdin=lines.encode(), TURNGATE_API_KEY=other.key
    )
    assert status == 1 and "line 1: user_message.input[1].artifact: the account has no" in error

    _, lines, _ = await app.cli("sessions", "export", source.id, "--with-files")
    _, made, _ = await app.cli(
        "sessions", "import", "-", stdin=lines.encode(), TURNGATE_API_KEY=other.key
    )
    await source.delete()
    await (await other.session(made.strip()).regenerate(history[0].turn_id)).result()
    assert (
        app.sim.requests[-1].last.images == [picture()]
        and "A page" in app.sim.requests[-1].last.text
    )


async def test_import_reads_chat_completions_messages(app):
    call = {
        "id": "call_0",
        "type": "function",
        "function": {"name": "lookup", "arguments": '{"key": "a"}'},
    }
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(picture()).decode()}"},
    }
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "How can I help?"},
        {"role": "user", "content": [{"type": "text", "text": "Café?"}, image]},
        *[
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_0", "content": "b"},
        ]
        * 2,
        {"role": "assistant", "content": "Yes."},
    ]
    saved = (
        json.dumps(messages, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16")
    )
    (app.folder / "chat.json").write_bytes(saved)
    _, made, _ = await app.cli("sessions", "import", "chat.json", "--user", "ada")
    await app.client.session(made.strip()).run("Next")
    request = app.sim.requests[-1]
    assert [m.text for m in request.messages[1:]] == [
        "How can I help?",
        "Café?",
        "",
        "b",
        "",
        "b",
        "Yes.",
        "Next",
    ]
    assert (request.instructions, request.messages[2].images) == ("Be brief.", [picture()])

    two = "\n".join(json.dumps({"messages": each}) for each in (messages, messages[:4]))
    status, _, error = await app.cli("sessions", "import", "-", stdin=two.encode())
    assert status == 1 and "line 2, message 4: model_step: the call 'call_0' has no result" in error
    assert len(await app.client.list_sessions()) == 1
