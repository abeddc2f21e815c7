"""Idempotency keys, with the results of the requests that used them."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from ...contracts.errors import AlreadyExists
from .. import statements
from ..pool import Reader
from ..schema import requests
from ..statements import Write

Result = dict[str, Any]


@dataclass(frozen=True, slots=True)
class RequestKey:
    account_id: str
    rpc: str
    # Empty if the caller gave none: then every request is a new one.
    request_id: str
    digest: bytes


async def recall(reader: Reader, key: RequestKey) -> Result | None:
    if not key.request_id:
        return None
    row = await reader.fetchrow(
        "SELECT digest, result FROM requests WHERE (account_id, rpc, request_id) = ($1, $2, $3)",
        *(key.account_id, key.rpc, key.request_id),
    )
    if row and row["digest"] != key.digest:
        raise AlreadyExists(f"request_id {key.request_id!r} was used for a different {key.rpc}")
    return json.loads(row["result"]) if row else None


def remember(key: RequestKey, result: Result) -> Write:
    session_id = result.get("session_id")
    return statements.insert(
        requests, **asdict(key), result=json.dumps(result), session_id=session_id
    )
