"""What the commands that call the API share."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..client import AsyncClient, TurngateError
from ..contracts.errors import SetupError

T = TypeVar("T")


def with_client(work: Callable[[AsyncClient], Awaitable[T]], *key_variables: str) -> T:
    """Run `work` with the first of these keys that is set."""
    key = next(filter(None, map(os.environ.get, key_variables)), None)
    if not key:
        raise SetupError(
            f"{' or '.join(key_variables)} is not set; `turngate dev` writes it to its `env` file"
        )

    async def connected() -> T:
        # A wrong address is reported at once. Commands that follow a turn become more patient.
        async with AsyncClient(api_key=key, retry_seconds=0) as client:
            return await work(client)

    try:
        return asyncio.run(connected())
    except (TurngateError, FileNotFoundError) as error:
        raise SetupError(str(error)) from None
