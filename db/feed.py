"""Reading the ledger and the notices in an order that never skips a late commit.

An account's sequence is taken under its lock, so it is commit order. Across accounts nothing is:
a row gets its position in the feed only after it has committed, from one stamper at a time.
"""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from asyncpg import Record

from ..contracts import pb
from .database import Database, Reader

Topic = Literal["billing", "turns"]
TABLES: dict[Topic, str] = {"billing": "ledger", "turns": "notices"}
_STAMPS_AT_ONCE = 5_000


@dataclass(frozen=True, slots=True)
class FeedEvent:
    position: int
    id: str
    account_id: str
    time: datetime
    kind: str
    data: pb.BillingEvent | dict[str, Any]


async def stamp(database: Database, topic: Topic) -> None:
    table = TABLES[topic]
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
    return FeedEvent(
        *(row["position"], row["id"], row["account_id"], row["time"], row["kind"]),
        _billing_event(row) if topic == "billing" else json.loads(row["data"]),
    )


async def read_feed(database: Database, topic: Topic, after: int, count: int) -> list[FeedEvent]:
    await stamp(database, topic)
    query = f"SELECT * FROM {TABLES[topic]} WHERE position > $1 ORDER BY position LIMIT $2"
    return [_feed_event(topic, row) for row in await database.pool.fetch(query, after, count)]


async def read_positions(reader: Reader, topic: Topic, positions: list[int]) -> list[FeedEvent]:
    """In order, without those that have been pruned."""
    query = f"SELECT * FROM {TABLES[topic]} WHERE position = ANY($1) ORDER BY position"
    return [_feed_event(topic, row) for row in await reader.fetch(query, positions)]


async def read_billing(
    database: Database, account_id: str | None, after: int, count: int
) -> list[tuple[int, pb.BillingEvent]]:
    """One account's events by sequence, or everyone's by position, each with that number."""
    if account_id is None:
        events = await read_feed(database, "billing", after, count)
        return [(e.position, e.data) for e in events if isinstance(e.data, pb.BillingEvent)]
    query = (
        "SELECT * FROM ledger WHERE account_id = $1 AND sequence > $2 ORDER BY sequence LIMIT $3"
    )
    rows = await database.pool.fetch(query, account_id, after, count)
    return [(row["sequence"], _billing_event(row)) for row in rows]


async def records_of_turn(reader: Reader, turn_id: str) -> list[pb.BillingEvent]:
    rows = await reader.fetch(
        """SELECT l.* FROM model_calls c JOIN ledger l ON l.model_call_id = c.id
           WHERE c.turn_id = $1 AND l.kind IN ('usage_recorded', 'usage_corrected')
           ORDER BY l.sequence""",
        turn_id,
    )
    return [_billing_event(row) for row in rows]
