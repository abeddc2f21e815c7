"""What an operator's tool is told, and how it reports an error."""

from ..contracts.tool_context import ToolContext

__all__ = ["ToolContext", "ToolError"]


class ToolError(Exception):
    """An error result, whose message the model gets as it is."""
