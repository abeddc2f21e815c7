"""Speed against the amount of stored data."""

import secrets
import statistics
import time

from rig import REFERENCE, Turngate, interleaved_latency, timed

from turngate.billing.admission import ProposedCall
from turngate.client import AsyncClient, pb
from turngate.contracts.config import ProviderConfig, TurnsConfig
from turngate.contracts.money import Bound, Report, Usage
from turngate.contracts.settings import Settings
from turngate.db.database import open_database
from turngate.db.queries.turns import read_setup
from turngate.dispatch.dispatcher import Dispatcher
from turngate.turns.model_calls import close_call, open_call
from turngate.turns.writer import Writer

TABLES = [
    "sessions",
    "turns",
    "history",
    "single_events",
    "delta_runs",
    "requests",
    "model_calls",
    "ledger",
]
# Triggers fill these.
INDEXES = ["session_details", "session_labels"]
# A user has 20 sessions, half of all have each plan, and one in a thousand of the turns has failed.
VARIETY = """
    UPDATE sessions s SET workspace = 'team' || n % 100,
        labels = json_build_object('plan', 'plan' || n % 2, 'ticket', n::text)
    FROM (SELECT id, row_number() OVER () AS n FROM sessions) AS numbered WHERE numbered.id = s.id;
    UPDATE session_details SET update_time = now() - random() * interval '30 days',
        user_name = (SELECT 'user' || (labels->>'ticket')::int / 20 FROM sessions WHERE id = session_id);
    UPDATE turns SET state = CASE WHEN hashtext(id) % 1000 = 0 THEN 'failed' ELSE state END,
        user_name = (SELECT user_name FROM session_details d WHERE d.session_id = turns.session_id)"""
SESSION_FILTERS = [
    *({}, {"user": "user7"}, {"workspace": "team7"}, {"labels": {"plan": "plan1"}}),
    *({"labels": {"ticket": "7"}}, {"labels": {"plan": "plan1", "ticket": "7"}}),
    {"user": "user7", "labels": {"plan": "plan1"}},
]
TURN_FILTERS = [
    *({}, {"user": "user7"}, {"states": [pb.TURN_STATE_FAILED]}),
    {"user": "user7", "states": [pb.TURN_STATE_WAITING]},
]
IDS = {"id", "root_id", "session_id", "turn_id", "root_turn_id", "model_call_id", "request_id"}
CHANGED = {"ledger.sequence": "n * 10 + sequence", "ledger.position": "-n * 10 - sequence"}


async def copy_rows(turngate, tables, times):
    """Add copies of the rows of the one session that there is, under other ids."""
    sql = turngate.sql
    # Triggers and foreign keys would keep the plans that suit empty tables, through all of one statement.
    await sql.execute("SET enable_seqscan = off")
    for table in tables:
        rows = await sql.fetch(
            """SELECT column_name FROM information_schema.columns
               WHERE table_name = $1 AND is_identity = 'NO'""",
            table,
        )
        columns = [name for (name,) in rows]
        values = [f"n || {c}" if c in IDS else CHANGED.get(f"{table}.{c}", c) for c in columns]
        only = "WHERE kind = 'usage_recorded'" if table == "ledger" else ""
        await sql.execute(
            f"""INSERT INTO {table} ({", ".join(columns)}) SELECT {", ".join(values)}
                FROM generate_series(1, {times}) AS n, {table} {only}"""
        )
    await sql.execute("UPDATE accounts SET last_sequence = (SELECT max(sequence) FROM ledger)")
    await sql.execute("VACUUM ANALYZE")
    await sql.execute("CHECKPOINT")


async def compare_lists(small, large):
    lists = [
        *(
            ("list_sessions", {"order_by": o, **f})
            for o in ("create_time", "update_time")
            for f in SESSION_FILTERS
        ),
        *(("list_turns", filters) for filters in TURN_FILTERS),
    ]
    for method, filters in lists:
        times = {small: [], large: []}
        # Enough for Postgres to settle on a plan.
        for _ in range(20):
            for turngate, taken in times.items():
                taken.append(await timed(getattr(turngate.client, method)(limit=20, **filters)))
        few, lots = (1000 * statistics.median(taken) for taken in times.values())
        print(f"  {method} {filters}: {few:.1f} ms, and {lots:.1f} ms with ten times the data")


