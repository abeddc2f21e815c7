"""`turngate doctor`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.service import RPCError

from ..artifacts.bucket import Bucket
from ..contracts.config import Config, load_config
from ..contracts.errors import Outage, SetupError, StorageUnavailable
from ..contracts.money import dollars
from ..contracts.settings import Settings
from ..contracts.text import one_line
from ..db.database import open_database
from ..db.notifications import EVENTS
from ..dispatch import connection
from ..process.runtime import Runtime, load_runtime
from ..providers.http import http_client
from ..service.access import admin_keys
from ..tools.mcp_connection import Connection
from ..tools.sandbox import checking
from ..tools.tool import Unreachable
from . import secret_keys
from .model_trials import Trial

# How a proxy says that it could not reach the host.
_PROXY_FAILURES = (502, 504)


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
    admin_keys(settings)
    return "it is set"


async def _provider(http: aiohttp.ClientSession, name: str, base_url: str) -> str:
    """Through the workers' own client, and so through their proxy."""
    host = urlsplit(base_url).netloc.rpartition("@")[2]
    try:
        async with asyncio.timeout(10), http.head(base_url, allow_redirects=False) as response:
            status = response.status
    except (aiohttp.ClientError, OSError) as error:
        problem = type(error).__name__
    else:
        if status not in _PROXY_FAILURES:
            return f"{host} takes connections"
        problem = f"status {status}"
    fix = f"check providers.{name}.base_url and the proxy variables"
    raise SetupError(f"cannot connect to {host} ({problem}); {fix}")


async def _mcp(name: str, config: Config) -> str:
    if whose := config.mcp[name].credential:
        return f"it is not tried, because it needs each {whose}'s credential"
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


def _model_names(runtime: Runtime) -> list[str]:
    config = runtime.config
    names = [*config.models, config.default_model, config.title_model]
    return list(dict.fromkeys(filter(None, names)))


async def _no_models() -> str:
    raise SetupError("none is configured; set `default_model`, or add a [models] table")


async def diagnose(
    settings: Settings, path: Path | None, with_models: bool, report: Callable[[str], None]
) -> bool:
    """Reports a line for each check as it ends, and returns whether all have passed."""
    checks: list[tuple[str, Callable[[], Awaitable[str]]]] = []
    trials: list[Trial] = []
    stack = AsyncExitStack()

    async def configuration() -> str:
        config, http = load_config(path), await stack.enter_async_context(http_client())
        runtime = load_runtime(config, http, bwrap=settings.bwrap)
        await stack.enter_async_context(aclosing(runtime))
        checks.extend(
            (f"provider {name}", partial(_provider, http, name, provider.base_url))
            for name, provider in config.providers.items()
        )
        checks.extend((f"MCP server {name}", partial(_mcp, name, config)) for name in config.mcp)
        for name, backend in runtime.sandboxes.items():
            checks.append((f"sandbox {name}", partial(checking.check, name, backend)))
        for name in _model_names(runtime) if with_models else ():
            trials.append(Trial(runtime, name))
            checks.append((f"model {name}", trials[-1].run))
        if with_models and not trials:
            checks.append(("models", _no_models))
        return f"{len(config.models)} models; its keys, tools, hooks and sinks load"

    async def postgres() -> str:
        found = await _postgres(settings)
        checks.append(("secret keys", partial(secret_keys.check, settings)))
        return found

    checks += [("configuration", configuration), ("admin key", partial(_admin_key, settings))]
    checks += [
        ("Postgres", postgres),
        ("Temporal", partial(_temporal, settings)),
        ("S3", partial(_s3, settings)),
    ]
    is_well = True
    async with stack:
        for name, check in checks:
            try:
                report(f"ok    {name}: {await check()}")
            except (SetupError, RPCError, Outage) as error:
                report(f"FAIL  {name}: {error}")
                is_well = False
    if trials:
        report(
            f"The model calls cost {dollars(sum(trial.cost_micros for trial in trials))} in all."
        )
    return is_well
