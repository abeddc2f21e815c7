"""Storing deltas. The calls of a process share commits, and each gets its own fence verdict."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from ..contracts import pb, telemetry
from ..contracts.messages import PHASES
from ..contracts.models import Delta
from .database import OUTAGES, Database
from .fence import Fence
from .notifications import EVENTS
from .rows import TurnRow
from .transaction import FENCE, Transaction

_ROUND_SECONDS, _BUSY_ROUND_SECONDS = 0.05, 0.1
# A reader that has rested takes these passes of the event loop to resume, receive and parse.
_PASSES_TO_READ = 3

# A batch is stored only at the offset that the session expects, so a commit that is repeated
# because its answer was lost adds nothing twice. Locked rows are left for the next round.
# The session's lock is enough: whoever supersedes an attempt closes its call in that row.
# The subqueries hide the arrays' lengths, for each of which Postgres would plan anew.
_APPEND = f"""
    WITH batch AS (
        SELECT * FROM unnest((SELECT $1::text[]), (SELECT $2::bigint[]), (SELECT $3::text[]),
            (SELECT $4::int[]), (SELECT $5::int[]))
            WITH ORDINALITY AS b (turn_id, generation, call_id, start, count, stream)
    ), locked AS MATERIALIZED (
        SELECT batch.*, found.* FROM batch, LATERAL (
            SELECT s.id AS session_id, s.last_sequence, s.delta_count,
                {FENCE.format(generation="batch.generation")}
                    AND s.open_call_id IS NOT DISTINCT FROM batch.call_id AS is_ours
            FROM turns t JOIN sessions s ON s.id = t.session_id WHERE t.id = batch.turn_id
            FOR NO KEY UPDATE OF s SKIP LOCKED
        ) AS found
    ), accepted AS (
        SELECT * FROM locked WHERE is_ours AND delta_count = start
    ), counted AS (
        UPDATE sessions s SET last_sequence = a.last_sequence + a.count, delta_count = start + count
        FROM accepted a
        WHERE s.id = a.session_id AND s.id = ANY(ARRAY(SELECT session_id FROM accepted))
    ), stored AS (
        INSERT INTO events (session_id, sequence, turn_id, generation, time, is_delta, body)
        SELECT session_id, last_sequence + d.number, turn_id, generation, now(), true, d.body
        FROM unnest((SELECT $6::int[]), (SELECT $7::int[]), (SELECT $8::bytea[]))
            AS d (stream, number, body)
        JOIN accepted USING (stream)
    )
    SELECT stream, is_ours, CASE delta_count WHEN start THEN start + count ELSE delta_count END
    FROM locked"""


class DeltaStream:
    """The deltas of one model call."""

    def __init__(
        self, writer: "DeltaWriter", fence: Fence, call_id: str, on_fenced: Callable[[], None]
    ) -> None:
        self.fence = fence
        self.call_id = call_id
        self.on_fenced = on_fenced
        self.stored = 0
        # Events from offset `stored` on. Once sent, they never change.
        self.sealed: list[pb.Event] = []
        self.waiting_since = 0.0
        self._open: list[Delta] = []
        self._writer = writer
        self.has_begun = False

    def add(self, delta: Delta) -> None:
        if not self._open:
            self.waiting_since = time.monotonic()
            self._writer.schedule(self, at_once=not self.has_begun)
            self.has_begun = True
        if self._open and self._open[-1].message_id == delta.message_id:
            self._open[-1].text += delta.text
        else:
            self._open.append(delta)

    def rest(self) -> asyncio.Future[None] | None:
        """Until this is done, the provider's stream may lie unread without delaying its text."""
        return self._writer.rest() if self._open else None

    def seal(self) -> None:
        for delta in self._open:
            event = pb.Event()
            body = event.reasoning_delta if delta.is_reasoning else event.text_delta
            body.model_call_id, body.message_id = self.call_id, delta.message_id
            body.text, body.phase = delta.text, PHASES[delta.phase]
            self.sealed.append(event)
        self._open.clear()

    def close(self) -> None:
        """The call is over: its own transaction will take what is left."""
        self._writer.forget(self)

    def drain(self, tx: Transaction, turn: TurnRow) -> None:
        """Add to this transaction what the session has not stored yet."""
        self.seal()
        for event in self.sealed[tx.session_of(turn).delta_count - self.stored :]:
            tx.emit(turn, event)


