"""A support agent whose refunds need a person's approval.

turngate dev --config examples/support_agent/turngate.toml
python examples/support_agent/agent.py "My kettle, order A-1001, arrived broken."
"""

import sys

from turngate.client import Client

with Client() as client:
    session = client.create_session(
        instructions="You help a shop's customers. Look an order up before you refund it.",
        tools=["find_order", "refund"],
        on_approval=lambda action: input(f"Refund {action.call.arguments_json}? [y/N] ") == "y",
    )
    print(session.run(sys.argv[1], user="customer-17").output)
