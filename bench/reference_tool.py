"""The reference turn's tool."""


async def lookup(key: str) -> str:
    """Look a key up."""
    return "value"
