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

MERGE_SECONDS = 0.05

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
        self._is_first = True

    def add(self, delta: Delta) -> None:
        if not self._open:
            self.waiting_since = time.monotonic()
            self._writer.schedule(self, at_once=self._is_first)
            self._is_first = False
        if self._open and self._open[-1].message_id == delta.message_id:
            self._open[-1].text += delta.text
        else:
            self._open.append(delta)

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
    def __init__(self, database: Database) -> None:
        self._database = database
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

    async def _write_all(self) -> None:
        clock = asyncio.get_running_loop().time
        next_round = clock() + MERGE_SECONDS
        try:
            while self._due:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(next_round):
                        await self._hurry.wait()
                self._hurry.clear()
                batch, self._urgent = self._urgent, set()
                if clock() >= next_round - 0.002:
                    batch, next_round = set(self._due), clock() + MERGE_SECONDS
                self._due -= batch
                if batch:
                    await self._write(list(batch))
        finally:
            self._is_writing = False

    async def _write(self, streams: list[DeltaStream]) -> None:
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
