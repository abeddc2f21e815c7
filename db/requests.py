"""Idempotency keys."""

import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any

from ..contracts.errors import AlreadyExists
from .database import Database, Reader
from .optimistic import optimistic
from .transaction import NeedsLocks, Transaction, transaction

Result = dict[str, Any]
_REMEMBER = "request AS (INSERT INTO requests SELECT $1, $2, $3, $4, $5, $6 FROM allowed)"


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


async def once(
    database: Database, key: RequestKey, work: Callable[[Transaction], Awaitable[Result]]
) -> Result:
    """Run `work` in a transaction, unless this request has been served: then give that result.

    A repeat is found out by its failure, at the key's index if not before, and rolled back. So a
    first request pays for no look-up.
    """

    async def serve(opened: AbstractAsyncContextManager[Transaction]) -> Result:
        async with opened as tx:
            result = await work(tx)
            if key.request_id:
                await tx.change(
                    _REMEMBER,
                    *(key.account_id, key.rpc, key.request_id, key.digest),
                    *(json.dumps(result), result.get("session_id")),
                )
        return result

    try:
        with suppress(NeedsLocks):
            return await serve(optimistic(database))
        return await serve(transaction(database))
    except Exception:
        if (earlier := await recall(database.pool, key)) is None:
            raise
        return earlier
