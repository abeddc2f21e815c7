"""What OpenAI's SDKs say of their tries. They send no idempotency key, but they mark a retry.

A retry is matched to an earlier response by its body. That would be wrong if its own first try
made no turn and an identical request's did, so each such refusal is noted, and a retry uses up
one of those notes before it is matched.
"""

import asyncio
import hashlib
from contextlib import suppress

from aiohttp import web

from ...contracts.errors import Invalid
from ...service.refused_tries import RefusedTries
from ..intake import READ_SECONDS
from . import bodies
from .errors import HttpError

_DEFAULT_TIMEOUT_SECONDS = 600.0


class SdkTry:
    def __init__(self, request: web.Request, refused: RefusedTries, *, makes_turn: bool) -> None:
        self.request, self._refused = request, refused
        is_matched = makes_turn and not request.headers.get("idempotency-key")
        count = request.headers.get("x-stainless-retry-count") if is_matched else None
        self._is_counted = count is not None
        self.is_retry = count not in (None, "0")
        # It is certain that neither this try nor an earlier one has a turn for a retry to follow.
        self.has_no_turn = count == "0"

    @property
    def timeout_seconds(self) -> float:
        headers = self.request.headers
        given = headers.get("x-stainless-read-timeout") or headers.get("x-stainless-timeout", "")
        with suppress(ValueError):
            if 0 < float(given) < 86_400:
                return float(given)
        return _DEFAULT_TIMEOUT_SECONDS

    async def follows_refusal(self) -> bool:
        return await self._refused.take(await self._likeness())

    async def note_refusal(self, error: HttpError) -> None:
        if self._is_counted and self.has_no_turn and error.is_retryable:
            with suppress(TimeoutError, Invalid, HttpError):
                async with asyncio.timeout(READ_SECONDS):
                    self._refused.note(await self._likeness())

    async def _likeness(self) -> bytes:
        key = self.request.headers.get("authorization", "").encode(errors="replace")
        return hashlib.sha256(key + await bodies.digest(self.request)).digest()
