"""Identifiers."""

import secrets
import time


def new_id(prefix: str) -> str:
    """Ids sort by time, which keeps their indexes compact, and fit any provider's tool call id."""
    return f"{prefix}_{time.time_ns() // 1_000_000:012x}{secrets.token_hex(8)}"
