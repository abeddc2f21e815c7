"""The Python client. `pb` has every message of the API."""

from ..contracts import pb
from ..contracts.history import File, Image
from .aio import AsyncClient, AsyncRun, AsyncSession
from .connection import TurngateError
from .handlers import idempotent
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
    "TurnFailed",
    "TurngateError",
    "Update",
    "idempotent",
    "pb",
]
