"""Each sink's cursor, lease and parked events."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from ...contracts import pb
from ..database import Database
from ..pool import Reader
from .feed import TABLES, FeedEvent, Topic, stamp


@dataclass(frozen=True, slots=True)
class SinkLease:
    """One worker's right to deliver to a sink. Each method returns false once that is gone."""

    database: Database
    name: str
    topic: Topic
    token: str
    duration: timedelta

    async def acquire(self) -> int | None:
        """The sink's cursor, if nobody else is delivering."""
        position: int | None = await self.database.pool.fetchval(
            """INSERT INTO sinks (name, topic, lease, lease_time) VALUES ($1, $2, $3, now() + $4)
               ON CONFLICT (name, topic) DO UPDATE SET lease = $3, lease_time = now() + $4
               WHERE sinks.lease_time < now() RETURNING position""",
            *(self.name, self.topic, self.token, self.duration),
        )
        return position

    async def renew(self, position: int, last_error: str) -> bool:
        return await self._update(
            "position = $4, last_error = $5, lease_time = now() + $6",
            *(position, last_error, self.duration),
        )

    async def release(self, position: int) -> bool:
        return await self._update("position = $4, lease = NULL, lease_time = 'epoch'", position)

    async def _update(self, changes: str, *values: object) -> bool:
        query = f"UPDATE sinks SET {changes} WHERE (name, topic, lease) = ($1, $2, $3) RETURNING 1"
        key = (self.name, self.topic, self.token)
        return bool(await self.database.pool.fetchval(query, *key, *values))

    async def park(self, event: FeedEvent, reason: str) -> None:
        await self.database.pool.execute(
            """INSERT INTO parked_events (sink, topic, position, event_id, event_time, reason)
               VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING""",
            *(self.name, self.topic, event.position, event.id, event.time, reason),
        )


async def sink_status(reader: Reader, name: str, topic: Topic) -> pb.Sink:
    table = TABLES[topic].name
    [row] = await reader.fetch(
        f"""SELECT coalesce(last_error, ''), extract(epoch FROM now() - least(
                (SELECT time FROM {table} e WHERE e.position > coalesce(s.position, 0)
                    ORDER BY e.position LIMIT 1),
                (SELECT time FROM {table} e WHERE e.position IS NULL ORDER BY serial LIMIT 1))),
                (SELECT count(*) FROM parked_events p WHERE (p.sink, p.topic) = ($1, $2))
            FROM (SELECT) AS one LEFT JOIN sinks s ON (s.name, s.topic) = ($1, $2)""",
        *(name, topic),
    )
    parked = await reader.fetch(
        """SELECT event_id, event_time, reason FROM parked_events WHERE (sink, topic) = ($1, $2)
           ORDER BY position LIMIT 100""",
        *(name, topic),
    )
    return pb.Sink(
        name=name,
        topic=topic,
        last_error=row[0],
        lag_seconds=max(float(row[1] or 0), 0),
        parked_count=row[2],
        parked=[pb.ParkedEvent(**event) for event in parked],
    )


async def replay(database: Database, name: str, topic: Topic, since: datetime) -> None:
    """Move the cursor back. It never moves forward here, which would lose events."""
    await stamp(database, topic)
    first = await database.pool.fetchval(
        f"SELECT min(position) FROM {TABLES[topic].name} WHERE time >= $1", since, timeout=300
    )
    if first is not None:
        await database.pool.execute(
            """WITH unparked AS (
                   DELETE FROM parked_events WHERE (sink, topic) = ($1, $2) AND position >= $3)
               UPDATE sinks SET position = least(position, $3 - 1), lease = NULL, lease_time = now()
               WHERE (name, topic) = ($1, $2)""",
            *(name, topic, first),
        )