async def fork(rig, count=1000):
    texts = [" ".join(secrets.token_hex(3) for _ in range(150)) for _ in range(count)]
    history = [
        pb.HistoryItem(model_step={"messages": [{"content": [{"text": text}]}]})
        if number % 2
        else pb.HistoryItem(user_message={"input": [{"text": text}], "user": "ada"})
        for number, text in enumerate(texts)
    ]
    async with Turngate(rig) as turngate:
        session = await turngate.client.create_session(model=REFERENCE, history=history)
        times = [1000 * await timed(session.fork()) for _ in range(30)]
    print(
        f"Forking {count} items of 1 kB: median {statistics.median(times):.0f} ms, most {max(times):.0f} ms"
    )


async def ten_times_the_data(rig):
    async with Turngate(rig) as small, Turngate(rig) as large:
        for turngate, sessions in ((small, 10_000), (large, 100_000)):
            await turngate.turn("3-10-20")
            await copy_rows(turngate, TABLES, sessions)
            await turngate.sql.execute(VARIETY)
            await turngate.sql.execute("VACUUM ANALYZE")
        # This connection's own scans must be on record before they are forgotten.
        await large.sql.execute("SELECT pg_stat_force_next_flush()")
        await large.sql.execute("SELECT pg_stat_reset()")
        for turngate in (small, large):
            await turngate.load(REFERENCE, 64, 32)
        few, lots = await interleaved_latency(small, large)
        await compare_lists(small, large)
        # Connections report their statistics as they close.
        await large.stop()
        scanned = await large.sql.fetchval(
            "SELECT ARRAY(SELECT relname::text FROM pg_stat_user_tables WHERE seq_scan > 0)"
        )
        [(events, ledger)] = await large.sql.fetch(
            "SELECT (SELECT sum(last_sequence) FROM sessions), (SELECT count(*) FROM ledger)"
        )
    print(
        f"Latency: {few:.0f} ms with 10,000 sessions, {lots:.0f} ms ({lots / few:.2f}) with 100,000, "
        f"{events:,} events and {ledger:,} ledger rows; "
        f"sequential scans of those tables: {', '.join(set(scanned) & {*TABLES, *INDEXES}) or 'none'}"
    )


async def admission(rig):
    few, lots = await compare_admissions(rig, (1_000, 1), (1_000_000, 1))
    print(
        f"Admission under three limits: {few:.2f} ms with 1,000 ledger rows, {lots:.2f} ms with 1,000,000"
    )
    few, lots = await compare_admissions(rig, (1_000, 1), (1_000, 1_000))
    print(
        f"Admission under three limits: {few:.2f} ms with one spent grant, {lots:.2f} ms with 1,000"
    )


async def compare_admissions(rig, smaller, larger):
    async with Turngate(rig) as small, Turngate(rig) as large:
        turns = [await prepared(small, *smaller), await prepared(large, *larger)]
        times = [[], []]
        async with (
            open_database(Settings.from_env(small.env)) as first,
            open_database(Settings.from_env(large.env)) as second,
        ):
            for _ in range(500):
                for database, turn_id, taken in zip((first, second), turns, times, strict=True):
                    taken.append(await admit_once(database, turn_id))
    return [1000 * statistics.median(taken) for taken in times]


async def prepared(turngate, rows, spent_grants):
    client = turngate.client
    await turngate.set_limits()
    turn = await (await client.create_session(model="1-1-0", workspace="team")).run(
        "go", user="ada"
    )
    await copy_rows(turngate, ["model_calls", "ledger"], rows)
    whose = {"account_id": await turngate.sql.fetchval("SELECT account_id FROM turns")}
    async with AsyncClient(turngate.address, turngate.env["TURNGATE_ADMIN_KEY"]) as admin:
        for _ in range(spent_grants):
            grant = pb.GrantCreditRequest(amount_micros=1, priority=-1, **whose)
            await admin.call(admin.admin.GrantCredit, grant)
        spend = pb.AdjustBalanceRequest(amount_micros=-spent_grants, reason="spent", **whose)
        await admin.call(admin.admin.AdjustBalance, spend)
    return turn.id


async def admit_once(database, turn_id):
    """The seconds of one admission's transaction. Its call is settled afterwards."""
    [model] = (await read_setup(database.pool, turn_id)).terms.models
    writer = Writer(database, Dispatcher(database, None))
    provider = ProviderConfig(api="openai-chat", base_url="http://127.0.0.1")
    proposed = ProposedCall("step", model, provider, Usage(500), Bound(600), 1000)
    started = time.perf_counter()
    admitted = await writer.change_turn(
        turn_id, lambda turn: open_call(turn, proposed, TurnsConfig())
    )
    seconds = time.perf_counter() - started
    report = Report(Usage(500))
    await writer.change_turn(
        turn_id, lambda turn: close_call(turn, admitted.call, "completed", report)
    )
    return seconds
