"""A provider's keys. One that is limited or refused rests while the others serve."""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

from ..contracts.config import ProviderConfig
from ..contracts.models import FailureClass, ProviderFailure

_REST_SECONDS = {FailureClass.RATE_LIMITED: 20.0, FailureClass.CREDENTIALS: 300.0}


class KeyRing:
    def __init__(self, config: ProviderConfig, folder: Path) -> None:
        self._variables = config.api_key_env
        # For each file: its identity when it was last read, and its keys.
        self._files: dict[Path, tuple[object, list[str]]] = {
            folder / name: (None, []) for name in config.api_key_file
        }
        self._resting: dict[str, float] = {}

    def _keys(self) -> list[str]:
        for path, (version, _) in self._files.items():
            # While a file is being replaced, its last keys still serve.
            with suppress(OSError, UnicodeDecodeError):
                status = path.stat()
                if version != (current := (status.st_ino, status.st_mtime_ns, status.st_size)):
                    self._files[path] = (current, path.read_text(encoding="utf-8-sig").split())
        keys = [os.environ.get(variable, "").strip() for variable in self._variables]
        return [*filter(None, keys), *(key for _, keys in self._files.values() for key in keys)]

    def _ready(self, keys: list[str]) -> list[str]:
        return [key for key in keys if self._resting.get(key, 0) <= time.monotonic()]

    def pick(self, cache_key: str) -> str:
        """A session stays with one key while it can, for its prompt cache. "" if none is used."""
        sources = [*self._variables, *map(str, self._files)]
        if not sources:
            return ""
        if not (keys := self._keys()):
            message = f"there is no key in {' or '.join(sources)}"
            raise ProviderFailure(FailureClass.CREDENTIALS, message, refused=True)
        if ready := self._ready(keys):
            return ready[zlib.crc32(cache_key.encode()) % len(ready)]
        return min(keys, key=self._resting.__getitem__)

    def report(self, key: str, failure: ProviderFailure) -> None:
        """Rest the key if it is to blame, and keep all keys out of the failure's message."""
        keys = self._keys()
        for secret in filter(None, (key, *keys)):
            failure.message = failure.message.replace(secret, "[key]")
        failure.args = (failure.message,)
        if key and failure.kind in _REST_SECONDS:
            rest = (
                _REST_SECONDS[failure.kind] if failure.retry_after is None else failure.retry_after
            )
            self._resting[key] = time.monotonic() + rest
            failure.resend = any(other != key for other in self._ready(keys))
