"""One request to a token endpoint, for a new access token (RFC 6749, section 6)."""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import quote_plus

import aiohttp

from ..contracts import limits
from ..contracts.config import DAY, ToolSource
from ..contracts.settings import secret_from
from .sealing import Contents

# What may go into a header.
TOKEN = re.compile(rf"[ -~]{{1,{limits.SECRET_BYTES}}}")
_ANSWER_BYTES = 256 * limits.KIB
# These say nothing against the token.
_PASSING = ("temporarily_unavailable", "server_error", "slow_down")
_OF_THE_REQUEST = ("invalid_request", "invalid_target", "unsupported_grant_type")
_OF_THE_CLIENT = ("invalid_client", "unauthorized_client")


class RefreshFailed(Exception):
    """The same token may work later. The message quotes nothing that a server wrote freely."""


class Revoked(Exception):
    """The token will never work again."""


@dataclass(frozen=True, slots=True)
class Refreshed:
    contents: Contents
    expires_in: timedelta | None


async def read_json(answer: aiohttp.ClientResponse) -> dict[str, Any]:
    """Empty if the body is anything but a small JSON object."""
    try:
        await answer.content.readexactly(_ANSWER_BYTES)
    except asyncio.IncompleteReadError as whole:
        with suppress(ValueError, RecursionError):
            if isinstance(said := json.loads(whole.partial), dict):
                return said
    return {}


async def refresh(
    http: aiohttp.ClientSession, token_url: str, resource: str, source: ToolSource, old: Contents
) -> Refreshed:
    client_id, client_secret = old.client_id or source.client_id or "", old.client_secret
    is_operators = client_id == source.client_id and not client_secret
    if is_operators and source.client_secret_env:
        client_secret = secret_from(source.client_secret_env, "client_secret_env")
    form = {"grant_type": "refresh_token", "refresh_token": old.refresh_token}
    form |= {
        name: value for name, value in (("client_id", client_id), ("resource", resource)) if value
    }
    headers = {"accept": "application/json"}
    if client_secret:
        login = (quote_plus(client_id), quote_plus(client_secret))
        headers["authorization"] = aiohttp.encode_basic_auth(*login)
    async with http.post(token_url, data=form, headers=headers, allow_redirects=False) as answer:
        status, said = answer.status, await read_json(answer)
    if (
        status == 200
        and isinstance(token := said.get("access_token"), str)
        and TOKEN.fullmatch(token)
    ):
        rotated = said.get("refresh_token")
        kept = rotated if isinstance(rotated, str) and rotated else old.refresh_token
        return Refreshed(replace(old, value=token, refresh_token=kept), _lifetime(said))
    # A mistake of the operator's must not make every user connect again.
    not_the_tokens = (*_PASSING, *_OF_THE_REQUEST, *(_OF_THE_CLIENT if is_operators else ()))
    if (error := said.get("error")) in not_the_tokens:
        raise RefreshFailed(f"the token endpoint answered {error}")
    # GitHub and Slack send their errors with the status 200.
    if error and status in (200, 400, 401, 403):
        raise Revoked
    raise RefreshFailed(f"the token endpoint answered HTTP {status}, without a token")


def _lifetime(said: dict[str, Any]) -> timedelta | None:
    with suppress(KeyError, TypeError, ValueError):
        if 0 < (seconds := float(said["expires_in"])) < 3650 * DAY:
            return timedelta(seconds=seconds)
    return None
