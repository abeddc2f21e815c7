"""Each kind of breach is planted, and must be named."""

import pytest

from turngate.artifacts.bucket import key_of
from turngate.ops.audit import find_breaches
from turngate.testing import Call, Reply

LAST_EVENT = "(SELECT max(sequence) FROM events)"
ERASE_ADA = """INSERT INTO erasures (account_id, user_name, create_time, is_hidden, end_time)
    VALUES ('acme', 'ada', now(), true, now())"""
ADD_SCHEDULE = """INSERT INTO schedules (id, account_id, session_id, cron, time_zone, agent_name, user_name,
        turn_id, input, is_paused, create_time, handled_time, next_time, last_firing, version)
    VALUES ('sch_1', 'acme', '{session}', '@yearly', 'UTC', '', 'ada', '', '[]', true,
        now() - interval '1 day', now(), now(), '', 1)"""
ADD_CREDENTIAL = """INSERT INTO credentials
        (account_id, user_name, name, id, request_id, kind, version, sealed, create_time, is_revoked)
    VALUES ('acme', 'ada', 'mail', 'cred_1', '', 'secret', 1, '', now() - interval '1 day', false)"""
PLANTS = [
    ("balance", "UPDATE accounts SET balance_micros = balance_micros + 1"),
    ("grants", "UPDATE grants SET remaining_micros = remaining_micros - 1"),
    ("grants", "UPDATE account_credit SET floor_micros = 1"),
    (
        "renewals",
        "INSERT INTO grants SELECT n, 'acme', 'plan', '', 1, 0, 0, 'spent', now(), now()"
        " FROM generate_series(1, 2) AS n",
    ),
    ("tool holds", "UPDATE model_calls SET settle_time = NULL, provider = ''"),
    ("holds", "UPDATE accounts SET held_micros = 1"),
    ("usage records", "UPDATE model_calls SET settle_time = NULL"),
    ("usage records", "DELETE FROM model_calls"),
    ("limit totals", "UPDATE spend SET cost = 0"),
    (
        "ledger",
        "INSERT INTO ledger (account_id, sequence, id, time, kind, amount_micros,"
        " balance_after_micros, body) VALUES ('acme', 9, '', now(), '', 0, 0, '')",
    ),
    ("event sequence", "DELETE FROM events WHERE sequence = 2"),
    (
        "one ending",
        f"INSERT INTO events SELECT session_id, sequence + 1, turn_id, generation, time, false, body"
        f" FROM events WHERE sequence = {LAST_EVENT}",
    ),
    ("fence", "UPDATE single_events SET generation = 0 WHERE is_delta"),
    ("fence", "UPDATE model_calls SET generation = 0"),
    ("tool results", "DELETE FROM history WHERE item->>'kind' = 'tool_output'"),
    ("tool results", "UPDATE history SET position = 99 WHERE item->>'kind' = 'tool_output'"),
    ("queue", "UPDATE turns SET state = 'running', end_time = NULL"),
    (
        "working folder",
        "INSERT INTO sandbox_files SELECT id, 'f', 1, NULL, NULL, 'file', 0, 0, 1, '', '', 'art_gone', 0"
        " FROM sessions",
    ),
    ("artifact quota", "UPDATE accounts SET artifact_bytes = 1"),
    ("ownership", "UPDATE turns SET account_id = 'another'"),
    ("ownership", "UPDATE model_calls SET account_id = 'another'"),
    (
        "ownership",
        "WITH moved AS (UPDATE api_keys SET account_id = 'another' RETURNING id)"
        " INSERT INTO session_tokens (secret_sha256, key_id, session_id, user_name, may_approve, expire_time)"
        " SELECT '', moved.id, sessions.id, '', false, 'infinity' FROM moved, sessions",
    ),
    (
        "actions",
        "INSERT INTO actions (id, account_id, session_id, turn_id, root_turn_id, body)"
        " SELECT 'act_1', account_id, session_id, id, id, '' FROM turns",
    ),
    (
        "ownership",
        """INSERT INTO responses (id, account_id, session_id, turn_id, model, after_sequence,
               after_position, usage_before, request_digest, create_time, in_conversation, wants_json,
               follows_tools, settings, input)
           SELECT 'resp_1', 'another', session_id, id, '', 0, 0, '', '', now(), false, false, false,
               '{}', '[]' FROM turns""",
    ),
    ("schedules", ADD_SCHEDULE.format(session="ses_gone")),
    *(
        ("erasure", f"WITH kept AS ({keep}) {ERASE_ADA}")
        for keep in (
            "UPDATE turns SET user_name = 'ada'",
            "UPDATE session_details SET user_name = 'ada'",
            ADD_SCHEDULE.format(session=""),
            ADD_CREDENTIAL,
        )
    ),
]


async def a_turn_with_everything(app):
    await app.closed(
        await app.run(Reply("Looking. ", [Call("screenshot")]), "Done", tools=["screenshot"])
    )


@pytest.mark.parametrize(("check", "plant"), PLANTS, ids=[check for check, _ in PLANTS])
async def test_a_breach_in_the_data_is_named(app, check, plant):
    await a_turn_with_everything(app)
    assert await app.breaches() == []
    app.allows_breaches = True
    await app.sql(plant)
    assert check in [breach.check for breach in await app.breaches()]


async def test_the_command_names_a_missing_object_and_exits_1(app):
    await a_turn_with_everything(app)
    assert await app.cli("audit") == (0, "No breaches.\n", "")
    [[artifact_id]] = await app.sql("SELECT id FROM artifacts")
    await app.node.bucket.delete(key_of("acme", artifact_id))
    status, output, _ = await app.cli("audit")
    assert (status, f"BREACH artifact: {artifact_id}" in output) == (1, True)


async def test_an_active_turn_without_a_workflow_is_named(deploy):
    app = await deploy(worker=False)
    run = await (await app.session()).start("go")
    assert await find_breaches(app.settings) == []
    await app.workflow(run.turn).terminate()
    assert [(b.check, b.subject) for b in await find_breaches(app.settings, 0)] == [
        ("workflow", run.turn.id)
    ]
