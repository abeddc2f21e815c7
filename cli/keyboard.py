"""What the person at `turngate chat` or `run` types, or what is piped in."""

import asyncio
import os
import sys
import threading
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from .line_reader import LineReader

_EDITING_KEYS = KeyBindings()
# Alt-Enter starts a new line.
_EDITING_KEYS.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))


class Keyboard:
    """Each line goes to the newest reader, so that a question comes before steering."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdin.isatty()
        # What the up arrow brings back. It is never written to disk.
        self.history = InMemoryHistory()
        self._terminal = LineReader(self._take) if self.is_terminal else None
        self._pipe: threading.Thread | None = None
        self._lines: list[str] = []
        self._readers: list[asyncio.Future[None]] = []
        self._is_over = False

    async def edit(self, prompt: str) -> str | None:
        """A message, which in a terminal can be edited and have several lines. None at the end."""
        if not self._terminal or self._lines or self._is_over:
            print(prompt, end="", file=sys.stderr, flush=True)
            return await self.read()
        begun = self._terminal.stop()
        editor = PromptSession[str](
            prompt,
            history=self.history,
            key_bindings=_EDITING_KEYS,
            input=self._terminal.input,
            output=self._terminal.output,
        )
        try:
            return (await editor.prompt_async(default=begun, handle_sigint=False)).rstrip()
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    async def read(self) -> str | None:
        """One line or paste, for while a turn prints. None at the end."""
        while not self._lines and not self._is_over:
            self._listen()
            self._readers.append(reader := asyncio.get_running_loop().create_future())
            try:
                await reader
            finally:
                self._readers.remove(reader)
        return self._lines.pop(0) if self._lines else None

    def _listen(self) -> None:
        if self._terminal:
            self._terminal.start()
        elif not self._pipe:
            loop = asyncio.get_running_loop()
            self._pipe = threading.Thread(target=self._pump, args=[loop], daemon=True)
            self._pipe.start()

    def _pump(self, loop: asyncio.AbstractEventLoop) -> None:
        # An unbuffered file of its own has no lock for this thread to hold at exit.
        with suppress(RuntimeError), open(os.dup(0), "rb", buffering=0) as stdin:
            for line in stdin:
                loop.call_soon_threadsafe(self._take, line.decode(errors="replace"))
            loop.call_soon_threadsafe(self._take, None)

    def _take(self, line: str | None) -> None:
        """None is the end."""
        waiting = [reader for reader in self._readers if not reader.done()]
        if line is None:
            self._is_over = True
        else:
            self._lines.append(line.rstrip())
            waiting = waiting[-1:]
        for reader in waiting:
            reader.set_result(None)
