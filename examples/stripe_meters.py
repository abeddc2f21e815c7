"""Forward charges for models and for tools from the billing feed to Stripe.

    pip install stripe
    STRIPE_API_KEY=... TURNGATE_ADMIN_KEY=... python examples/stripe_meters.py stripe.cursor

Account ids must be Stripe customer ids, and the meter must sum `value` for the event name below.
To show tools on a line of their own, give them a second meter, and set STRIPE_TOOL_EVENT_NAME.
Stripe drops a repeated `identifier` for 24 hours, so restart within a day of a crash, and it
refuses events that are more than 35 days old.
"""

import os
import sys
from pathlib import Path

import stripe

from turngate.client import Client

EVENT_NAME = "turngate_micros"
TOOL_EVENT_NAME = os.environ.get("STRIPE_TOOL_EVENT_NAME", EVENT_NAME)


def send(meters: stripe.StripeClient, event) -> None:
    payload = {
        "stripe_customer_id": event.account_id,
        "value": str(event.usage_recorded.charged_micros),
    }
    try:
        meters.v1.billing.meter_events.create(
            {
                "event_name": TOOL_EVENT_NAME if event.usage_recorded.tool else EVENT_NAME,
                "identifier": event.id,
                "timestamp": event.time.seconds,
                "payload": payload,
            }
        )
    except stripe.InvalidRequestError as error:
        # After a crash, the page that was being sent is sent again.
        if "already exists" not in str(error):
            raise


def forward(turngate: Client, meters: stripe.StripeClient, cursor_file: Path) -> None:
    for page in turngate.watch_billing(cursor_file.read_text() if cursor_file.exists() else ""):
        for event in page.events:
            if event.usage_recorded.charged_micros:
                send(meters, event)
        draft = cursor_file.with_suffix(".new")
        draft.write_text(page.next_cursor)
        draft.replace(cursor_file)


if __name__ == "__main__":
    base = os.environ.get("STRIPE_API_BASE", "https://api.stripe.com")
    with Client(api_key=os.environ["TURNGATE_ADMIN_KEY"]) as client:
        stripe_client = stripe.StripeClient(
            os.environ["STRIPE_API_KEY"], base_addresses={"api": base}, max_network_retries=5
        )
        forward(client, stripe_client, Path(sys.argv[1]))
