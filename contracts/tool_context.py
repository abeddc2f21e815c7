"""What a tool is told about the call that it serves."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ToolContext:
    """A Python tool gets this in a parameter of this type, and an MCP server its ids in `_meta`."""

    # The same whenever this call is run, and different for every other call.
    idempotency_key: str
    account_id: str
    session_id: str
    turn_id: str
    workspace: str
    user: str
    # Someone other than that user has spoken in the turn, and may be behind this call.
    has_other_user: bool = False
    # The secret or the access token, for an operator's tool that is configured with `credential`.
    credential: str | None = field(default=None, repr=False)
