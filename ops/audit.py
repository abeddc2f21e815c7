"""`turngate audit`. It changes nothing, and can run against a live deployment."""

import asyncio
from collections.abc import AsyncIterator

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from ..artifacts.bucket import Bucket, key_of
from ..contracts.errors import SetupError, StorageUnavailable
from ..contracts.settings import Settings
from ..contracts.temporal import workflow_id
from ..db.database import Database, open_database
from ..db.queries import artifacts
from ..dispatch import connection
from .stored_data import Breach, active_turns, breaches

# A turn that has just been accepted has no workflow yet, and the reconciler needs this at most.
_GRACE_SECONDS = 30


async def find_breaches(settings: Settings, grace_seconds: int = _GRACE_SECONDS) -> list[Breach]:
    async with open_database(settings) as database:
        found = [breach async for breach in breaches(database)]
        found += await _without_workflow(
            database, await connection.connect(settings), grace_seconds
        )
        return found + [breach async for breach in _without_object(database, Bucket(settings))]


async def _has_workflow(temporal: Client, turn_id: str) -> bool:
    try:
        described = await temporal.get_workflow_handle(workflow_id(turn_id)).describe()
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise SetupError(f"Temporal did not answer: {error.message}") from None
        return False
    return described.status is WorkflowExecutionStatus.RUNNING


async def _without_workflow(
    database: Database, temporal: Client, grace_seconds: int
) -> list[Breach]:
    suspects = await active_turns(database.pool)
    for seconds_left in range(grace_seconds, -1, -1):
        suspects = [turn_id for turn_id in suspects if not await _has_workflow(temporal, turn_id)]
        suspects = await active_turns(database.pool, among=suspects)
        if not suspects or not seconds_left:
            break
        await asyncio.sleep(1)
    return [
        Breach("workflow", turn_id, "it is active, with no open workflow") for turn_id in suspects
    ]


async def _without_object(database: Database, bucket: Bucket) -> AsyncIterator[Breach]:
    after = ""
    while page := await artifacts.ready_objects(database.pool, after):
        try:
            present = await asyncio.gather(*(bucket.exists(key_of(*ids)) for ids in page))
        except StorageUnavailable as error:
            raise SetupError(f"S3 did not answer: {error}") from None
        for (account_id, after), exists in zip(page, present, strict=True):
            # It may have been swept since the page was read.
            artifact = (
                None if exists else await artifacts.find_artifact(database.pool, account_id, after)
            )
            if artifact and not artifact.unavailable_reason:
                yield Breach("artifact", after, "it is ready, with no object")
