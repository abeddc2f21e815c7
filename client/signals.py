"""Hearing of SIGTERM and SIGINT, for as long as a tool worker runs."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_listeners: list[Callable[[], object]] = []
# The program's own handlers, while ours stand in for them.
_replaced: dict[signal.Signals, Any] = {}


@contextmanager
def on_signals(stop: Callable[[], object]) -> Iterator[None]:
    """Only the first signal is taken, so a second one ends the process as it usually would.

    Python gives signals only to the main thread. In any other, this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _replaced:
        _replaced.update(
            {each: signal.signal(each, _heard) for each in (signal.SIGTERM, signal.SIGINT)}
        )
    _listeners.append(stop)
    try:
        yield
    finally:
        _listeners.remove(stop)
        if not _listeners:
            _restore()


def _heard(*_: object) -> None:
    _restore()
    for stop in list(_listeners):
        stop()


def _restore() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
