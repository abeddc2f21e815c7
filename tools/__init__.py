"""MCP, Python and built-in tools, and hooks. The names here are for operators' own tools."""

from ..contracts.history import File, Image
from .context import CredentialRefused, ToolContext, ToolError
from .file_streams import FileStream
from .jobs import Job

__all__ = ["CredentialRefused", "File", "FileStream", "Image", "Job", "ToolContext", "ToolError"]
