"""Reading the event log."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from asyncpg import Record

from ..contracts import limits, pb
from .database import Database, Reader

_COLUMNS = "sequence, turn_id, generation, time, body"
# What the fields that have columns add to an event's size, at most.
_ENVELOPE_BYTES = 96
# The subqueries hide the arrays' lengths, for each of which Postgres would plan the query anew.
_READ_MANY = f"""
    SELECT {_COLUMNS}, reader, has_next
    FROM unnest((SELECT $1::text[]), (SELECT $2::bigint[]))
        WITH ORDINALITY AS wanted (session, after, reader),
    LATERAL (
        SELECT *, sum(octet_length(body) + {_ENVELOPE_BYTES}) OVER earlier AS size,
            lead(true) OVER earlier AS has_next
        FROM events WHERE session_id = wanted.session AND sequence > wanted.after
        WINDOW earlier AS (ORDER BY sequence ROWS UNBOUNDED PRECEDING)
        ORDER BY sequence LIMIT 500
    ) AS page
    WHERE size <= {limits.EVENT_BYTES}"""
_READERS_PER_QUERY = 64


def _event(row: Record) -> pb.Event:
    event = pb.Event.FromString(row[4])
    event.sequence, event.turn_id, event.execution_generation = row[0], row[1], row[2]
    event.time.FromMicroseconds(round(row[3].timestamp() * 1e6))
    return event


async def deltas_of_call(reader: Reader, session_id: str, after_sequence: int) -> list[pb.Event]:
    """A session has one call in flight, so every delta since its admission is that call's."""
    rows = await reader.fetch(
        f"""SELECT {_COLUMNS} FROM events WHERE session_id = $1 AND sequence > $2 AND is_delta
            ORDER BY sequence""",
        *(session_id, after_sequence),
    )
    return [_event(row) for row in rows]


async def events_of_turn(reader: Reader, session_id: str, turn_id: str) -> list[pb.Event]:
    """All but its deltas."""
    rows = await reader.fetch(
        f"""SELECT {_COLUMNS} FROM events WHERE session_id = $1 AND turn_id = $2 AND NOT is_delta
            ORDER BY sequence""",
        *(session_id, turn_id),
    )
    return [_event(row) for row in rows]


@dataclass(slots=True)
class Page:
    events: list[pb.Event] = field(default_factory=list)
    has_next: bool = False


class EventReader:
    """Reads pages of events. The watchers of a process that want one at once share a query."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: list[tuple[str, int, asyncio.Future[Page]]] = []
        self._is_reading = False

    async def read(self, session_id: str, after: int) -> Page:
        page: asyncio.Future[Page] = asyncio.get_running_loop().create_future()
        self._waiting.append((session_id, after, page))
        if not self._is_reading:
            self._is_reading = True
            self._database.background.spawn("read events", self._serve())
        return await page

    async def _serve(self) -> None:
        while self._waiting:
            batch = self._waiting[:_READERS_PER_QUERY]
            del self._waiting[:_READERS_PER_QUERY]
            sessions, afters, pages = zip(*batch, strict=True)
            found: defaultdict[int, Page] = defaultdict(Page)
            try:
                for row in await self._database.pool.fetch(_READ_MANY, sessions, afters):
                    found[row["reader"]].events.append(_event(row))
                    found[row["reader"]].has_next = bool(row["has_next"])
            except Exception as error:
                for page in pages:
                    if not page.done():
                        page.set_exception(error)
            for reader, page in enumerate(pages, 1):
                if not page.done():
                    page.set_result(found[reader])
        self._is_reading = False
