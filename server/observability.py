"""Logs, traces, metrics and the operations endpoint of a server process."""

import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import requests
import structlog
from aiohttp import web
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import generate_latest
from structlog.typing import EventDict, Processor

from ..contracts.errors import SetupError
from ..contracts.proxies import proxy_for, proxy_variables
from ..contracts.settings import Settings
from ..isolation.secrecy import hide_in_log

# For each dependency, what is wrong with it, or "ok".
Readiness = Callable[[], Awaitable[Mapping[str, str]]]


def _add_trace(_logger: object, _method: str, event: EventDict) -> EventDict:
    if (context := trace.get_current_span().get_span_context()).is_valid:
        event["trace_id"] = trace.format_trace_id(context.trace_id)
        event["span_id"] = trace.format_span_id(context.span_id)
    return event


def configure_logging(level: str, *, as_json: bool = True) -> None:
    """Ours and our libraries', to standard error. Tracebacks leave local values out."""
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _add_trace,
        structlog.processors.format_exc_info,
    ]
    plain = structlog.dev.ConsoleRenderer(
        colors=False, exception_formatter=structlog.dev.plain_traceback
    )
    renderer = structlog.processors.JSONRenderer() if as_json else plain
    structlog.configure(
        processors=[*shared, renderer, hide_in_log],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                renderer,
                hide_in_log,
            ],
            foreign_pre_chain=shared,
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)


class _ExportSession(requests.Session):
    """Replaces the proxy that `requests` finds in the environment, and keeps its other settings."""

    def __init__(self, proxy: str | None) -> None:
        super().__init__()
        self._chosen = {"all": proxy} if proxy else {}

    def merge_environment_settings(self, *arguments: Any, **keywords: Any) -> Any:
        return {
            **super().merge_environment_settings(*arguments, **keywords),
            "proxies": self._chosen,
        }


def _session_for(endpoint: str) -> requests.Session | None:
    """None leaves the session to the exporter, which can take one from a credential plugin."""
    return _ExportSession(proxy_for(endpoint)) if proxy_variables() else None


@contextmanager
def exporting(settings: Settings, role: str) -> Iterator[None]:
    """Install the SDK only for what is exported, so that telemetry costs nothing when it is off."""
    resource = Resource.create({"service.name": f"turngate-{role}"})
    readers: list[MetricReader] = [PrometheusMetricReader()] if settings.ops_listen else []
    providers: list[TracerProvider | MeterProvider] = []
    if endpoint := (settings.otlp_endpoint or "").rstrip("/"):
        metric_exporter = OTLPMetricExporter(
            f"{endpoint}/v1/metrics", timeout=3, session=_session_for(endpoint)
        )
        span_exporter = OTLPSpanExporter(
            f"{endpoint}/v1/traces", timeout=3, session=_session_for(endpoint)
        )
        readers.append(PeriodicExportingMetricReader(metric_exporter))
        tracing = TracerProvider(resource=resource, shutdown_on_exit=False)
        tracing.add_span_processor(BatchSpanProcessor(span_exporter))
        trace.set_tracer_provider(tracing)
        providers.append(tracing)
    if readers:
        metering = MeterProvider(readers, resource, shutdown_on_exit=False)
        metrics.set_meter_provider(metering)
        providers.append(metering)
    try:
        yield
    finally:
        for provider in providers:
            provider.shutdown()


@asynccontextmanager
async def operations_endpoint(address: str | None, readiness: Readiness) -> AsyncIterator[None]:
    if not address:
        yield
        return

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        found = await readiness()
        return web.json_response(found, status=200 if set(found.values()) == {"ok"} else 503)

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(), headers={"content-type": "text/plain; version=0.0.4"}
        )

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", scrape)]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        host, _, port = address.rpartition(":")
        try:
            await web.TCPSite(runner, host.strip("[]") or "127.0.0.1", int(port)).start()
        except (OSError, ValueError):
            raise SetupError(f"cannot listen on {address}; check TURNGATE_OPS_LISTEN") from None
        yield
    finally:
        await runner.cleanup()
