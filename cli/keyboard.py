"""What the person at `turngate chat` or `run` types, or what is piped in."""

import asyncio
import os
import sys
import threading
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.output import create_output


class Keyboard:
    """Each line goes to the newest reader, so that a question comes before steering."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdin.isatty()
        # What the up arrow brings back. It is never written to disk.
        self.history = InMemoryHistory()
        self._lines: list[str] = []
        self._readers: list[asyncio.Future[None]] = []
        self._is_over = False
        self._is_listening = False

    async def edit(self, prompt: str) -> str | None:
        """A message, which in a terminal can be edited and have several lines. None at the end."""
        if not self.is_terminal or self._lines or self._is_over:
            print(prompt, end="", file=sys.stderr, flush=True)
            return await self.read()
        self._leave_terminal()
        editor = PromptSession[str](prompt, history=self.history, output=create_output(sys.stderr))
        try:
            return (await editor.prompt_async(handle_sigint=False)).strip()
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    async def read(self) -> str | None:
        """One plain line, for while a turn prints. None at the end."""
        while not self._lines and not self._is_over:
            self._listen()
            self._readers.append(reader := asyncio.get_running_loop().create_future())
            try:
                await reader
            finally:
                self._readers.remove(reader)
        return self._lines.pop(0) if self._lines else None

    def _listen(self) -> None:
        if self._is_listening:
            return
        self._is_listening, loop = True, asyncio.get_running_loop()
        if self.is_terminal:
            # A terminal gives one line to each read.
            loop.add_reader(0, lambda: self._take(os.read(0, 65536)))
        else:
            threading.Thread(target=self._pump, args=[loop], daemon=True).start()

    def _leave_terminal(self) -> None:
        asyncio.get_running_loop().remove_reader(0)
        self._is_listening = False

    def _pump(self, loop: asyncio.AbstractEventLoop) -> None:
        # An unbuffered file of its own has no lock for this thread to hold at exit.
        with suppress(RuntimeError), open(os.dup(0), "rb", buffering=0) as stdin:
            for line in stdin:
                loop.call_soon_threadsafe(self._take, line)
            loop.call_soon_threadsafe(self._take, b"")

    def _take(self, line: bytes) -> None:
        """An empty one is the end."""
        waiting = [reader for reader in self._readers if not reader.done()]
        if line:
            self._lines.append(line.decode(errors="replace").strip())
            waiting = waiting[-1:]
        else:
            self._is_over = True
            if self.is_terminal:
                self._leave_terminal()
        for reader in waiting:
            reader.set_result(None)
