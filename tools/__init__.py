"""MCP, Python and built-in tools, and hooks. The names here are for operators' own tools."""

from ..contracts.history import File, Image
from .context import CredentialRefused, ToolContext, ToolError

__all__ = ["CredentialRefused", "File", "Image", "ToolContext", "ToolError"]
