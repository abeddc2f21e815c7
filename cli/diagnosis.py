"""`turngate doctor`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.service import RPCError

from ..activities.runtime import Runtimes
from ..api.server import admin_key
from ..artifacts.bucket import Bucket, StorageUnavailable
from ..contracts.config import Config, load_config
from ..contracts.errors import SetupError
from ..contracts.settings import Settings, load_settings
from ..contracts.text import one_line
from ..db.database import open_database
from ..db.notifications import EVENTS
from ..providers.catalog import Catalog
from ..tools.mcp_connection import Connection
from ..tools.tool import Unreachable
from ..wakes import connection


async def _postgres(settings: Settings) -> str:
    async with open_database(settings) as database:
        heard = asyncio.Event()
        database.notifications.listen(EVENTS)
        with database.notifications.subscribe("doctor", heard.set):
            # The first call comes when the listener has connected, and the second from Postgres.
            for _ in range(2):
                try:
                    await asyncio.wait_for(heard.wait(), 3)
                except TimeoutError:
                    raise SetupError(
                        "notifications do not arrive; set TURNGATE_DATABASE_DIRECT_URL past the pooler"
                    ) from None
                heard.clear()
                database.notifications.send(EVENTS, "doctor")
    return "the schema is current, and notifications arrive"


async def _temporal(settings: Settings) -> str:
    client, queue = await connection.connect(settings), settings.temporal_task_queue
    if missing := await connection.missing_attributes(client):
        raise SetupError(f"it lacks {', '.join(missing)}; run `turngate migrate`")
    try:
        await client.get_schedule_handle(connection.sweep_schedule_id(queue)).describe()
    except RPCError:
        raise SetupError("the sweep's schedule is missing; run `turngate migrate`") from None
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    if not (pollers := (await client.workflow_service.describe_task_queue(request)).pollers):
        raise SetupError(f"no worker polls the task queue {queue!r}; start `turngate worker`")
    return f"{len(pollers)} workers have polled {queue!r} lately"


async def _s3(settings: Settings) -> str:
    try:
        await Bucket(settings).check()
    except StorageUnavailable as error:
        fix = "create it, or check the TURNGATE_S3_* variables"
        raise SetupError(
            f"cannot use bucket {settings.s3_bucket!r} ({one_line(str(error), 200)}); {fix}"
        ) from None
    return f"bucket {settings.s3_bucket!r} is there"


async def _admin_key(settings: Settings) -> str:
    admin_key(settings)
    return "it is set"


async def _provider(name: str, base_url: str) -> str:
    url = urlsplit(base_url)
    port = url.port or (443 if url.scheme == "https" else 80)
    try:
        _, writer = await asyncio.wait_for(
            asyncio.open_connection(url.hostname, port, ssl=url.scheme == "https"), 5
        )
    except OSError as error:
        raise SetupError(
            f"cannot connect to {url.hostname}:{port} ({type(error).__name__}); "
            f"check providers.{name}.base_url"
        ) from None
    writer.close()
    return f"{url.hostname}:{port} takes connections"


async def _mcp(name: str, config: Config) -> str:
    server = Connection(name, config.mcp[name], "doctor", str(config.folder))
    try:
        return f"it lists {len(await server.list_tools())} tools"
    except Unreachable as error:
        raise SetupError(
            f"it is unavailable ({error}); check the command or URL of mcp.{name}"
        ) from None
    finally:
        server.close()
        await asyncio.gather(server.task, return_exceptions=True)


async def _diagnose(settings: Settings, path: Path | None) -> bool:
    checks: list[tuple[str, Callable[[], Awaitable[str]]]] = []

    async def configuration() -> str:
        config = load_config(path)
        async with aclosing(Runtimes()) as runtimes:
            runtimes.prepare(config, Catalog(config))
        checks.extend(
            (f"provider {n}", partial(_provider, n, p.base_url))
            for n, p in config.providers.items()
        )
        checks.extend((f"MCP server {name}", partial(_mcp, name, config)) for name in config.mcp)
        return f"{len(config.models)} models; its keys, tools, hooks and sinks load"

    checks += [("configuration", configuration), ("admin key", partial(_admin_key, settings))]
    checks += [
        (n, partial(check, settings))
        for n, check in (("Postgres", _postgres), ("Temporal", _temporal), ("S3", _s3))
    ]
    is_well = True
    for name, check in checks:
        try:
            print(f"ok    {name}: {await check()}", flush=True)
        except (SetupError, RPCError) as error:
            print(f"FAIL  {name}: {error}", flush=True)
            is_well = False
    return is_well


def doctor(path: Path | None) -> int:
    settings = load_settings()
    return int(not asyncio.run(_diagnose(settings, path or settings.config)))
