"""Reading pages of events for many watchers at once."""

import asyncio
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice

from ...contracts import limits, pb
from ...isolation.shares import current_account
from ..database import Database
from .events import COLUMNS, events_in, rows_sql

# What an event has at most beside its stored bytes: the fields with columns, and a delta's ids.
_ENVELOPE_BYTES = 192
# A row that does not fit its reader's room comes without its body, to say how large it is.
# The subqueries hide the arrays' lengths, for each of which Postgres would plan the query anew.
_READ_MANY = f"""
    SELECT sequence, turn_id, generation, time, CASE WHEN size <= room THEN body END AS body,
        later_count, later, reader, has_next, size
    FROM unnest((SELECT $1::text[]), (SELECT $2::bigint[]), (SELECT $3::int[]))
        WITH ORDINALITY AS wanted (session, after, room, reader),
    LATERAL (
        SELECT {COLUMNS}, lead(true) OVER earlier AS has_next, row_number() OVER earlier AS number,
            sum(octet_length(body) + octet_length(later)
                + {_ENVELOPE_BYTES} * (1 + later_count)) OVER earlier AS size
        FROM {rows_sql("wanted.session", "wanted.after", "(SELECT $4::int + 1)")}
        WINDOW earlier AS (ORDER BY sequence ROWS UNBOUNDED PRECEDING)
        ORDER BY sequence LIMIT (SELECT $4::int)
    ) AS page
    WHERE size <= room OR number = 1"""
# The limits of one query, which keep it and the work on its rows short for all who share it.
_READERS_PER_QUERY = 64
_EVENTS_PER_QUERY = 1024
_BYTES_PER_QUERY = 4 * limits.MIB


@dataclass(slots=True)
class Page:
    events: list[pb.Event] = field(default_factory=list)
    has_next: bool = False
    # The bytes of the events, or without any, those of a next event that had no room.
    size: int = 0


@dataclass(frozen=True, slots=True)
class _Wanted:
    session_id: str
    after: int
    room: int
    page: asyncio.Future[Page]


class EventReader:
    """Reads pages of events. The watchers of a process that want one at once share a query."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # By account, in the order in which the accounts are served.
        self._waiting: dict[str, deque[_Wanted]] = {}
        self._is_reading = False

    async def read(self, session_id: str, after: int, room: int) -> Page:
        """The events that follow `after`, as far as they fit in `room` bytes."""
        wanted = _Wanted(session_id, after, room, asyncio.get_running_loop().create_future())
        self._waiting.setdefault(current_account(), deque()).append(wanted)
        if not self._is_reading:
            self._is_reading = True
            self._database.background.spawn("read events", self._serve())
        return await wanted.page

    def _next_batch(self) -> list[_Wanted]:
        """The accounts take turns, so that a crowd of one's watchers is ahead of nobody else."""
        batch: list[_Wanted] = []
        room = 0
        while self._waiting and len(batch) < _READERS_PER_QUERY and room < _BYTES_PER_QUERY:
            account_id = next(iter(self._waiting))
            line = self._waiting.pop(account_id)
            batch.append(line.popleft())
            room += batch[-1].room
            if line:
                self._waiting[account_id] = line
        return batch

    async def _serve(self) -> None:
        while batch := self._next_batch():
            try:
                found = await self._fetch(batch)
            except Exception as error:
                for wanted in batch:
                    if not wanted.page.done():
                        wanted.page.set_exception(error)
            for reader, wanted in enumerate(batch, 1):
                if not wanted.page.done():
                    wanted.page.set_result(found[reader])
        self._is_reading = False

    async def _fetch(self, batch: list[_Wanted]) -> defaultdict[int, Page]:
        columns = zip(*((w.session_id, w.after, w.room) for w in batch), strict=True)
        count = _EVENTS_PER_QUERY // len(batch)
        found: defaultdict[int, Page] = defaultdict(Page)
        for row in await self._database.pool.fetch(_READ_MANY, *columns, count):
            page, after = found[row["reader"]], batch[row["reader"] - 1].after
            page.size, page.has_next = row["size"], True
            if row["body"] is not None and len(page.events) < count:
                page.events += islice(events_in(row, after), count - len(page.events))
                is_whole = page.events[-1].sequence == row["sequence"] + row["later_count"]
                page.has_next = bool(row["has_next"]) or not is_whole
        return found
