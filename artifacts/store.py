"""Artifacts: reserve quota, upload, mark ready. The sweep collects whatever a crash leaves."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import quote

import structlog

from ..contracts import limits
from ..contracts.config import Config
from ..contracts.errors import Outage, Refusal, StorageUnavailable
from ..contracts.history import Artifact, Content, File, Image, Part, Text
from ..contracts.ids import new_id
from ..contracts.text import byte_size, head_and_tail
from ..db.changes import Draft
from ..db.database import Database
from ..db.queries import artifacts
from .bucket import Bucket, key_of
from .files import UNKNOWN, Examined, examine, plain_name
from .images import BadImage, media_type_of

log = structlog.get_logger()
TEXT = "text/plain; charset=utf-8"


class Unreadable(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def disposition(artifact: Artifact) -> str:
    """A browser saves a file, and so never runs it on the bucket's origin. It may show an image."""
    if not artifact.name:
        return ""
    kind = "inline" if artifact.is_image else "attachment"
    ascii_name = re.sub(r"[^\w .()-]", "_", artifact.name, flags=re.ASCII)
    return f"{kind}; filename=\"{ascii_name}\"; filename*=UTF-8''{quote(artifact.name, safe='')}"


@dataclass(frozen=True, slots=True)
class Store:
    """The artifacts of one tree of sessions."""

    database: Database
    bucket: Bucket
    config: Config
    account_id: str
    root_session_id: str
    # If set, uploads are listed here and stay reserved. See `provisional`.
    reserved: list[str] | None = None

    @asynccontextmanager
    async def provisional(self) -> AsyncIterator["Store"]:
        """For a request that may yet be refused. Its uploads are kept only if its commit calls `adopt`.

        If it is unknown whether that has happened, the sweep takes any that it has not.
        """
        reserved: list[str] = []
        try:
            yield replace(self, reserved=reserved)
        except Refusal:
            await artifacts.discard(self.database, reserved)
            raise
        # A repeat of a request commits nothing.
        await artifacts.discard(self.database, reserved)

    def adopt(self, draft: Draft) -> None:
        if self.reserved:
            draft.write(artifacts.adopt(self.reserved, self._retention))

    @property
    def _retention(self) -> timedelta:
        return timedelta(seconds=self.config.retention.artifact_seconds)

    async def put(self, data: bytes, media_type: str, **about: Any) -> Artifact:
        """Never raises for the store's faults: the artifact carries the reason."""
        digest = await asyncio.to_thread(lambda: hashlib.sha256(data).hexdigest())
        artifact = Artifact(about.pop("id", new_id("art")), media_type, len(data), digest, **about)
        try:
            if not await artifacts.reserve(
                self.database, self.account_id, self.root_session_id, artifact
            ):
                return replace(artifact, unavailable_reason="quota_exceeded")
            try:
                key = key_of(self.account_id, artifact.id)
                await self.bucket.put(key, data, media_type, disposition(artifact))
            except StorageUnavailable as error:
                log.warning("an upload failed", artifact=artifact.id, error=str(error))
                await artifacts.abandon(self.database, artifact.id)
            else:
                if await self.keep(artifact.id):
                    return artifact
        except Outage as error:
            log.warning("an artifact was not recorded", artifact=artifact.id, error=repr(error))
        return replace(artifact, unavailable_reason="storage_unavailable")

    async def keep(self, artifact_id: str) -> bool:
        """Its object has been uploaded. Returns False if that has come too late."""
        if self.reserved is None:
            return await artifacts.mark_ready(self.database, artifact_id, self._retention)
        self.reserved.append(artifact_id)
        return True

    async def put_image(self, image: Image) -> Artifact:
        try:
            return await self.put(image.data, await media_type_of(image.data))
        except BadImage as bad:
            return Artifact(new_id("art"), UNKNOWN, len(image.data), "", bad.reason)

    async def put_examined(self, file: File, found: Examined) -> Artifact:
        """A file's text is stored beside it, unless the two are the same."""
        artifact_id = text_id = new_id("art")
        if found.text is None:
            return await self.put(
                file.data, found.media_type, name=file.name, problem=found.problem
            )
        if found.text != file.data:
            text = await self.put(found.text, TEXT)
            if reason := text.unavailable_reason:
                return Artifact(
                    artifact_id, found.media_type, len(file.data), "", reason, file.name
                )
            text_id = text.id
        return await self.put(
            file.data,
            found.media_type,
            id=artifact_id,
            name=file.name,
            pages=found.pages,
            text_id=text_id,
            text_bytes=len(found.text),
        )

    async def _put_content(self, content: Part | Content) -> Part:
        if isinstance(content, Image):
            return await self.put_image(content)
        if not isinstance(content, File):
            return content
        file, reason = File(content.data, plain_name(content.name)), "too_large"
        try:
            if len(file.data) <= limits.FILE_BYTES:
                return await self.put_examined(file, await examine(file))
        except BadImage as bad:
            reason = bad.reason
        return Artifact(new_id("art"), UNKNOWN, len(file.data), "", reason, file.name)

    async def put_result(self, content: Sequence[Part | Content], cap: int) -> tuple[Part, ...]:
        """A tool's result as it goes into history: images and files stored, and text cut to `cap` bytes."""
        parts = [await self._put_content(part) for part in content]
        texts = [part.text for part in parts if isinstance(part, Text)]
        if sum(map(byte_size, texts)) <= cap and len(texts) <= limits.PARTS:
            return tuple(parts)
        whole = "\n".join(texts)
        stored = await self.put(whole.encode(), TEXT)
        if stored.unavailable_reason:
            rest = f"The rest could not be stored: {stored.unavailable_reason}."
        else:
            rest = f"Page through all of it with read_artifact, artifact_id {stored.id}."
        shown = f"{head_and_tail(whole, cap)}\n[The output has {stored.size_bytes} bytes. {rest}]"
        return (Text(shown), stored, *(part for part in parts if isinstance(part, Artifact)))

    async def read(self, artifact_id: str, start: int = 0, size: int | None = None) -> bytes:
        """All of an artifact, verified, or `size` bytes of it. Raises Unreadable."""
        artifact = await artifacts.find_artifact(self.database.pool, self.account_id, artifact_id)
        if artifact is None or artifact.unavailable_reason:
            raise Unreadable("missing")
        data = await self.read_object(artifact_id, start, size)
        if not size and hashlib.sha256(data).hexdigest() != artifact.sha256:
            raise Unreadable("unreadable")
        return data

    async def read_object(self, artifact_id: str, start: int, size: int | None) -> bytes:
        """For an artifact that is known to be ready. Raises Unreadable."""
        span = f"bytes={start}-{start + size - 1}" if size else ""
        try:
            data = await self.bucket.get(key_of(self.account_id, artifact_id), span)
        except StorageUnavailable as error:
            log.warning("a download failed", artifact=artifact_id, error=str(error))
            raise Unreadable("unreadable") from None
        if data is None:
            raise Unreadable("missing")
        return data


async def sweep(database: Database, bucket: Bucket) -> int:
    """One batch of expired, deleted and abandoned artifacts. Returns how much it found to do."""
    expired = await artifacts.expire(database)
    due = await artifacts.objects_to_delete(database.pool)

    async def delete(account_id: str, artifact_id: str, may_be_in_parts: bool) -> None:
        if may_be_in_parts:
            await bucket.abort_uploads(key_of(account_id, artifact_id))
        await bucket.delete(key_of(account_id, artifact_id))

    await asyncio.gather(*(delete(*each) for each in due))
    await artifacts.mark_swept(database.pool, [artifact_id for _, artifact_id, _ in due])
    return expired + len(due)
