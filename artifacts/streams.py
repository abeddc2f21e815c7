"""Artifacts that are too large to hold in memory, which go to and from S3 in parts."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace

import anyio
import filetype
import structlog

from ..contracts import limits
from ..contracts.errors import Outage, StorageUnavailable
from ..contracts.history import IMAGE_TYPES, Artifact, File
from ..contracts.ids import new_id
from ..db.queries import artifacts
from .bucket import PART_BYTES, key_of
from .files import UNKNOWN, Examined, examine
from .images import BadImage
from .store import Store, disposition

log = structlog.get_logger()


class _QuotaExceeded(Exception):
    pass


async def _beginning(chunks: AsyncIterator[bytes], size: int) -> bytes:
    """More than `size` bytes, unless the stream ends first."""
    data = bytearray()
    while len(data) <= size and (chunk := await anext(chunks, None)) is not None:
        data += chunk
    return bytes(data)


async def _parts(beginning: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """All but the last have one size, as some stores demand."""
    data = bytearray(beginning)
    while data:
        if len(data) < PART_BYTES:
            data += await _beginning(rest, PART_BYTES - len(data))
        yield bytes(data[:PART_BYTES])
        del data[:PART_BYTES]
        data += b"" if data else await _beginning(rest, 0)


async def put_stream(store: Store, chunks: AsyncIterator[bytes], media_type: str) -> Artifact:
    """As with `Store.put`, the artifact carries any fault of the store's. The stream's are raised."""
    if len(beginning := await _beginning(chunks, PART_BYTES)) <= PART_BYTES:
        return await store.put(beginning, media_type)
    return await _put_parts(store, _parts(beginning, chunks), media_type, "")


async def put_file(store: Store, chunks: AsyncIterator[bytes], name: str) -> Artifact:
    """One that is small enough is examined, so that a model can be shown it. Any is kept whole."""
    if len(beginning := await _beginning(chunks, limits.FILE_BYTES)) <= limits.FILE_BYTES:
        file, found = File(beginning, name), Examined(UNKNOWN)
        with suppress(BadImage):
            found = await examine(file)
        return await store.put_examined(file, found)
    # An image of this size is only a file.
    media_type = filetype.guess_mime(beginning[:8192]) or UNKNOWN
    media_type = UNKNOWN if media_type in IMAGE_TYPES else media_type
    return await _put_parts(store, _parts(beginning, chunks), media_type, name)


async def _put_parts(
    store: Store, parts: AsyncIterator[bytes], media_type: str, name: str
) -> Artifact:
    """Quota is taken for each part before it is sent."""
    database, digest = store.database, hashlib.sha256()
    artifact = Artifact(new_id("art"), media_type, 0, "", name=name)

    async def paid_for() -> AsyncIterator[bytes]:
        nonlocal artifact
        async for part in parts:
            await asyncio.to_thread(digest.update, part)
            size = artifact.size_bytes + len(part)
            artifact = replace(artifact, size_bytes=size, sha256=digest.hexdigest())
            if not await artifacts.grow(database, artifact, len(part)):
                raise _QuotaExceeded
            yield part

    key, reason = key_of(store.account_id, artifact.id), "storage_unavailable"
    if not await artifacts.reserve(database, store.account_id, store.root_session_id, artifact):
        return replace(artifact, unavailable_reason="quota_exceeded")
    try:
        await store.bucket.put_parts(key, paid_for(), media_type, disposition(artifact))
    except BaseException as error:
        with anyio.CancelScope(shield=True), suppress(Outage):
            await artifacts.abandon(database, artifact.id)
        if isinstance(error, _QuotaExceeded):
            reason = "quota_exceeded"
        elif isinstance(error, StorageUnavailable):
            log.warning("an upload failed", artifact=artifact.id, error=str(error))
        else:
            raise
        return replace(artifact, unavailable_reason=reason)
    return (
        artifact if await store.keep(artifact.id) else replace(artifact, unavailable_reason=reason)
    )


async def read_stream(
    store: Store, artifact_id: str, start: int, size: int
) -> AsyncIterator[bytes]:
    """Raises Unreadable."""
    for offset in range(start, end := start + size, PART_BYTES):
        yield await store.read_object(artifact_id, offset, min(PART_BYTES, end - offset))