class DeltaWriter:
    """Commits in rounds. A busy one makes them longer, and has each stream read once a round."""

    def __init__(self, database: Database, busy_streams: int) -> None:
        self._database = database
        self._busy_streams = busy_streams
        self._is_busy = False
        self._round: asyncio.Future[None] | None = None
        self._streams: set[DeltaStream] = set()
        self._due: set[DeltaStream] = set()
        self._urgent: set[DeltaStream] = set()
        self._hurry = asyncio.Event()
        self._is_writing = False

    def open(self, fence: Fence, call_id: str, on_fenced: Callable[[], None]) -> DeltaStream:
        stream = DeltaStream(self, fence, call_id, on_fenced)
        self._streams.add(stream)
        return stream

    def forget(self, stream: DeltaStream) -> None:
        for streams in (self._streams, self._due, self._urgent):
            streams.discard(stream)

    def schedule(self, stream: DeltaStream, *, at_once: bool = False) -> None:
        self._due.add(stream)
        if at_once:
            self._urgent.add(stream)
            self._hurry.set()
        if not self._is_writing:
            self._is_writing = True
            self._database.background.spawn("write deltas", self._write_all())

    def rest(self) -> asyncio.Future[None] | None:
        return self._round if self._is_busy else None

    async def _write_all(self) -> None:
        try:
            while self._due or self._is_busy:
                if not self._round:
                    await self._begin_round()
                    await self._write(list(self._due))
                elif self._urgent:
                    await self._write(list(self._urgent))
                else:
                    self._hurry.clear()
                    await self._hurry.wait()
        finally:
            self._is_writing = False

    async def _begin_round(self) -> None:
        # A timer ends it, so that readers do not wait for a commit that hangs.
        seconds = _BUSY_ROUND_SECONDS if self._is_busy else _ROUND_SECONDS
        loop = asyncio.get_running_loop()
        self._round = loop.create_future()
        loop.call_later(seconds, self._end_round, self._round)
        if self._is_busy:
            for _ in range(_PASSES_TO_READ):
                await asyncio.sleep(0)
        self._is_busy = len(self._due) > self._busy_streams

    def _end_round(self, ended: asyncio.Future[None]) -> None:
        self._round = None
        ended.set_result(None)
        self._hurry.set()

    async def _write(self, streams: list[DeltaStream]) -> None:
        if not streams:
            return
        self._urgent.clear()
        self._due.difference_update(streams)
        for stream in streams:
            stream.seal()
        since = min(stream.waiting_since for stream in streams)
        events = [
            (index, number, event.SerializeToString())
            for index, stream in enumerate(streams, 1)
            for number, event in enumerate(stream.sealed, 1)
        ]
        batches = [
            (s.fence.turn_id, s.fence.generation, s.call_id, s.stored, len(s.sealed))
            for s in streams
        ]
        columns = [*zip(*batches, strict=True), *zip(*events, strict=True)]
        verdicts = []
        # In an outage the deltas stay sealed, and go with a later round or the step's commit.
        with suppress(*OUTAGES):
            verdicts = await self._database.pool.fetch(_APPEND, *columns)
            telemetry.delta_lag.record(time.monotonic() - since)
        for index, is_ours, stored in verdicts:
            stream = streams[index - 1]
            if is_ours:
                self._database.notifications.send(EVENTS, stream.fence.session_id)
            if stream not in self._streams:
                continue
            if is_ours:
                del stream.sealed[: stored - stream.stored]
                stream.stored = stored
                if snapshot := stream.fence.snapshot:
                    snapshot.delta_count = stored
            else:
                self.forget(stream)
                stream.on_fenced()
        self._due.update(s for s in streams if s.sealed and s in self._streams)
