"""What a tool is told about the call that it serves."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ToolContext:
    """A Python tool gets this in a parameter of this type, and an MCP server its ids in `_meta`."""

    idempotency_key: str
    """The same whenever this call is run, and different for every other call."""
    account_id: str
    session_id: str
    turn_id: str
    workspace: str
    user: str
    has_other_user: bool = False
    """Someone other than that user has spoken in the turn, and may be behind this call."""
    credential: str | None = field(default=None, repr=False)
    """The secret or the access token, for an operator's tool that is configured with `credential`."""
