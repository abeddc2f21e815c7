"""What turns ask of Postgres and Temporal, and whether that grows as a turn or a session does."""

import asyncio
import statistics
from contextlib import asynccontextmanager
from itertools import pairwise

from rig import PACED, REFERENCE, SMALL_WINDOW, Turngate

from turngate.client import pb
from turngate.contracts.settings import Settings
from turngate.dispatch.connection import connect

METERS = ("statements", "pages touched", "rows", "WAL bytes")
TOTALS = """
    SELECT sum(calls)::bigint, sum(shared_blks_hit + shared_blks_read)::bigint, sum(rows)::bigint,
        sum(wal_bytes)::bigint
    FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'"""


@asynccontextmanager
async def metered(rig):
    await rig.execute("ALTER SYSTEM SET shared_preload_libraries = pg_stat_statements")
    rig.stack.postgres.stop()
    rig.stack.postgres.start()
    async with Turngate(rig) as turngate:
        await turngate.sql.execute("CREATE EXTENSION pg_stat_statements")
        await turngate.load(REFERENCE, 64, 32)
        yield turngate


def compare(what, totals, early, late):
    """`totals` were read after each step or turn. Medians leave out periodic upkeep."""
    each = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(totals)]
    first, last = (
        [statistics.median(each[number - 2][meter] for number in numbers) for meter in range(4)]
        for numbers in (early, late)
    )
    figures = (
        f"{m} {a:.0f} to {b:.0f} ({b / a:.2f})" for m, a, b in zip(METERS, first, last, strict=True)
    )
    print(f"{what} {early[0]}-{early[-1]} against {late[0]}-{late[-1]}: {', '.join(figures)}")


async def long_turn(rig):
    async with metered(rig) as turngate:
        agent = pb.Agent(model="505-1-60", max_steps=600)
        run = await (await turngate.client.create_session(agent=agent, tools=["lookup"])).start(
            "go"
        )
        totals = [await turngate.sql.fetchrow(TOTALS) async for update in run if update.delta]
    compare("Steps", totals, range(2, 12), range(496, 506))


async def long_session(rig):
    async with metered(rig) as turngate:
        session, totals = await turngate.client.create_session(model=SMALL_WINDOW), []
        for _ in range(1000):
            await session.run("go")
            totals.append(await turngate.sql.fetchrow(TOTALS))
        compactions = sum(item.HasField("compaction_summary") for item in await session.history())
    compare(f"With {compactions} compactions, turns", totals, range(2, 20), range(983, 1001))


async def temporal_history(rig):
    async with Turngate(rig) as turngate:
        temporal = await connect(Settings.from_env(turngate.env))
        for steps in (3, 300):
            agent = pb.Agent(model=f"{steps}-1-0", max_steps=600)
            turn = await (await turngate.client.create_session(agent=agent, tools=["lookup"])).run(
                "go"
            )
            await (workflow := temporal.get_workflow_handle(turn.workflow_id)).result()
            events = (await workflow.fetch_history()).events
            size = sum(event.ByteSize() for event in events)
            print(f"Temporal history of {steps} steps: {len(events)} events, {size} bytes")


async def footprint(rig, count=200):
    """The inputs of the capacity model."""
    sizes = """SELECT pg_current_wal_lsn() - '0/0', pg_current_xact_id()::text::bigint,
        (SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables)"""
    async with metered(rig) as turngate:
        for name, model in (("unpaced", REFERENCE), ("paced", PACED)):
            before = [*await turngate.sql.fetchrow(TOTALS), *await turngate.sql.fetchrow(sizes)]
            await turngate.load(model, count, 50)
            # The feed is stamped every five seconds.
            await asyncio.sleep(6)
            after = [*await turngate.sql.fetchrow(TOTALS), *await turngate.sql.fetchrow(sizes)]
            statements, *_, wal, commits, stored = (
                (b - a) / count for a, b in zip(before, after, strict=True)
            )
            print(
                f"A turn, {name}, 50 at once: {statements:.0f} statements, {commits:.0f} commits, "
                f"{wal / 1000:.0f} kB of WAL, {stored / 1000:.0f} kB stored"
            )
