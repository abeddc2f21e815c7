"""Pushing a feed to a sink: at least once, and in order within each account or session."""

import asyncio
import random
from collections import Counter, defaultdict, deque
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import aiohttp
import structlog

from ..billing.webhooks import cloud_event, signers_of
from ..contracts.config import SinkConfig
from ..contracts.errors import Outage
from ..contracts.ids import new_id
from ..contracts.settings import secret_from
from ..contracts.text import one_line
from ..db.database import Database
from ..db.queries.feed import FeedEvent, read_feed, read_positions
from ..db.queries.sinks import SinkLease
from ..isolation.shares import Shares, working_for
from ..providers.failures import retry_after
from ..rules.retries import backoff

log = structlog.get_logger()
# Events that are delivered in order: an account's, or on the topic `turns`, a session's.
_Line = tuple[str, str]

# These blame the event. Any other status may be the receiver's passing or mendable fault.
_PERMANENT = (400, 409, 413, 415, 422)
_PAGE = 200
_POLL_SECONDS = 0.25
# Only their positions are kept, at about 100 bytes each.
_MAX_PENDING = 1_000_000
_REQUESTS_AT_ONCE = 16
# An account's further sessions wait until one of these has been delivered.
_LINES_OF_ACCOUNT = 1_000


def _line_of(event: FeedEvent) -> _Line:
    return event.account_id, event.data["session_id"] if isinstance(event.data, dict) else ""


class Sink:
    def __init__(
        self,
        name: str,
        config: SinkConfig,
        database: Database,
        http: aiohttp.ClientSession,
        retry_seconds: float,
        lease_seconds: float,
    ) -> None:
        self._name = name
        self._config = config
        self._database = database
        self._http = http
        self._signers = signers_of(name, config)
        self._retry_seconds = retry_seconds
        duration = timedelta(seconds=lease_seconds)
        self._lease = SinkLease(database, name, config.topic, new_id("lease"), duration)
        # Apart, so that requests which keep timing out leave room for new events.
        self._first_tries, self._retries = Shares(_REQUESTS_AT_ONCE), Shares(_REQUESTS_AT_ONCE)
        self._read = 0
        self._pending: set[int] = set()
        # The positions that wait in each line, and the lines that each account has yet to start.
        self._lines: dict[_Line, deque[int]] = {}
        self._unstarted: defaultdict[str, deque[_Line]] = defaultdict(deque)
        self._couriers: Counter[str] = Counter()
        self._errors: dict[_Line, str] = {}

    async def serve(self) -> None:
        """Deliver for as long as this worker has the sink's lease, if it can get it."""
        if (position := await self._lease.acquire()) is None:
            return
        self._read = position
        delivery = asyncio.create_task(self._deliver())
        beat = min(self._lease.duration.total_seconds() / 4, 1)
        try:
            while not delivery.done():
                await asyncio.wait([delivery], timeout=beat)
                if not await self._lease.renew(
                    self._position, next(iter(self._errors.values()), "")
                ):
                    return
            delivery.result()
        except* Outage as errors:
            log.warning("a sink lost Postgres", sink=self._name, error=repr(errors.exceptions[0]))
        finally:
            delivery.cancel()
            await self._lease.release(self._position)

    async def _deliver(self) -> None:
        """Events wait only for earlier ones of their own line, so a refused one holds up no other."""
        async with asyncio.TaskGroup() as group:
            while True:
                has_room = len(self._pending) < _MAX_PENDING
                topic, count = self._config.topic, _PAGE * has_room
                page = await read_feed(self._database, topic, self._read, count)
                for event in page:
                    self._queue(event, group)
                if len(page) < _PAGE:
                    await asyncio.sleep(_POLL_SECONDS)

    def _queue(self, event: FeedEvent, group: asyncio.TaskGroup) -> None:
        line, account_id = _line_of(event), event.account_id
        if line not in self._lines:
            self._lines[line] = deque()
            self._unstarted[account_id].append(line)
            if self._couriers[account_id] < _LINES_OF_ACCOUNT:
                self._couriers[account_id] += 1
                group.create_task(self._deliver_lines(account_id))
        self._lines[line].append(event.position)
        self._pending.add(event.position)
        self._read = event.position

    async def _deliver_lines(self, account_id: str) -> None:
        with working_for(account_id):
            while self._unstarted[account_id]:
                await self._deliver_in_order(self._unstarted[account_id].popleft())
        self._couriers[account_id] -= 1
        if not self._couriers[account_id]:
            del self._couriers[account_id], self._unstarted[account_id]

    async def _deliver_in_order(self, line: _Line) -> None:
        positions = self._lines[line]
        while positions:
            batch = list(islice(positions, _PAGE))
            for event in await read_positions(self._database.pool, self._config.topic, batch):
                failures = 0
                while (delay := await self._post(event, failures)) is not None:
                    failures += 1
                    await asyncio.sleep(delay)
                self._errors.pop(line, None)
                self._pending.discard(event.position)
            self._pending.difference_update(batch)
            for _ in batch:
                positions.popleft()
        del self._lines[line]

    @property
    def _position(self) -> int:
        """Everything up to here has been delivered."""
        return min(self._pending, default=self._read + 1) - 1

    async def _post(self, event: FeedEvent, failures: int) -> float | None:
        """Returns how long to wait before trying again, or None if the event is done with."""
        config, asked = self._config, None
        try:
            with await (self._retries if failures else self._first_tries).take():
                async with self._http.post(
                    config.url,
                    timeout=aiohttp.ClientTimeout(config.timeout_seconds),
                    allow_redirects=False,
                    **self._signed(event),
                ) as response:
                    said = (await response.content.read(1000)).decode(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            problem = type(error).__name__
        else:
            if 200 <= response.status < 300:
                return None
            problem = one_line(f"{response.status} {said}", 200)
            asked = retry_after(response.headers)
            if response.status in _PERMANENT:
                log.error("a sink refused an event", sink=self._name, id=event.id, error=problem)
                await self._lease.park(event, problem)
                return None
        log.warning("a sink failed", sink=self._name, error=problem)
        self._errors[_line_of(event)] = f"{problem}, on {event.id} of account {event.account_id}"
        return max(
            min(asked or 0, 60), backoff(0.5, failures, random.random()) * self._retry_seconds
        )

    def _signed(self, event: FeedEvent) -> dict[str, Any]:
        headers, body = cloud_event(event)
        now = datetime.now(UTC)
        headers["webhook-id"] = event.id
        headers["webhook-timestamp"] = str(int(now.timestamp()))
        headers["webhook-signature"] = " ".join(s.sign(event.id, now, body) for s in self._signers)
        if variable := self._config.bearer_token_env:
            headers["authorization"] = f"Bearer {secret_from(variable, self._name)}"
        return {"headers": headers, "data": body}
