"""Locks on things that have no row to lock."""

from .pool import Reader


async def lock_name(reader: Reader, name: str) -> None:
    """Held until the transaction ends."""
    await reader.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", name)
