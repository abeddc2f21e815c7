"""Reading requests, so that no account's take more than a bounded part of this process's memory."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeAlias

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from ...contracts import limits
from ...contracts.errors import Invalid, OverLimit, Throttled
from ...isolation.shares import Share, Shares
from ..pacing import Pacer

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# Each may have a full page to answer with. Further requests of the account wait their turn.
REQUESTS_AT_ONCE = 24
# With those that wait. gRPC buffers up to 64 KiB of each.
REQUESTS_IN_LINE = 2_000
# Room for two requests of unknown size to be read, beside small ones that are being served.
_REQUEST_BYTES_AT_ONCE = 2 * limits.REQUEST_BYTES + 8 * limits.MIB
# A request that is slow to arrive moves to one of a few other places, and frees that room.
_SLOW_SECONDS, _SLOW_REQUESTS = 0.5, 3
READ_SECONDS = 120
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


class Intake:
    def __init__(self) -> None:
        self._bytes = Shares(each=_REQUEST_BYTES_AT_ONCE)
        self.requests = Shares(each=REQUESTS_AT_ONCE)
        self._slow = Shares(each=_SLOW_REQUESTS)
        self._line = Shares(each=REQUESTS_IN_LINE)
        self.pacer = Pacer()

    def place_in_line(self) -> Share:
        if share := self._line.try_take():
            return share
        raise Throttled(f"the account has {REQUESTS_IN_LINE} requests waiting; slow down")

    @asynccontextmanager
    async def request(self, context: Context, kind: Descriptor) -> AsyncIterator[Message]:
        """Until a request is read, HTTP/2's flow control keeps most of it at the client."""
        with ExitStack() as held:
            share = held.enter_context(await self._bytes.take(limits.REQUEST_BYTES))

            def step_aside() -> None:
                if place := self._slow.try_take():
                    held.enter_context(place)
                    share.release()

            await self.pacer.wait()
            data = await _read(context, step_aside)
            share.shrink_to(len(data))
            # Requests that were read together must not all be worked on in one round of the loop.
            await self.pacer.wait()
            # Storing a request costs more than sending a response.
            self.pacer.count_bytes(2 * len(data))
            request = _parse(data, kind)
            del data
            yield request


async def _read(context: Context, if_slow: Callable[[], None]) -> bytes:
    timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, if_slow)
    try:
        async with asyncio.timeout(READ_SECONDS):
            data = await context.read()
    except TimeoutError:
        raise Invalid("request", f"did not arrive within {READ_SECONDS} s") from None
    finally:
        timer.cancel()
    if not isinstance(data, bytes):
        raise Invalid("request", "is missing")
    return data


def _parse(data: bytes, kind: Descriptor) -> Message:
    try:
        # A field takes two bytes at least.
        if len(data) > 2 * limits.REQUEST_FIELDS:
            _check_field_count(data, kind)
        return message_factory.GetMessageClass(kind).FromString(data)
    except (DecodeError, IndexError, KeyError):
        raise Invalid("request", f"is not a valid {kind.name}") from None


def _check_field_count(data: bytes, kind: Descriptor) -> None:
    """Parsed, a request of nothing but empty messages would take fifty times its size."""
    messages, count = [(kind, 0, len(data))], 0
    while messages:
        kind, at, end = messages.pop()
        while at < end:
            if (count := count + 1) > limits.REQUEST_FIELDS:
                raise OverLimit(f"a request may have {limits.REQUEST_FIELDS} fields at most")
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 == _SIZED:
                size, at = _varint(data, at)
                if (field := kind.fields_by_number.get(tag >> 3)) and field.message_type:
                    messages.append((field.message_type, at, min(at + size, end)))
                at += size
            else:
                at += {_FIXED_64: 8, _FIXED_32: 4}[tag & 7]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
