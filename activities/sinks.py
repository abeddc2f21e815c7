"""Pushing a feed to a sink: at least once, and in order within each account."""

import asyncio
import random
from collections import defaultdict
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
from ..db.database import Database
from ..db.feed import FeedEvent, read_feed
from ..db.sinks import SinkLease
from ..providers.failures import retry_after
from ..rules.retries import backoff

log = structlog.get_logger()
# These blame the event. Any other status may be the receiver's passing or mendable fault.
_PERMANENT = (400, 409, 413, 415, 422)
_PAGE = 200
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
        self._position = 0
        self._errors: dict[str, str] = {}

    async def serve(self) -> None:
        """Deliver for as long as this worker has the sink's lease, if it can get it."""
        if (position := await self._lease.acquire()) is None:
            return
        self._position = position
        self._errors.clear()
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
        finally:
            delivery.cancel()
            await self._lease.release(self._position)

    async def _deliver(self) -> None:
        while True:
            page = await read_feed(self._database, self._config.topic, self._position, _PAGE)
            if not page:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            by_account: defaultdict[str, list[FeedEvent]] = defaultdict(list)
            for event in page:
                by_account[event.account_id].append(event)
            pending = {event.position for event in page}
            async with asyncio.TaskGroup() as group:
                for events in by_account.values():
                    group.create_task(self._deliver_in_order(events, pending, page[-1].position))

    async def _deliver_in_order(
        self, events: list[FeedEvent], pending: set[int], last: int
    ) -> None:
        for event in events:
            failures = 0
            while (delay := await self._post(event, failures)) is not None:
                failures += 1
                await asyncio.sleep(delay)
            self._errors.pop(event.account_id, None)
            pending.remove(event.position)
            self._position = min(pending, default=last + 1) - 1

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
            problem, asked = (
                one_line(f"{response.status} {said}", 200),
                retry_after(response.headers),
            )
            if response.status in _PERMANENT:
                log.error("a sink refused an event", sink=self._name, id=event.id, error=problem)
                await self._lease.park(event, problem)
                return None
        log.warning("a sink failed", sink=self._name, error=problem)
        self._errors[event.account_id] = problem
        return max(
            min(asked or 0, 300), backoff(0.5, failures, random.random()) * self._retry_seconds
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
