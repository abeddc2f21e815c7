"""Pushing a feed to a sink: at least once, and in order within each account."""

import asyncio
import random
from collections import deque
from datetime import UTC, datetime, timedelta
from typing import Any

import aiohttp
import structlog
from cloudevents.core.bindings.http import to_structured_event
from cloudevents.core.v1.event import CloudEvent
from google.protobuf.json_format import MessageToDict
from standardwebhooks import Webhook

from ..contracts.config import SinkConfig
from ..contracts.errors import SetupError
from ..contracts.ids import new_id
from ..contracts.settings import secret_from
from ..contracts.text import one_line
from ..db.database import OUTAGES, Database
from ..db.feed import FeedEvent, read_feed
from ..db.sinks import SinkLease
from ..providers.failures import retry_after
from ..rules.retries import backoff

log = structlog.get_logger()
# These blame the event. Any other status may be the receiver's passing or mendable fault.
_PERMANENT = (400, 409, 413, 415, 422)
_PAGE = 200
_MAX_PENDING = 20_000
_ACCOUNTS_AT_ONCE = 8
_POLL_SECONDS = 0.25


def signer_of(name: str, sink: SinkConfig) -> Webhook:
    if sink.bearer_token_env:
        secret_from(sink.bearer_token_env, f"sinks.{name}")
    secret = secret_from(sink.secret_env, f"sinks.{name}")
    try:
        return Webhook(secret)
    except Exception:
        raise SetupError(f"sinks.{name}: {sink.secret_env} must be `whsec_` and base64") from None


def cloud_event(event: FeedEvent) -> tuple[dict[str, str], bytes]:
    data = event.data
    if not isinstance(data, dict):
        data = MessageToDict(
            data, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
    attributes = {
        "specversion": "1.0",
        "id": event.id,
        "source": "turngate",
        "type": f"turngate.{event.kind}",
        "subject": event.account_id,
        "time": event.time,
        "datacontenttype": "application/json",
    }
    message = to_structured_event(CloudEvent(attributes, data))
    return dict(message.headers), message.body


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
        self._signer = signer_of(name, config)
        self._retry_seconds = retry_seconds
        duration = timedelta(seconds=lease_seconds)
        self._lease = SinkLease(database, name, config.topic, new_id("lease"), duration)
        self._slots = asyncio.Semaphore(_ACCOUNTS_AT_ONCE)
        self._read = 0
        self._pending: set[int] = set()
        self._errors: dict[str, str] = {}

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
        except* OUTAGES as errors:
            log.warning("a sink lost Postgres", sink=self._name, error=repr(errors.exceptions[0]))
        finally:
            delivery.cancel()
            await self._lease.release(self._position)

    async def _deliver(self) -> None:
        """Each account has a line of its own, so that one which is refused holds up no other."""
        lines: dict[str, deque[FeedEvent]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                has_room = len(self._pending) < _MAX_PENDING
                topic, count = self._config.topic, _PAGE * has_room
                page = await read_feed(self._database, topic, self._read, count)
                for event in page:
                    if event.account_id not in lines:
                        lines[event.account_id] = deque()
                        group.create_task(self._deliver_in_order(lines, event.account_id))
                    lines[event.account_id].append(event)
                    self._pending.add(event.position)
                    self._read = event.position
                if len(page) < _PAGE:
                    await asyncio.sleep(_POLL_SECONDS)

    async def _deliver_in_order(self, lines: dict[str, deque[FeedEvent]], account_id: str) -> None:
        line = lines[account_id]
        while line:
            failures = 0
            while (delay := await self._post(line[0], failures)) is not None:
                failures += 1
                await asyncio.sleep(delay)
            self._errors.pop(account_id, None)
            self._pending.remove(line.popleft().position)
        del lines[account_id]

    @property
    def _position(self) -> int:
        """Everything up to here has been delivered."""
        return min(self._pending, default=self._read + 1) - 1

    async def _post(self, event: FeedEvent, failures: int) -> float | None:
        """Returns how long to wait before trying again, or None if the event is done with."""
        config, asked = self._config, None
        try:
            async with (
                self._slots,
                self._http.post(
                    config.url,
                    timeout=aiohttp.ClientTimeout(config.timeout_seconds),
                    allow_redirects=False,
                    **self._signed(event),
                ) as response,
            ):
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
        self._errors[event.account_id] = f"{problem}, on {event.id} of account {event.account_id}"
        return max(
            min(asked or 0, 60), backoff(0.5, failures, random.random()) * self._retry_seconds
        )

    def _signed(self, event: FeedEvent) -> dict[str, Any]:
        headers, body = cloud_event(event)
        now = datetime.now(UTC)
        headers["webhook-id"] = event.id
        headers["webhook-timestamp"] = str(int(now.timestamp()))
        headers["webhook-signature"] = self._signer.sign(event.id, now, body)
        if variable := self._config.bearer_token_env:
            headers["authorization"] = f"Bearer {secret_from(variable, self._name)}"
        return {"headers": headers, "data": body}
