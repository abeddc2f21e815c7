"""MCP, Python and built-in tools, and hooks. The names here are for operators' own tools."""

from ..contracts.history import Image
from .context import ToolContext, ToolError

__all__ = ["Image", "ToolContext", "ToolError"]
