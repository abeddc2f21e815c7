"""Erasing a user, a batch at a time. Any batch can be cut off or repeated.

First their schedules go, and every session of theirs is hidden, which stops its turns, and purged. Only
then are their notes and credentials deleted, so that no turn writes another. The erasure is done once the
last row and object have gone.
"""

from contextlib import suppress
from datetime import timedelta
from functools import partial

import structlog

from ..artifacts import store
from ..artifacts.bucket import Bucket
from ..contracts.errors import NotFound, StorageUnavailable
from ..db.queries import erasures, job_cancels, retention
from ..db.queries.erasures import Erasure
from .drafts import SessionDraft
from .sessions import hide
from .writer import Writer

log = structlog.get_logger()
SESSIONS_PER_BATCH = 20
# How long to wait for what is not the erasure's to hurry: a workflow's end, an upload, or S3.
_REST = timedelta(seconds=1)
_JOB_CANCEL_TRIES = 3


def _take_on(session: SessionDraft, erasure: Erasure) -> None:
    hide(session)
    session.draft.write(*erasures.take_on(erasure, session.id))


async def run_batch(writer: Writer, bucket: Bucket, erasure: Erasure) -> None:
    """Afterwards the erasure is done, or due again."""
    pool = writer.database.pool
    has_more = not erasure.is_hidden and await _hide_some(writer, erasure)
    if not has_more:
        has_more = await _finish_some(writer, bucket, erasure)
    if not await erasures.end_if_done(pool, erasure):
        await erasures.put_back(pool, erasure, timedelta(0) if has_more else _REST)


async def _hide_some(writer: Writer, erasure: Erasure) -> bool:
    """Returns whether sessions are left. One may have been forked until the moment that it was hidden."""
    database = writer.database
    await retention.delete_schedules(database, erasure.account_id, erasure.user)
    for session_id in await erasures.sessions_of(database.pool, erasure, SESSIONS_PER_BATCH):
        with suppress(NotFound):
            await writer.change_session(session_id, partial(_take_on, erasure=erasure))
        await retention.purge(database, session_id)
    if await erasures.sessions_of(database.pool, erasure, 1):
        return True
    # Cancelling a job may take the user's credential.
    who = (erasure.account_id, erasure.user)
    if await job_cancels.has_tries_to_come(database.pool, *who, _JOB_CANCEL_TRIES):
        return False
    await job_cancels.delete_of_user(database.pool, *who)
    await retention.delete_belongings(database, erasure.account_id, erasure.user)
    await erasures.mark_hidden(database.pool, erasure)
    return False


async def _finish_some(writer: Writer, bucket: Bucket, erasure: Erasure) -> bool:
    """Returns whether it got any further."""
    database, swept = writer.database, 0
    for session_id in await erasures.with_rows_left(database.pool, erasure, SESSIONS_PER_BATCH):
        await retention.purge(database, session_id)
    try:
        swept = await store.sweep(database, bucket)
    except StorageUnavailable as error:
        log.warning("an erasure waits for the bucket", error=str(error))
    return bool(swept + await erasures.forget_gone(database.pool, erasure, retention.BATCH))


async def run_due(writer: Writer, bucket: Bucket) -> None:
    """The erasures take turns, so that a large one holds up no other."""
    while erasure := await erasures.take_due(writer.database.pool):
        await run_batch(writer, bucket, erasure)
