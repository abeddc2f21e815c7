"""The Python client. `pb` has every message of the API."""

from ..contracts import pb
from ..contracts.history import File, Image
from ..contracts.tool_context import ToolContext
from .aio import AsyncClient, AsyncRun, AsyncSession
from .connection import TurngateError
from .handlers import caller_tool, idempotent
from .sync import Client, Run, Session
from .updates import TurnFailed, Update

__all__ = [
    "AsyncClient",
    "AsyncRun",
    "AsyncSession",
    "Client",
    "File",
    "Image",
    "Run",
    "Session",
    "ToolContext",
    "TurnFailed",
    "TurngateError",
    "Update",
    "caller_tool",
    "idempotent",
    "pb",
]
