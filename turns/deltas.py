"""Storing deltas. The calls of a process share commits, and each gets its own fence verdict."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ..contracts import pb, telemetry
from ..contracts.errors import Outage
from ..contracts.messages import PHASES
from ..contracts.models import Delta
from ..db.database import Database
from ..db.notifications import EVENTS
from ..db.queries import deltas, events
from ..db.queries.deltas import Position
from .claimed import ClaimedTurn
from .drafts import TurnDraft

_ROUND_SECONDS = 0.05
# Each round costs WAL and CPU. This is about the longest that still gets text to watchers in 150 ms.
_BUSY_ROUND_SECONDS = 0.1
# A reader that has rested takes these passes of the event loop to resume, receive and parse.
_PASSES_TO_READ = 3


def _event(delta: Delta, call_id: str) -> pb.Event:
    event = pb.Event()
    body = event.reasoning_delta if delta.is_reasoning else event.text_delta
    body.model_call_id, body.message_id = call_id, delta.message_id
    body.text, body.phase = delta.text, PHASES[delta.phase]
    return event


@dataclass(frozen=True, slots=True)
class Unstored:
    """The end of a stream, which is left to the step's own commit."""

    stream: deltas.Stream
    # As last known. A commit that was in flight may have stored the first of the deltas since.
    position: Position
    deltas: tuple[Delta, ...]

    @property
    def has_begun(self) -> bool:
        return bool(self.position.stored or self.deltas)

    def emit(self, turn: TurnDraft) -> None:
        session, stored = turn.session, self.position.stored
        assert session.before
        if session.before.last_sequence != self.position.last_sequence:
            stored = turn.draft.read(events.count_deltas, session.id, self.stream.after_sequence)
        for delta in self.deltas[stored - self.position.stored :]:
            turn.emit(_event(delta, self.stream.call_id))


@dataclass(slots=True)
class _Run:
    """The stored row that ends the session's log, to which more of its message can be added."""

    sequence: int
    first: Delta
    size: int
    began: float = field(default_factory=time.monotonic)

    def takes(self, delta: Delta, size: int) -> bool:
        return (
            (delta.message_id, delta.phase) == (self.first.message_id, self.first.phase)
            and self.size + size <= deltas.RUN_BYTES
            and time.monotonic() - self.began < deltas.RUN_SECONDS
        )


class DeltaStream:
    """The deltas of one model call."""

    def __init__(
        self, writer: "DeltaWriter", turn: ClaimedTurn, call_id: str, on_fenced: Callable[[], None]
    ) -> None:
        self.turn = turn
        self.call_id = call_id
        self.identity = deltas.Stream(turn.fence, call_id, turn.session.last_sequence)
        self.on_fenced = on_fenced
        self.position = Position(turn.session.last_sequence, stored=0)
        self.waiting: deque[Delta] = deque()
        self.waiting_since = 0.0
        self._writer = writer
        # By message: the delta that new text may join. One that has been sent must never change.
        self._open: dict[str, Delta] = {}
        self._run: _Run | None = None

    def add(self, delta: Delta) -> None:
        if earlier := self._open.get(delta.message_id):
            earlier.text += delta.text
            return
        if not self._open:
            self.waiting_since = time.monotonic()
            self._writer.schedule(self, at_once=not (self.position.stored or self.waiting))
        self._open[delta.message_id] = delta
        self.waiting.append(delta)

    def rest(self) -> asyncio.Future[None] | None:
        """Until this is done, the provider's stream may lie unread without delaying its text."""
        return self._writer.rest() if self._open else None

    def next_delta(self) -> deltas.NewDelta:
        delta, run, sequence = self.waiting[0], self._run, self.position.last_sequence + 1
        if delta is self._open.get(delta.message_id):
            del self._open[delta.message_id]
        body = delta.text.encode()
        size = events.PIECE_HEAD.size + len(body)
        # A run that begins at this very sequence is from an earlier try, and was never stored.
        if run and run.sequence < sequence and run.takes(delta, size):
            run.size += size
        else:
            body = _event(delta, self.call_id).SerializeToString()
            run = self._run = _Run(sequence, delta, len(body))
        turn = self.turn
        return deltas.NewDelta(
            turn.session.id,
            turn.id,
            turn.fence.generation,
            self.call_id,
            sequence,
            run.sequence,
            body,
        )

    def mark_stored(self) -> None:
        self.waiting.popleft()
        self.position = Position(self.position.last_sequence + 1, self.position.stored + 1)
        self.turn.last_delta = self.position.last_sequence

    def move_to(self, position: Position) -> None:
        """Someone else may have added events, or a commit whose answer was lost a delta."""
        if position.stored > self.position.stored:
            self.waiting.popleft()
        self.position, self._run = position, None

    def close(self) -> Unstored:
        self._writer.forget(self)
        return Unstored(self.identity, self.position, tuple(self.waiting))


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

    def open(self, turn: ClaimedTurn, call_id: str, on_fenced: Callable[[], None]) -> DeltaStream:
        stream = DeltaStream(self, turn, call_id, on_fenced)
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
        # In an outage the deltas go on waiting, for a later round or for the step's commit.
        with suppress(Outage):
            if refused := await self._append(streams):
                await self._locate(refused)
        self._due.update(s for s in streams if s.waiting and s in self._streams)

    async def _append(self, streams: list[DeltaStream]) -> list[DeltaStream]:
        """Store the next delta of each stream. Returns those that were refused."""
        since, counts = min(s.waiting_since for s in streams), [len(s.waiting) for s in streams]
        accepted = await deltas.append(self._database.pool, [s.next_delta() for s in streams])
        telemetry.delta_lag.record(time.monotonic() - since)
        for stream, count in zip(streams, counts, strict=True):
            if stream.call_id in accepted:
                stream.mark_stored()
                self._database.notifications.send(EVENTS, stream.turn.session.id)
                if count > 1 and stream in self._streams:
                    self._urgent.add(stream)
        return [s for s in streams if s.call_id not in accepted and s in self._streams]

    async def _locate(self, streams: list[DeltaStream]) -> None:
        positions = await deltas.locate(self._database.pool, [s.identity for s in streams])
        for stream in self._streams.intersection(streams):
            position = positions.get(stream.call_id)
            if position is None:
                self.forget(stream)
                refusal = stream.turn.record_refusal("deltas")
                self._database.background.spawn("record a refusal", refusal)
                stream.on_fenced()
            # Otherwise its session was locked, and it tries again in the next round.
            elif position != stream.position:
                stream.move_to(position)
                self._database.notifications.send(EVENTS, stream.turn.session.id)
                if stream.waiting:
                    self._urgent.add(stream)
