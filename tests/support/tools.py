"""Python tools and pictures for the tests."""

import asyncio
import io
import os
import random
import signal
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from PIL import Image as Picture
from pydantic import Field

from turngate.tools import Image, ToolContext, ToolError


async def lookup(key: str) -> str:
    """Look a key up."""
    return f"value of {key}"


def echo(text: str) -> str:
    return text.encode().decode("unicode_escape")


async def effect(log: str, context: ToolContext, wait_for: str = "", label: str = "") -> str:
    """Add a line to a file, and then perhaps wait until another file exists."""
    with Path(log).open("a") as file:
        file.write(f"{context.idempotency_key}\n")
    while wait_for and not Path(wait_for).exists():
        await asyncio.sleep(0.01)
    return f"done {label}".strip()


def effects(log):
    return log.read_text().split() if log.exists() else []


def explode(politely: bool = False) -> str:
    raise ToolError("No such order.") if politely else RuntimeError("the fuse was lit")


async def stubborn(log: str) -> str:
    """Outlives any cancellation."""
    Path(log).touch()
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


def hang(log: str, number: int) -> str:
    """Blocks its thread for ever."""
    with Path(log).open("a") as file:
        file.write("hanging\n")
    threading.Event().wait()


def kill_worker(once_exists: str) -> str:
    while not Path(once_exists).exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def exhausted() -> str:
    return next(iter(()))


async def abandoned() -> str:
    (subtask := asyncio.get_running_loop().create_future()).cancel()
    return await subtask


def receipt(
    price: float = Field(multiple_of=0.01),
    copies: int = Field(5, description="How many to print"),
    context: ToolContext | None = None,
) -> dict:
    return {"price": price, "copies": copies, "for": context.account_id, "code": b"\xff"}


def whoami(context: ToolContext) -> dict:
    return {name: value for name, value in asdict(context).items() if isinstance(value, str)}


def picture(width=64, height=48, format="PNG", seed=0, noise=False):
    chance = random.Random(seed)
    if noise:
        image = Picture.frombytes("RGB", (width, height), chance.randbytes(3 * width * height))
    else:
        image = Picture.new("RGB", (width, height), tuple(chance.randbytes(3)))
    image.save(data := io.BytesIO(), format)
    return data.getvalue()


def screenshot(seed: int = 0, width: int = 64, format: str = "PNG", noise: bool = False) -> list:
    data = (
        b"no picture" if format == "BROKEN" else picture(width, width * 3 // 4, format, seed, noise)
    )
    return [f"page {seed}", Image(data)]


def long_output(lines: int) -> str:
    return "".join(f"line {number} é\n" for number in range(lines))


def fetch(path: str) -> dict:
    # The last release loads this module too, and has no such class.
    from turngate.tools import File

    return {"found": File(Path(path).read_bytes(), path)}
