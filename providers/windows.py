"""Learning a model's context window from its server."""

import asyncio
import re
import time
from contextlib import suppress
from typing import Any

import aiohttp

from ..contracts.config import ProviderConfig
from ..contracts.models import Model, ProviderFailure
from ..isolation.shares import current_account
from .dialects import dialect_of
from .exchange import headers_for
from .keys import KeyRing

_STATED = re.compile(r"(?:maximum (?:context|prompt) length is|context size \() ?(\d{1,9})")
FALLBACK_WINDOW = 8192
# Ollama's smallest default.
_OLLAMA_WINDOW = 4096
_RELEARN_SECONDS = 300
_ASK_SECONDS, _LOAD_SECONDS = 5, 120


class Windows:
    def __init__(self, config: ProviderConfig, keys: KeyRing, http: aiohttp.ClientSession) -> None:
        self._config = config
        self._keys = keys
        self._http = http
        self._is_ollama = dialect_of(config) == "ollama"
        # Each has a window, and when to ask again. By upstream model: what the server answered.
        self._asked: dict[str, tuple[int, float]] = {}
        # By account too: what an error said. It may only echo a request, so it binds no other.
        self._stated: dict[tuple[str, str], tuple[int, float]] = {}

    async def of(self, model: Model) -> int:
        if self._is_ollama:
            # It cuts a prompt to the window that it has loaded, whatever the model could take.
            served = await self._served(model.upstream)
            return min(filter(None, (served, model.context_window)), default=_OLLAMA_WINDOW)
        if not (model.profile and model.profile.learn_context_window):
            return model.context_window
        stated, until = self._stated.get((current_account(), model.upstream), (0, 0))
        if until > time.monotonic():
            return stated
        return await self._served(model.upstream) or model.context_window or FALLBACK_WINDOW

    def learn(self, model: Model, failure: ProviderFailure) -> None:
        if (stated := _STATED.search(failure.message)) and int(stated[1]):
            now = time.monotonic()
            self._stated = {key: kept for key, kept in self._stated.items() if kept[1] > now}
            self._stated[current_account(), model.upstream] = int(stated[1]), now + _RELEARN_SECONDS

    async def _served(self, upstream: str) -> int:
        """Zero if the server does not say."""
        window, relearn = self._asked.get(upstream, (0, 0))
        if relearn <= time.monotonic():
            # A server that cannot say now is asked again at the next attempt.
            with suppress(aiohttp.ClientError, OSError, ValueError, LookupError, ProviderFailure):
                window = await self._ask(upstream)
                self._asked[upstream] = (window, time.monotonic() + _RELEARN_SECONDS)
        return window

    async def _ask(self, upstream: str) -> int:
        base = self._config.base_url.rstrip("/")
        root = base.removesuffix("/v1")
        if self._is_ollama:
            # It lists only models that are loaded, and a request without a prompt loads one.
            if not (window := _window_in(await self._request(f"{root}/api/ps"), upstream)):
                await self._request(f"{root}/api/generate", {"model": upstream})
                window = _window_in(await self._request(f"{root}/api/ps"), upstream)
            return window
        # Where llama.cpp, then vLLM and OpenRouter, then Ollama report it.
        for url in (f"{root}/props", f"{base}/models", f"{root}/api/ps"):
            if window := _window_in(await self._request(url), upstream):
                return window
        return 0

    async def _request(self, url: str, body: object = None) -> Any:
        async with (
            asyncio.timeout(_LOAD_SECONDS if body else _ASK_SECONDS),
            self._http.request(
                "POST" if body else "GET",
                url,
                json=body,
                headers=headers_for(self._config, self._keys.pick("")),
                params=self._config.query,
                allow_redirects=False,
            ) as response,
        ):
            is_json = response.status == 200 and response.content_type == "application/json"
            return await response.json() if is_json else {}


def _window_in(said: Any, upstream: str) -> int:
    if "default_generation_settings" in said:
        return int(said["default_generation_settings"]["n_ctx"])
    names = (upstream.lower(), f"{upstream.lower()}:latest")
    for listed in (said.get("data") or said.get("models") or ()) if said else ():
        window = listed.get("max_model_len") or listed.get("context_length")
        if window and any(str(listed.get(key)).lower() in names for key in ("id", "name")):
            return int(window)
    return 0
