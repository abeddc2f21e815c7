"""Every span and metric name. They do nothing until a process installs the OpenTelemetry SDK."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import metrics, propagate, trace
from opentelemetry.context import Context
from opentelemetry.util.types import AttributeValue

_tracer = trace.get_tracer("turngate")
_meter = metrics.get_meter("turngate")

ACCOUNT = "turngate.account"
TURN = "turngate.turn"
GENERATION = "turngate.generation"
PURPOSE = "turngate.purpose"
# OpenTelemetry's GenAI conventions are still moving.
OPERATION = "gen_ai.operation.name"
CONVERSATION = "gen_ai.conversation.id"
PROVIDER = "gen_ai.provider.name"
REQUEST_MODEL = "gen_ai.request.model"
REQUEST_MAX_TOKENS = "gen_ai.request.max_tokens"
RESPONSE_ID = "gen_ai.response.id"
FINISH_REASONS = "gen_ai.response.finish_reasons"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
TOOL_NAME = "gen_ai.tool.name"
TOOL_CALL_ID = "gen_ai.tool.call.id"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"


@contextmanager
def span(
    name: str,
    attributes: Mapping[str, AttributeValue] | None = None,
    parent: Context | None = None,
    kind: trace.SpanKind = trace.SpanKind.INTERNAL,
) -> Iterator[trace.Span]:
    """A span that names an exception's type, but not its message, which may quote content."""
    with _tracer.start_as_current_span(
        name, parent, kind, attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield current
        except Exception as error:
            fail(current, type(error).__name__)
            raise


def fail(failed: trace.Span, kind: str) -> None:
    failed.set_attribute("error.type", str(kind))
    failed.set_status(trace.StatusCode.ERROR)


def describe(attributes: Mapping[str, AttributeValue]) -> None:
    trace.get_current_span().set_attributes(attributes)


def traceparent() -> str:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return carrier.get("traceparent", "")


def trace_of(traceparent: str) -> Context:
    return propagate.extract({"traceparent": traceparent})


def _seconds(name: str, description: str) -> metrics.Histogram:
    bounds = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
    return _meter.create_histogram(
        f"turngate.{name}", "s", description, explicit_bucket_boundaries_advisory=bounds
    )


def _count(name: str, description: str) -> metrics.Counter:
    return _meter.create_counter(f"turngate.{name}", description=description)


rpc_time = _seconds(
    "rpc", "Unary gRPC calls, and HTTP requests until they are accepted, by method and status."
)
queue_time = _seconds("queue", "From a turn's acceptance to its first claim.")
startup_time = _seconds("startup", "An attempt's start, by phase: schedule, claim, load, tools.")
first_token_time = _seconds("first_token", "From a request to its first delta, by provider.")
delta_lag = _seconds("delta_lag", "From a delta's arrival to its commit.")
endings = _count("endings", "Ended turns, by state and reason.")
recoveries = _count("recoveries", "Turns taken over from an attempt that gave no outcome.")
fenced_writes = _count("fenced_writes", "Writes refused because their attempt was superseded.")
conflicts = _count("write_conflicts", "Optimistic commits that had to be repeated under locks.")
refusals = _count("admission_refusals", "Model calls that had to wait, by reason.")
model_calls = _count("model_calls", "Model calls that ended, by provider and result.")
tokens = _count("tokens", "Reported tokens, by provider and meter.")
tool_calls = _count("tool_calls", "Calls of tools, by result.")
job_cancels = _count("job_cancels", "Tries to cancel a job, by result.")
token_refreshes = _count("token_refreshes", "Refreshes of OAuth tokens, by result.")
firings = _count("firings", "Firings of schedules, by outcome.")
compactions = _count("compactions", "Compactions, by trigger and whether they were elided.")
open_holds = _meter.create_gauge("turngate.open_holds", description="Model calls in flight.")
stalled_age = _meter.create_gauge(
    "turngate.oldest_stalled_turn", "s", "Time without progress of turns that should be moving."
)
overdue_work = _meter.create_gauge(
    "turngate.overdue_work", "s", "How long the oldest background work has been due, by kind."
)
sink_lag = _meter.create_gauge("turngate.sink_lag", "s", "Age of a sink's oldest pending event.")
sink_parked = _meter.create_gauge("turngate.sink_parked", description="Events a sink has refused.")
