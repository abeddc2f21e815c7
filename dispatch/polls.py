"""Ending a silent worker's open polls, each of which would swallow a task for ten seconds."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import structlog
from temporalio.api.workflowservice.v1 import ListWorkersRequest, ShutdownWorkerRequest
from temporalio.client import Client
from temporalio.service import RPCError

log = structlog.get_logger()
_RPC_TIMEOUT = timedelta(seconds=1)


async def _instance_keys(client: Client, worker_id: str) -> list[str]:
    """Temporal's own names for the worker, which it knows from the worker's first heartbeat on."""
    identity = worker_id.replace("\\", "\\\\").replace("'", "\\'")
    query = ListWorkersRequest(namespace=client.namespace, query=f"WorkerIdentity = '{identity}'")
    listed = await client.workflow_service.list_workers(query, timeout=_RPC_TIMEOUT)
    return [worker.worker_instance_key for worker in listed.workers]


async def until_polls_can_be_ended(client: Client, worker_id: str) -> None:
    """About a second after the worker has started, or at once if Temporal lists no workers."""
    with suppress(RPCError, TimeoutError):
        async with asyncio.timeout(2):
            while not await _instance_keys(client, worker_id):
                await asyncio.sleep(0.05)


async def end_polls(client: Client, task_queue: str, worker_id: str) -> None:
    """If Temporal cannot do this, the swallowed tasks time out or are found by the reconciler."""
    try:
        for key in await _instance_keys(client, worker_id):
            shutdown = ShutdownWorkerRequest(
                namespace=client.namespace,
                identity=worker_id,
                reason="it went silent",
                worker_instance_key=key,
                task_queue=task_queue,
            )
            await client.workflow_service.shutdown_worker(shutdown, timeout=_RPC_TIMEOUT)
    except RPCError as error:
        log.warning("a silent worker's polls stay open", worker=worker_id, error=str(error))
