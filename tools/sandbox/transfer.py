"""Moving a folder's bytes to and from S3, a few megabytes at a time."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...artifacts import streams
from ...artifacts.bucket import PART_BYTES
from ...artifacts.store import Store, Unreadable
from ...contracts.sandbox import StoredFile
from .folder import Folder, Piece

PACK = "application/x-turngate-pack"
_DOWNLOADS_AT_ONCE = 4
# Bytes that no file needs any more are read past, if that is quicker than another request.
_LONGEST_GAP = 256 * 1024
# Of some content: its artifact, and its offset there.
Place = tuple[str, int]


class NotSaved(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason


def _split(piece: Piece) -> Iterator[Piece]:
    for offset in range(piece.offset, end := piece.offset + piece.length, PART_BYTES):
        yield Piece(piece.path, offset, min(PART_BYTES, end - offset))


@dataclass(slots=True)
class _Download:
    artifact_id: str
    start: int
    end: int
    # Each with its offset in the download.
    pieces: list[tuple[Piece, int]] = field(default_factory=list)

    def reaches(self, artifact_id: str, start: int, end: int) -> bool:
        is_near = self.start <= start <= self.end + _LONGEST_GAP
        return artifact_id == self.artifact_id and is_near and end - self.start <= PART_BYTES


def _downloads(files: Iterable[StoredFile]) -> list[_Download]:
    wanted = sorted(
        (file.artifact_id, file.artifact_offset + piece.offset, piece)
        for file in files
        if not file.target
        for piece in _split(Piece(file.path, 0, file.size_bytes))
    )
    downloads: list[_Download] = []
    for artifact_id, start, piece in wanted:
        end = start + piece.length
        if not (downloads and downloads[-1].reaches(artifact_id, start, end)):
            downloads.append(_Download(artifact_id, start, end))
        last = downloads[-1]
        last.end = max(last.end, end)
        last.pieces.append((piece, start - last.start))
    return downloads


async def restore(folder: Folder, store: Store, files: Sequence[StoredFile]) -> None:
    """Into an empty folder. Raises Unreadable, also if any file is not what its hash says."""
    await folder.lay_out(files)
    waiting = deque(_downloads(files))
    running: deque[tuple[_Download, asyncio.Task[bytes]]] = deque()
    try:
        while waiting or running:
            while waiting and len(running) < _DOWNLOADS_AT_ONCE:
                new = waiting.popleft()
                reading = store.read_object(new.artifact_id, new.start, new.end - new.start)
                running.append((new, asyncio.create_task(reading)))
            download, task = running.popleft()
            await folder.fill(download.pieces, await task)
    finally:
        for _, task in running:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await folder.seal()
    if (await folder.scan()).changed:
        raise Unreadable("unreadable")


async def read(folder: Folder, pieces: Iterable[Piece]) -> AsyncIterator[bytes]:
    """Their bytes in order, with many small files in one chunk."""
    batch, size = list[Piece](), 0
    for piece in (part for whole in pieces for part in _split(whole)):
        if size + piece.length > PART_BYTES:
            yield await folder.gather(batch)
            batch, size = [], 0
        batch.append(piece)
        size += piece.length
    yield await folder.gather(batch)


async def save(
    folder: Folder, store: Store, changed: Sequence[StoredFile], known: Mapping[str, Place]
) -> list[StoredFile]:
    """Upload the content whose hash is not `known`, as one artifact, and say where each file's is.

    Raises NotSaved.
    """
    new: dict[str, Piece] = {}
    for file in changed:
        if file.size_bytes and file.sha256 not in known:
            new.setdefault(file.sha256, Piece(file.path, 0, file.size_bytes))
    places, offset = dict(known), 0
    if new:
        pack = await streams.put_stream(store, read(folder, new.values()), PACK)
        if pack.unavailable_reason:
            raise NotSaved(pack.unavailable_reason)
        for sha256, piece in new.items():
            places[sha256] = (pack.id, offset)
            offset += piece.length
    return [_placed(file, places[file.sha256]) if file.size_bytes else file for file in changed]


def _placed(file: StoredFile, place: Place) -> StoredFile:
    return file._replace(artifact_id=place[0], artifact_offset=place[1])
