"""Idempotency keys."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..contracts.errors import AlreadyExists
from .database import Database, Reader
from .transaction import Transaction, transaction

Result = dict[str, Any]


@dataclass(frozen=True, slots=True)
class RequestKey:
    account_id: str
    rpc: str
    # Empty if the caller gave none: then every request is a new one.
    request_id: str
    digest: bytes


class _Duplicate(Exception):
    pass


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


async def once(
    database: Database, key: RequestKey, work: Callable[[Transaction], Awaitable[Result]]
) -> Result:
    """Run `work` in a transaction, unless this request has been served: then give that result.

    A repeat is found out by its failure, at the key's index if not before, and rolled back. So a
    first request pays for no look-up.
    """
    try:
        async with transaction(database) as tx:
            result = await work(tx)
            if key.request_id and not await tx.connection.fetchval(
                """INSERT INTO requests VALUES ($1, $2, $3, $4, $5, $6)
                   ON CONFLICT DO NOTHING RETURNING true""",
                *(key.account_id, key.rpc, key.request_id, key.digest),
                *(json.dumps(result), result.get("session_id")),
            ):
                raise _Duplicate
    except Exception:
        if (earlier := await recall(database.pool, key)) is None:
            raise
        return earlier
    return result
