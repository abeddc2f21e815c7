"""Calling a Python function of any kind as a tool, on a worker or in the client."""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

from ..contracts.history import Content
from ..rules.function_results import MAX_YIELDED, drained, result_content


async def _in_thread(
    threads: Executor | None, function: Callable[..., Any], argument: object
) -> Any:
    in_context = partial(contextvars.copy_context().run, function, argument)
    return await asyncio.get_running_loop().run_in_executor(threads, in_context)


async def call_function(call: partial[Any], threads: Executor | None = None) -> Any:
    """Raises only what the function raises. A plain function runs in a thread, so it may block."""
    value = call() if inspect.iscoroutinefunction(call) else await _in_thread(threads, _call, call)
    while inspect.isawaitable(value):
        value = await value
    if isinstance(value, AsyncIterator):
        value = await _drained_async(value)
    return await _in_thread(threads, drained, value) if isinstance(value, Iterator) else value


async def content_of(value: object, threads: Executor | None = None) -> list[Content]:
    if isinstance(value, str):
        return result_content(value)
    # Writing out a large value would hold up the event loop.
    content: list[Content] = await _in_thread(threads, result_content, value)
    return content


async def run_function(call: partial[Any], threads: Executor | None = None) -> list[Content]:
    return await content_of(await call_function(call, threads), threads)


def _call(call: partial[Any]) -> Any:
    try:
        value = call()
    except StopIteration as error:
        # A future cannot hold this one, and would never resolve.
        raise RuntimeError("StopIteration") from error
    # A database cursor, for one, can be read only in the thread that made it.
    return drained(value) if isinstance(value, Iterator) else value


async def _drained_async(source: AsyncIterator[object]) -> list[object]:
    items = []
    async for item in source:
        items.append(item)
        if len(items) > MAX_YIELDED:
            break
    return drained(iter(items))
