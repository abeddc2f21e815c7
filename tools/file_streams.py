"""A tool's result that is too large to hold in memory."""

import asyncio
import io
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ..contracts.limits import MIB
from ..isolation.threads import BLOCKING_CALLS


@dataclass(frozen=True, slots=True)
class FileStream:
    """A file of any size, which goes to S3 as it is read."""

    source: str | Path | BinaryIO | Iterable[bytes] | AsyncIterable[bytes]
    name: str


def _blocking_chunks(source: str | Path | BinaryIO | Iterable[bytes]) -> Iterator[bytes]:
    if isinstance(source, str | Path):
        source = Path(source).open("rb")  # noqa: SIM115
    if isinstance(source, io.RawIOBase | io.BufferedIOBase):
        with source:
            yield from iter(partial(source.read, MIB), b"")
        return
    # Each chunk costs a trip to a thread, so small ones are joined.
    joined = bytearray()
    for chunk in [source] if isinstance(source, bytes) else source:
        joined += chunk
        if len(joined) >= MIB:
            yield bytes(joined)
            joined.clear()
    yield bytes(joined)


async def chunks_of(stream: FileStream) -> AsyncGenerator[bytes, None]:
    if isinstance(stream.source, AsyncIterable):
        async for chunk in stream.source:
            yield chunk
        return
    chunks, loop = _blocking_chunks(stream.source), asyncio.get_running_loop()
    while (found := await loop.run_in_executor(BLOCKING_CALLS, next, chunks, None)) is not None:
        yield found
