"""A support agent that tracks a parcel with the customer's own login, and asks before it refunds.

turngate dev --config examples/support_agent/turngate.toml
python examples/support_agent/orders.py
python examples/support_agent/agent.py "My kettle, order A-1001, arrived broken."
"""

import sys

from orders import order_status, refund

from turngate.client import Client, caller_tool, idempotent, pb

AGENT = pb.Agent(
    instructions="You help a shop's customers. Look an order and its parcel up before you refund it.",
    tools=[pb.ToolRef(name="track_parcel")],
    caller_tools=[
        caller_tool(idempotent(order_status), timeout_seconds=30),
        caller_tool(refund, policy=pb.TOOL_POLICY_ASK, timeout_seconds=60),
    ],
)


def connect(action: pb.Action) -> bool:
    """A product would show a button here, and put the credential when its sign-in comes back."""
    if token := input(f"{action.prompt}\nType demo-token, or nothing to decline: ").strip():
        client.put_credential(action.credential_name, token, user=action.credential_user)
    return bool(token)


with Client() as client:
    client.put_agent("support", AGENT)
    session = client.create_session(
        agent_name="support",
        on_credential=connect,
        on_approval=lambda action: input(f"Refund {action.call.arguments_json}? [y/N] ") == "y",
    )
    print(session.run(sys.argv[1], user="ada").output)
