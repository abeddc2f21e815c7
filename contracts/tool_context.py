"""What an operator's tool is told about the call that it serves."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ToolContext:
    """A Python tool gets this in a parameter of this type, and an MCP server in `_meta`."""

    # The same whenever this call is run, and different for every other call.
    idempotency_key: str
    account_id: str
    session_id: str
    turn_id: str
    workspace: str
    user: str
