"""Refreshing a token exactly once, however many workers want it.

Using a refresh token can replace it, and a server that sees an old one again may revoke them all.
So a worker first takes the sole right to use it, and stores the new tokens before anyone has them.
"""

import asyncio
import time
from datetime import timedelta

import aiohttp
import structlog

from ..contracts import telemetry
from ..contracts.config import McpConfig, ToolSource
from ..db.database import Database
from ..db.patience import Patience
from ..db.queries import credentials
from ..db.queries.credentials import CredentialRow
from . import oauth
from .discovery import Endpoint, discover, resource_of
from .oauth import RefreshFailed, Revoked
from .sealing import Contents, SecretKeys

log = structlog.get_logger()
# A token is refreshed this long before it expires, or after half of a shorter life.
MARGIN = timedelta(seconds=60)
_REQUEST_SECONDS = 20
# New tokens in hand are worth waiting out a failover of Postgres for.
_PATIENCE = Patience(seconds=120, pause_seconds=0.2)
# It ends at once if its holder is found dead, so it can be long enough for all of the above.
_LEASE = timedelta(seconds=_REQUEST_SECONDS + _PATIENCE.seconds + 30)
_DISCOVERED_SECONDS = 3600


class Refresher:
    def __init__(
        self, database: Database, keys: SecretKeys, http: aiohttp.ClientSession, worker_id: str
    ) -> None:
        self._pool, self._background = database.pool, database.background
        self._keys, self._http, self._worker_id = keys, http, worker_id
        # By a credential's id and version.
        self._running: dict[tuple[str, int], asyncio.Task[str | None]] = {}
        # By a server's URL, with when to ask again.
        self._discovered: dict[str, tuple[Endpoint, float]] = {}

    async def refresh(self, row: CredentialRow, old: Contents, source: ToolSource) -> None:
        """Returns once the row has changed, by anyone's hand. Raises RefreshFailed.

        It goes on if its caller is cancelled, because the answer has the only copy of the new tokens.
        """
        if (key := (row.id, row.version)) not in self._running:
            task = self._background.spawn("refresh a token", self._refresh(row, old, source))
            self._running[key] = task
            task.add_done_callback(lambda _: self._running.pop(key))
        if problem := await asyncio.shield(self._running[key]):
            raise RefreshFailed(problem)

    async def finish(self) -> None:
        """A worker must not be seen to have gone while it still refreshes a token."""
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_REQUEST_SECONDS)

    async def _refresh(self, row: CredentialRow, old: Contents, source: ToolSource) -> str | None:
        """Returns why it failed, if it did."""
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                endpoint = await self._endpoint(source)
            if await self._take_turn(row):
                await self._exchange(row, old, source, endpoint)
        except (RefreshFailed, aiohttp.ClientError, OSError, ValueError) as error:
            # aiohttp's messages quote the URL.
            problem = str(error) if isinstance(error, RefreshFailed) else type(error).__name__
            log.warning("a token was not refreshed", credential=row.slot.name, error=problem)
            telemetry.token_refreshes.add(1, {"result": "failed"})
            return problem
        return None

    async def _endpoint(self, source: ToolSource) -> Endpoint:
        server_url = source.url if isinstance(source, McpConfig) else None
        if source.token_url:
            return Endpoint(source.token_url, resource_of(server_url) if server_url else "")
        if not server_url:
            raise RefreshFailed("no `token_url` is configured")
        if server_url not in self._discovered or self._discovered[server_url][1] < time.monotonic():
            found = await discover(self._http, server_url)
            self._discovered[server_url] = (found, time.monotonic() + _DISCOVERED_SECONDS)
        return self._discovered[server_url][0]

    async def _take_turn(self, row: CredentialRow) -> bool:
        """False if the row changes first."""
        pause = 0.02
        while True:
            asked = time.monotonic()
            # After an outage it may hold the lease without knowing, so it goes on until it does know.
            if await _PATIENCE.run(
                credentials.take_refresh, self._pool, row, self._worker_id, _LEASE
            ):
                # A worker that was frozen meanwhile has been taken for dead, and must ask again.
                if time.monotonic() - asked < 2:
                    return True
                continue
            now = await credentials.find(self._pool, row.slot)
            if not now or now.is_revoked or (now.id, now.version) != (row.id, row.version):
                return False
            await asyncio.sleep(pause := min(2 * pause, 0.5))

    async def _exchange(
        self, row: CredentialRow, old: Contents, source: ToolSource, endpoint: Endpoint
    ) -> None:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                new = await oauth.refresh(
                    self._http, endpoint.token_url, endpoint.resource, source, old
                )
        except Revoked:
            telemetry.token_refreshes.add(1, {"result": "revoked"})
            return await _PATIENCE.run(credentials.revoke, self._pool, row)
        except Exception:
            await _PATIENCE.run(credentials.give_up_refresh, self._pool, row, self._worker_id)
            raise
        telemetry.token_refreshes.add(1, {"result": "completed"})
        sealed, life = self._keys.seal(row.slot, new.contents), new.expires_in
        due_in = life and max(life - MARGIN, life / 2)
        return await _PATIENCE.run(
            credentials.store_refreshed, self._pool, row, sealed, life, due_in
        )
