"""The benchmarks' tools. The reference turn calls the first."""

import threading


async def lookup(key: str) -> str:
    """Look a key up."""
    return "value"


def blocking(key: str) -> str:
    return key


def hang(number: int) -> str:
    threading.Event().wait()
