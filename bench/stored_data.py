"""Admission against the size of the ledger."""

import statistics
import time

from rig import Turngate

from turngate.client import pb
from turngate.contracts.config import ProviderConfig, TurnsConfig
from turngate.contracts.money import Report, Usage
from turngate.contracts.settings import Settings
from turngate.db import settlement
from turngate.db.admission import Ask, admit
from turngate.db.database import open_database
from turngate.db.queue import read_frozen
from turngate.db.transaction import transaction

# Copies of a real call and its usage record, which cost nothing.
GROW = """
    WITH account AS (
        UPDATE accounts SET last_sequence = last_sequence + $1 RETURNING last_sequence, balance_micros
    ), numbers AS (SELECT generate_series(last_sequence - $1 + 1, last_sequence) AS n FROM account
    ), calls AS (
        INSERT INTO model_calls SELECT 'copy' || n, account_id, session_id, 'turn' || n, root_session_id,
            root_turn_id, workspace, user_name, generation, worker_id, provider, '{}', '{}', 0, 0, day, 0,
            admit_time, expire_time, settle_time
        FROM numbers, (SELECT * FROM model_calls LIMIT 1) AS c)
    INSERT INTO ledger (account_id, sequence, position, id, time, kind, amount_micros,
        balance_after_micros, body, model_call_id)
    SELECT account_id, n, -n, 'copy' || n, now(), kind, 0, balance_micros, body, 'copy' || n
    FROM numbers, account, (SELECT * FROM ledger WHERE kind = 'usage_recorded' LIMIT 1) AS l"""


async def admission(rig):
    async with Turngate(rig) as small, Turngate(rig) as large:
        turns = [await prepared(small, 1_000), await prepared(large, 1_000_000)]
        times = [[], []]
        async with (
            open_database(Settings.from_env(small.env)) as first,
            open_database(Settings.from_env(large.env)) as second,
        ):
            for _ in range(500):
                for database, turn_id, taken in zip((first, second), turns, times, strict=True):
                    taken.append(await admit_once(database, turn_id))
    few, lots = (1000 * statistics.median(taken) for taken in times)
    print(
        f"Admission under three limits: {few:.2f} ms with 1,000 ledger rows, {lots:.2f} ms with 1,000,000"
    )


async def prepared(turngate, rows):
    client = turngate.client
    for scope, subject in (("ACCOUNT", ""), ("WORKSPACE", "team"), ("USER", "ada")):
        limit = pb.Limit(scope=f"LIMIT_SCOPE_{scope}", subject=subject, amount=10**14)
        limit.meter, limit.period = pb.LIMIT_METER_COST, pb.LIMIT_PERIOD_MONTH
        await client.call(client.billing.SetLimit, pb.SetLimitRequest(limit=limit))
    turn = await (await client.create_session(model="1-1-0", workspace="team")).run(
        "go", user="ada"
    )
    await turngate.sql.execute(GROW, rows)
    await turngate.sql.execute("VACUUM ANALYZE")
    await turngate.sql.execute("CHECKPOINT")
    return turn.id


async def admit_once(database, turn_id):
    """The seconds of one admission's transaction. Its call is settled afterwards."""
    [model] = (await read_frozen(database.pool, turn_id)).plan.models
    provider = ProviderConfig(api="openai-chat", base_url="http://127.0.0.1")
    ask = Ask("step", model, provider, Usage(500), Usage(600), 1000)
    started = time.perf_counter()
    async with transaction(database) as tx:
        admitted = await admit(tx, await tx.turn(turn_id), ask, TurnsConfig())
    seconds = time.perf_counter() - started
    async with transaction(database) as tx:
        await settlement.settle(
            tx, await tx.turn(turn_id), admitted.call, "completed", Report(Usage(500))
        )
    return seconds
