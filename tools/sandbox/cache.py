"""A worker's folders. Each is only a copy of what is committed, kept so that the next call starts at once."""

import asyncio
from dataclasses import dataclass

from ...contracts.config import LimitsConfig
from ...contracts.sandbox import StoredFile
from ...isolation.shares import Shares
from .folder import Backend, Folder

_IDLE_SECONDS = 300
_MOST_IDLE = 32


@dataclass(slots=True)
class Copy:
    folder: Folder
    backend: Backend
    # The manifest that the folder matches, and its version. That may never have been committed.
    files: dict[str, StoredFile]
    version: str

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())


class FolderCache:
    def __init__(self, limits: LimitsConfig) -> None:
        self.in_use = Shares(limits.sandbox_calls)
        self._most_bytes = limits.idle_sandbox_bytes
        # By session, with the longest idle first. Each has its size, and the timer that closes it.
        self._idle: dict[str, tuple[Copy, int, asyncio.TimerHandle]] = {}

    def take(self, session_id: str) -> Copy | None:
        """It is then the caller's alone, to put back or to close."""
        if session_id not in self._idle:
            return None
        copy, _, timer = self._idle.pop(session_id)
        timer.cancel()
        return copy

    def put_back(self, session_id: str, copy: Copy) -> None:
        self._drop(session_id)
        timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, session_id)
        self._idle[session_id] = (copy, copy.size_bytes, timer)
        while (
            len(self._idle) > _MOST_IDLE
            or sum(size for _, size, _ in self._idle.values()) > self._most_bytes
        ):
            self._drop(next(iter(self._idle)))

    def _drop(self, session_id: str) -> None:
        if copy := self.take(session_id):
            copy.folder.close()

    def close(self) -> None:
        for session_id in list(self._idle):
            self._drop(session_id)
