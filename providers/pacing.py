"""Reading a stream less often, while nobody wants its next chunks yet."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

# Asked after each read. A future means that nobody wants more of the stream until it is done.
Rest = Callable[[], asyncio.Future[None] | None]

_GATHERED_BYTES = 16 * 1024


class Pacer:
    """Raises a socket's low-water mark, so that chunks gather there and cost one wake-up together.

    The reader goes on waiting as usual, and Linux still wakes it for a close or an error.
    Pausing the transport instead would lose what TLS had buffered when the peer closed.
    """

    def __init__(self, transport: asyncio.BaseTransport | None, rest: Rest) -> None:
        self._transport = transport if sys.platform == "linux" else None
        self._rest = rest
        self._socket: socket.socket | None = None
        self._is_resting = False

    def has_read(self) -> None:
        if not self._is_resting and (wanted := self._rest()):
            self._is_resting = True
            self._wake_at(_GATHERED_BYTES)
            wanted.add_done_callback(self._wake)

    def close(self) -> None:
        self._wake()
        self._transport = None
        if self._socket:
            self._socket.detach()

    def _wake(self, _: object = None) -> None:
        if self._is_resting:
            self._is_resting = False
            self._wake_at(1)

    def _wake_at(self, size: int) -> None:
        # Once the transport is closing, its descriptor may be another connection's.
        if self._transport and not self._transport.is_closing():
            with suppress(OSError):
                if not self._socket:
                    # The loop's own stand-in for the socket would duplicate it for every call.
                    number = self._transport.get_extra_info("socket").fileno()
                    self._socket = socket.socket(fileno=number)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
