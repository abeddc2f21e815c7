"""Connecting to Temporal, and registering what Turngate needs there."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.failure.v1 import Failure
from temporalio.api.operatorservice.v1 import (
    AddSearchAttributesRequest,
    ListSearchAttributesRequest,
)
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
)
from temporalio.contrib.opentelemetry import TracingInterceptor
from temporalio.converter import DataConverter, DefaultFailureConverter, PayloadConverter
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from ..contracts.errors import SetupError
from ..contracts.settings import Settings
from ..contracts.temporal import SEARCH_ATTRIBUTES, SWEEP_WORKFLOW

NOT_OFFERED = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNIMPLEMENTED)
_SWEEP_MINUTES = 10
_CACHE_SECONDS = 60


class _WithoutStackTraces(DefaultFailureConverter):
    """In the UI a stack trace would bury the failure's code. Workers log the ones that matter."""

    def to_failure(
        self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure
    ) -> None:
        super().to_failure(exception, payload_converter, failure)
        failure.ClearField("stack_trace")


@cache
def _runtime() -> Runtime:
    """Temporal can end a frozen worker's polls only once that worker has sent it a heartbeat."""
    return Runtime(telemetry=TelemetryConfig(), worker_heartbeat_interval=timedelta(seconds=1))


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None


async def connect(settings: Settings, *, lazy: bool = False) -> Client:
    """A lazy client connects on first use, so that an API can start while Temporal is away."""
    address = settings.require("temporal_address")
    files = (settings.temporal_ca_file, settings.temporal_cert_file, settings.temporal_key_file)
    ca, certificate, key = map(_read, files)
    tls = TLSConfig(server_root_ca_cert=ca, client_cert=certificate, client_private_key=key)
    api_key = settings.temporal_api_key
    try:
        return await Client.connect(
            address,
            namespace=settings.temporal_namespace,
            api_key=api_key.get_secret_value() if api_key else None,
            tls=tls if settings.temporal_tls or api_key or any(files) else False,
            interceptors=[TracingInterceptor()] if settings.otlp_endpoint else [],
            data_converter=DataConverter(failure_converter_class=_WithoutStackTraces),
            lazy=lazy,
            runtime=_runtime(),
        )
    except (RuntimeError, ValueError):
        raise SetupError(
            f"cannot reach Temporal at {address}; check TURNGATE_TEMPORAL_ADDRESS and its TLS settings"
        ) from None


async def ping(client: Client) -> None:
    await asyncio.wait_for(client.service_client.check_health(retry=False), 3)


async def missing_attributes(client: Client) -> list[str]:
    """Found by using them in a query, which needs no operator rights."""
    missing = []
    for key in SEARCH_ATTRIBUTES:
        try:
            await client.count_workflows(f"{key.name} = 'none'")
        except RPCError as error:
            if error.status is RPCStatusCode.NOT_FOUND:
                raise SetupError(f"Temporal has no namespace {client.namespace!r}") from None
            if error.status is not RPCStatusCode.INVALID_ARGUMENT:
                raise SetupError(f"Temporal refused a query: {error.message}") from None
            missing.append(key.name)
    return missing


def sweep_schedule_id(task_queue: str) -> str:
    return f"{task_queue}-sweep"


async def register(client: Client, task_queue: str) -> None:
    """Add the search attributes and the sweep's schedule, or say exactly what an admin must."""
    commands = []
    if missing := await missing_attributes(client):
        try:
            await _add_attributes(client, missing)
        except RPCError as error:
            if error.status not in NOT_OFFERED:
                raise SetupError(
                    f"Temporal refused the search attributes: {error.message}"
                ) from None
            names = " ".join(f"--name {name} --type Keyword" for name in missing)
            commands.append(f"temporal operator search-attribute create {names}")
    name = sweep_schedule_id(task_queue)
    action = ScheduleActionStartWorkflow(SWEEP_WORKFLOW, id=name, task_queue=task_queue)
    every = ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(minutes=_SWEEP_MINUTES))])
    try:
        with suppress(ScheduleAlreadyRunningError):
            await client.create_schedule(name, Schedule(action, every))
    except RPCError as error:
        if error.status not in NOT_OFFERED:
            raise SetupError(f"Temporal refused the sweep's schedule: {error.message}") from None
        commands.append(
            f"temporal schedule create --schedule-id {name} --interval {_SWEEP_MINUTES}m "
            f"--type {SWEEP_WORKFLOW} --workflow-id {name} --task-queue {task_queue}"
        )
    if commands:
        todo = " && ".join(f"{command} --namespace {client.namespace}" for command in commands)
        raise SetupError(f"the schema is ready, but a Temporal admin must run: {todo}")


async def _add_attributes(client: Client, names: list[str]) -> None:
    operator, namespace = client.operator_service, client.namespace
    listed = await operator.list_search_attributes(ListSearchAttributesRequest(namespace=namespace))
    new = [name for name in names if name not in listed.custom_attributes]
    if new:
        types = dict.fromkeys(new, IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD)
        request = AddSearchAttributesRequest(namespace=namespace, search_attributes=types)
        await operator.add_search_attributes(request)
    # The server caches its namespaces, and a worker that started now would not find them.
    for _ in range(_CACHE_SECONDS):
        if not await missing_attributes(client):
            return
        await asyncio.sleep(1)
