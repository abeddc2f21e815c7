"""Claiming an action, so that of all who follow a turn only one runs its function."""

import asyncio
import os
import socket
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ..contracts import pb
from .connection import Connection, TurngateError

_RENEWALS_PER_LEASE = 3


@asynccontextmanager
async def claimed(client: Connection, action: pb.Action, seconds: float) -> AsyncIterator[None]:
    """Holds the claim during the block. Raises TurngateError if it cannot be had."""
    # A new name each time: a second run under the same one would count as a renewal.
    claimant = f"{os.getpid()}@{socket.gethostname()[:100]}/{uuid.uuid4().hex}"
    request = pb.ClaimActionRequest(action_id=action.id, claimant=claimant, lease_seconds=seconds)

    async def renew() -> None:
        while True:
            await asyncio.sleep(seconds / _RENEWALS_PER_LEASE)
            # The function is not interrupted if the claim is lost. Its answer may be too late.
            with suppress(TurngateError):
                await client.call(client.turns.ClaimAction, request)

    await client.call(client.turns.ClaimAction, request)
    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()
