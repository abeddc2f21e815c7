"""Claiming an action, so that only one process runs its function, and giving the result."""

import asyncio
import os
import socket
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import grpc

from ..contracts import pb
from ..contracts.text import head_and_tail
from .connection import Connection, TurngateError

_RENEWALS_PER_LEASE = 3
_CUT_BYTES = 16_000
_REFUSED_CONTENT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


def new_claimant() -> str:
    """A new name each time: a second run under the same one would count as a renewal."""
    return f"{os.getpid()}@{socket.gethostname()[:100]}/{uuid.uuid4().hex}"


@asynccontextmanager
async def claimed(client: Connection, action: pb.Action, seconds: float) -> AsyncIterator[None]:
    """Holds the claim during the block. Raises TurngateError if it cannot be had."""
    request = pb.ClaimActionRequest(
        action_id=action.id, claimant=new_claimant(), lease_seconds=seconds
    )
    held = (await client.call(client.turns.ClaimAction, request)).action
    with renewing(client, held, seconds):
        yield


@contextmanager
def renewing(client: Connection, held: pb.Action, seconds: float) -> Iterator[None]:
    request = pb.ClaimActionRequest(
        action_id=held.id, claimant=held.claimant, lease_seconds=seconds
    )

    async def renew() -> None:
        while True:
            await asyncio.sleep(seconds / _RENEWALS_PER_LEASE)
            # The function is not interrupted if the claim is lost. Its answer may be too late.
            with suppress(TurngateError):
                await client.call(client.turns.ClaimAction, request)

    task = asyncio.create_task(renew())
    try:
        yield
    finally:
        task.cancel()


async def resolve(client: Connection, request: pb.ResolveActionRequest) -> None:
    """A function has run by now, so what is refused of its result must not cost the rest."""
    for make_smaller in (_without_blobs, _with_text_cut, None):
        try:
            await client.call(client.turns.ResolveAction, request)
            return
        except TurngateError as error:
            if not (
                make_smaller and request.tool_result.content and error.code in _REFUSED_CONTENT
            ):
                raise
            make_smaller(request.tool_result, error)


def _without_blobs(result: pb.ToolResult, error: TurngateError) -> None:
    for part in (part for part in result.content if part.HasField("blob")):
        part.text = f"[{'A file' if part.blob.name else 'An image'} is not shown: {error}]"


def _with_text_cut(result: pb.ToolResult, error: TurngateError) -> None:
    text = head_and_tail("\n".join(part.text for part in result.content), _CUT_BYTES)
    del result.content[:]
    result.content.add(text=f"[Only the ends of this result are shown: {error}]\n{text}")
