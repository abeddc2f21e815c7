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
# RFC 6749's errors about the grant, and then GitHub's and Slack's, which come with the status 200.
_OF_THE_TOKEN = ("invalid_grant", "invalid_scope", "bad_refresh_token", "invalid_refresh_token")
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
    is_operators = client_id == (source.client_id or "") and not client_secret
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
    # Neither a server's trouble nor a mistake of the operator's may make every user connect again.
    error = said.get("error")
    if status < 500 and (error in _OF_THE_TOKEN or (error in _OF_THE_CLIENT and not is_operators)):
        raise Revoked
    # Only what looks like a code is repeated, since a description may quote the token.
    code = (
        error
        if isinstance(error, str) and re.fullmatch(r"[a-z]{1,15}(_[a-z]{1,15}){1,3}", error)
        else ""
    )
    raise RefreshFailed(f"the token endpoint answered HTTP {status}, {code or 'without a token'}")


def _lifetime(said: dict[str, Any]) -> timedelta | None:
    with suppress(KeyError, TypeError, ValueError):
        if 0 < (seconds := float(said["expires_in"])) < 3650 * DAY:
            return timedelta(seconds=seconds)
    return None
