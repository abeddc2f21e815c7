"""An event of a feed as a sink receives it: a CloudEvent, signed as a standard webhook."""

from cloudevents.core.bindings.http import to_structured_event
from cloudevents.core.v1.event import CloudEvent
from google.protobuf.json_format import MessageToDict
from standardwebhooks import Webhook

from ..contracts.config import SinkConfig
from ..contracts.errors import SetupError
from ..contracts.settings import secret_from
from ..db.queries.feed import FeedEvent


def signers_of(name: str, sink: SinkConfig) -> list[Webhook]:
    if sink.bearer_token_env:
        secret_from(sink.bearer_token_env, f"sinks.{name}")
    signers = []
    for variable in sink.secret_env:
        secret = secret_from(variable, f"sinks.{name}")
        try:
            signers.append(Webhook(secret))
        except Exception:
            raise SetupError(f"sinks.{name}: {variable} must be `whsec_` and base64") from None
    return signers


def cloud_event(event: FeedEvent) -> tuple[dict[str, str], bytes]:
    data = event.data
    if not isinstance(data, dict):
        data = MessageToDict(
            data, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
    attributes = {
        "specversion": "1.0",
        "id": event.id,
        "source": "turngate",
        "type": f"turngate.{event.kind}",
        "subject": event.account_id,
        "time": event.time,
        "datacontenttype": "application/json",
    }
    message = to_structured_event(CloudEvent(attributes, data))
    return dict(message.headers), message.body
