"""Storing deltas. The calls of a process share commits, and each gets its own fence verdict."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ..contracts import pb, telemetry
from ..contracts.errors import Outage
from ..contracts.messages import PHASES
from ..contracts.models import Delta
from ..db.database import Database
from ..db.notifications import EVENTS
from ..db.queries import deltas
from .claimed import ClaimedTurn

_ROUND_SECONDS, _BUSY_ROUND_SECONDS = 0.05, 0.1
# A reader that has rested takes these passes of the event loop to resume, receive and parse.
_PASSES_TO_READ = 3


@dataclass(frozen=True, slots=True)
class Unstored:
    """The end of a stream, which is left to the step's own commit."""

    # How many deltas are known to be stored. A commit that was in flight may have stored more.
    start: int = 0
    events: tuple[pb.Event, ...] = ()
    has_begun: bool = False


class DeltaStream:
    """The deltas of one model call."""

    def __init__(
        self, writer: "DeltaWriter", turn: ClaimedTurn, call_id: str, on_fenced: Callable[[], None]
    ) -> None:
        self.turn = turn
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

    def batch(self) -> deltas.Batch:
        bodies = [event.SerializeToString() for event in self.sealed]
        return deltas.Batch(
            self.turn.id, self.turn.fence.generation, self.call_id, self.stored, bodies
        )

    def close(self) -> Unstored:
        self._writer.forget(self)
        self.seal()
        return Unstored(self.stored, tuple(self.sealed), self.has_begun)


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
        for stream in streams:
            stream.seal()
        since = min(stream.waiting_since for stream in streams)
        verdicts = {}
        # In an outage the deltas stay sealed, and go with a later round or the step's commit.
        with suppress(Outage):
            verdicts = await deltas.append(self._database.pool, [s.batch() for s in streams])
            telemetry.delta_lag.record(time.monotonic() - since)
        for index, stored in verdicts.items():
            stream = streams[index]
            if stored is not None:
                self._database.notifications.send(EVENTS, stream.turn.session.id)
            if stream not in self._streams:
                continue
            if stored is None:
                self.forget(stream)
                self._database.background.spawn(
                    "record a refusal", stream.turn.record_refusal("deltas")
                )
                stream.on_fenced()
            else:
                del stream.sealed[: stored - stream.stored]
                stream.stored, stream.turn.stored_deltas = stored, (stream.call_id, stored)
        self._due.update(s for s in streams if s.sealed and s in self._streams)
