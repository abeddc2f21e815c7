"""Jobs whose calls have ended before they did, and that a worker has yet to cancel."""

from datetime import timedelta
from typing import NamedTuple

from ...contracts.progress import StartedJob
from ...contracts.tool_context import ToolContext
from .. import statements
from ..formats import Json
from ..pool import Reader
from ..schema import job_cancels
from ..statements import Write

_CONTEXT, _JOB = Json[ToolContext](ToolContext), Json[StartedJob](StartedJob)


class JobCancel(NamedTuple):
    context: ToolContext
    job: StartedJob
    # With this one.
    tries: int


def add(context: ToolContext, job: StartedJob) -> Write:
    return statements.insert_if_missing(
        job_cancels,
        call_id=context.idempotency_key,
        context=_CONTEXT.dump(context),
        job=_JOB.dump(job),
    )


async def take_due(reader: Reader, lease: timedelta) -> list[JobCancel]:
    rows = await reader.fetch(
        """UPDATE job_cancels SET due_time = now() + $1, tries = tries + 1 WHERE call_id = ANY(ARRAY(
               SELECT call_id FROM job_cancels WHERE due_time <= now()
               ORDER BY due_time LIMIT 100 FOR UPDATE SKIP LOCKED))
           RETURNING context, job, tries""",
        lease,
    )
    return [
        JobCancel(_CONTEXT.load(context), _JOB.load(job), tries) for context, job, tries in rows
    ]


async def put_back(reader: Reader, call_id: str, delay: timedelta) -> None:
    await reader.execute(
        "UPDATE job_cancels SET due_time = now() + $2 WHERE call_id = $1", call_id, delay
    )


async def delete(reader: Reader, call_id: str) -> None:
    await reader.execute("DELETE FROM job_cancels WHERE call_id = $1", call_id)


_OF_USER = "(context->>'account_id', context->>'user') = ($1, $2)"


async def has_tries_to_come(reader: Reader, account_id: str, user: str, tries: int) -> bool:
    """Whether a job of the user's is not cancelled, and has not yet had this many whole tries."""
    query = f"SELECT true FROM job_cancels WHERE {_OF_USER} AND tries <= $3 LIMIT 1"
    return bool(await reader.fetchval(query, account_id, user, tries))


async def delete_of_user(reader: Reader, account_id: str, user: str) -> None:
    await reader.execute(f"DELETE FROM job_cancels WHERE {_OF_USER}", account_id, user)
