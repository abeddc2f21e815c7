"""Forged cursors and muddled imports are refused by name, or work. See `make fuzz`."""

import base64
import json
import random

import pytest

from support.providers import APIS
from turngate.client import TurngateError, pb

POSITIONS = [
    *(None, True, -1, 0, 1, 2**31, 2**63 - 1, 2**63, 1.5, {}, [], [[]], [1, 2], [""] * 9),
    *("", "a", "\0", "\ud800", "é" * 5000, "'; --", "2026-01-01", "0000-00-00", "99999-01-01"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "2026-01-01T00:00:00"),
]


@pytest.fixture
def rounds(request):
    return range(request.config.getoption("fuzz_rounds"))


def forged(chance, token):
    """A real token with another position in it, or with its bytes or its encoding spoiled."""
    scope, position = json.loads(raw := base64.urlsafe_b64decode(token))
    spot = chance.randrange(len(raw))
    like_it = (
        chance.choices(POSITIONS[14:], k=chance.choice([len(position), chance.randrange(4)]))
        if isinstance(position, list)
        else chance.choice([each for each in POSITIONS if type(each) is type(position)])
    )
    body = chance.choice(
        [
            *[json.dumps([scope, like_it]).encode()] * 4,
            json.dumps([scope, chance.choice(POSITIONS)]).encode(),
            raw[:spot] + chance.randbytes(chance.randrange(3)) + raw[spot + 1 :],
            b"[" * chance.choice([1, 3000]),
        ]
    )
    encoded = base64.urlsafe_b64encode(body).decode()
    return chance.choice([encoded] * 8 + [encoded[:spot], encoded + "é"])


async def test_a_forged_cursor_is_refused_by_name_or_gives_a_page(tenant, rounds):
    for user in ("ada", "bob"):
        session = await tenant.client.create_session(max_cost_micros=10**6)
        for name in ("one", "two"):
            await session.run("go", user=user)
            await tenant.client.put_note(name, "text")
            await tenant.client.put_agent(name, pb.Agent())
        await tenant.grant(1)
    lists = [
        *((rpc, {}) for rpc in ("ListSessions", "ListTurns", "ListAgents", "ListNotes")),
        *((rpc, {}) for rpc in ("ListGrants", "ListLimits", "ListBillingEvents")),
        ("ListSessions", {"order_by": "update_time"}),
        ("ListTurns", {"session_id": session.id}),
        ("ListHistory", {"session_id": session.id}),
        ("ListHistory", {"session_id": session.id, "newest_first": True}),
        ("GetUsage", {"group_by": ["user"]}),
        ("GetUsage", {"group_by": ["day", "user"]}),
    ]
    chance, refusals = random.Random(1), 0
    for rpc, fields in lists:
        field = "cursor" if rpc == "ListBillingEvents" else "page_token"
        token = getattr(await tenant.call(rpc, page_size=1, **fields), f"next_{field}")
        assert token, rpc
        for _ in rounds:
            try:
                await tenant.call(rpc, **fields, **{field: (sent := forged(chance, token))})
            except TurngateError as error:
                assert (error.code.name, field in str(error)) == ("INVALID_ARGUMENT", True), sent
                refusals += 1
    assert 0 < refusals < len(lists) * len(rounds)


def some_history(chance):
    """A valid one, which is then often damaged."""
    items = []
    for _ in range(chance.randint(1, 6)):
        ids = chance.sample(["a", "b", "not usable!", "c" * 80], chance.choice([0, 1, 2]))
        arguments = chance.choice(["{}", "{}", '{"key": 1}', "", "[", "null"])
        calls = [{"id": each, "name": "lookup", "arguments_json": arguments} for each in ids]
        said = [{"content": [{"text": "Hello."}]}] * (not calls or chance.random() < 0.5)
        content = chance.choice([[], [{"text": "found"}], [{"text": " "}]])
        results = [{"tool_result": {"call_id": i, "result": {"content": content}}} for i in ids]
        kept = chance.sample(range(1, 6), chance.choice([0, 0, 1, 2]))
        items += chance.choice(
            [
                *[[{"user_message": {"input": [{"text": "Hi."}]}}]] * 2,
                *[[{"model_step": {"messages": said, "tool_calls": calls}}, *results[::-1]]] * 2,
                [{"note": "Be brief."}],
                [{"compaction_summary": "So far.", "kept_positions": kept}],
            ]
        )
    spot = chance.randrange(len(items))
    match chance.randrange(8):
        case 0:
            del items[spot]
        case 1:
            items.insert(spot, chance.choice(items))
        case 2:
            items[spot] = items[spot] | {"position": chance.choice([1, 2, 99, 2**62])}
    return items


@pytest.mark.parametrize("api", APIS)
async def test_an_import_is_refused_by_name_or_is_one_that_the_provider_takes(deploy, rounds, api):
    app, chance, taken = await deploy(api), random.Random(api), 0
    for _ in rounds:
        history = some_history(chance)
        try:
            session = await app.client.create_session(history=history, tools=["lookup"])
        except TurngateError as error:
            assert (error.code.name, "history[" in str(error)) == ("INVALID_ARGUMENT", True), (
                history
            )
        else:
            turn = await (await session.start("go")).wait()
            assert turn.state == pb.TURN_STATE_COMPLETED, (history, turn.failure)
            taken += 1
    assert 0 < taken < len(rounds)
