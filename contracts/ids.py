"""Identifiers."""

import secrets
from datetime import UTC, datetime


def id_at(prefix: str, time: datetime, noise: bytes) -> str:
    """Ids sort by time, which keeps their indexes compact, and fit any provider's tool call id."""
    return f"{prefix}_{int(time.timestamp() * 1000):012x}{noise.hex()}"


def new_id(prefix: str) -> str:
    return id_at(prefix, datetime.now(UTC), secrets.token_bytes(8))
