"""Reading the ledger and the notices in an order that never skips a late commit.

An account's sequence is taken under its lock, so it is commit order. Across accounts nothing is:
a row gets its position in the feed only after it has committed, from one stamper at a time.
"""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa
from asyncpg import Record

from ...contracts import pb
from .. import statements
from ..database import Database
from ..pool import Reader
from ..schema import ledger, model_calls, notices
from ..statements import Statement, Write

Topic = Literal["billing", "turns"]
TABLES: dict[Topic, sa.Table] = {"billing": ledger, "turns": notices}
# As an account's id in a notification or a cursor.
ALL_ACCOUNTS = "*"
_SHARED = ("position", "id", "account_id", "time", "kind")
_ROWS = {
    "billing": sa.select(*ledger.c[*_SHARED, "sequence", "balance_after_micros", "body"]),
    "turns": sa.select(*notices.c[*_SHARED, "data"]),
}
_AFTER = {
    topic: Statement(
        _ROWS[topic]
        .where(table.c.position > sa.bindparam("after"))
        .order_by("position")
        .limit(sa.bindparam("count"))
    )
    for topic, table in TABLES.items()
}
_AT = {
    topic: Statement(
        _ROWS[topic].where(table.c.position == sa.any_(sa.bindparam("at"))).order_by("position")
    )
    for topic, table in TABLES.items()
}
_OF_ACCOUNT = Statement(
    _ROWS["billing"]
    .where(ledger.c.account_id == sa.bindparam("id"), ledger.c.sequence > sa.bindparam("after"))
    .order_by("sequence")
    .limit(sa.bindparam("count"))
)
_STAMPS_AT_ONCE = 5_000


@dataclass(frozen=True, slots=True)
class FeedEvent:
    position: int
    id: str
    account_id: str
    time: datetime
    kind: str
    data: pb.BillingEvent | dict[str, Any]


def add_notice(event_id: str, account_id: str, time: datetime, kind: str, data: object) -> Write:
    return statements.insert(
        notices, id=event_id, account_id=account_id, time=time, kind=kind, data=json.dumps(data)
    )


async def stamp(database: Database, topic: Topic) -> None:
    """Give each committed row its position in the feed."""
    table = TABLES[topic].name
    unstamped = f"SELECT serial FROM {table} WHERE position IS NULL ORDER BY serial LIMIT"
    stamped = _STAMPS_AT_ONCE
    while stamped == _STAMPS_AT_ONCE and await database.pool.fetchval(f"{unstamped} 1"):
        async with database.begin() as connection:
            last = await connection.fetchval(
                "SELECT last_position FROM feeds WHERE topic = $1 FOR NO KEY UPDATE", topic
            )
            stamped = await connection.fetchval(
                f"""WITH next AS (SELECT ARRAY({unstamped} {_STAMPS_AT_ONCE}) AS serials),
                    stamped AS (
                        UPDATE {table} SET position = $2 + width_bucket(serial, serials) FROM next
                        WHERE position IS NULL AND serial = ANY(serials) RETURNING 1)
                    UPDATE feeds SET last_position = $2::bigint + (SELECT count(*) FROM stamped)
                    WHERE topic = $1 RETURNING last_position - $2""",
                *(topic, last),
            )


def _billing_event(row: Record) -> pb.BillingEvent:
    event = pb.BillingEvent.FromString(row["body"])
    event.id, event.account_id = row["id"], row["account_id"]
    event.account_sequence = row["sequence"]
    event.balance_after_micros = row["balance_after_micros"]
    event.time.FromDatetime(row["time"])
    return event


def _feed_event(topic: Topic, row: Record) -> FeedEvent:
    data = _billing_event(row) if topic == "billing" else json.loads(row["data"])
    return FeedEvent(**{name: row[name] for name in _SHARED}, data=data)


async def read_feed(database: Database, topic: Topic, after: int, count: int) -> list[FeedEvent]:
    await stamp(database, topic)
    rows = await database.pool.fetch(*_AFTER[topic](after=after, count=count))
    return [_feed_event(topic, row) for row in rows]


async def read_positions(reader: Reader, topic: Topic, positions: list[int]) -> list[FeedEvent]:
    """In order, without those that have been pruned."""
    return [_feed_event(topic, row) for row in await reader.fetch(*_AT[topic](at=positions))]


async def read_billing(
    database: Database, account_id: str | None, after: int, count: int
) -> list[tuple[int, pb.BillingEvent]]:
    """One account's events by sequence, or everyone's by position, each with that number."""
    if account_id is None:
        events = await read_feed(database, "billing", after, count)
        return [(e.position, e.data) for e in events if isinstance(e.data, pb.BillingEvent)]
    rows = await database.pool.fetch(*_OF_ACCOUNT(id=account_id, after=after, count=count))
    return [(row["sequence"], _billing_event(row)) for row in rows]


async def records_of_turn(reader: Reader, turn_id: str) -> list[pb.BillingEvent]:
    query = (
        _ROWS["billing"]
        .join(model_calls, model_calls.c.id == ledger.c.model_call_id)
        .where(
            model_calls.c.turn_id == turn_id,
            sa.text("kind IN ('usage_recorded', 'usage_corrected')"),
        )
        .order_by("sequence")
    )
    return [_billing_event(row) for row in await reader.fetch(*Statement(query)())]
