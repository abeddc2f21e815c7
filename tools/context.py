"""What an operator's tool is told, and how it reports an error."""

from ..contracts.tool_context import ToolContext

__all__ = ["CredentialRefused", "ToolContext", "ToolError"]


class ToolError(Exception):
    """An error result, whose message the model gets as it is."""


class CredentialRefused(Exception):
    """The call did nothing, because its credential was not accepted. It runs again with a new one."""
