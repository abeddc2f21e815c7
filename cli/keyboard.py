"""What the person at `turngate chat` or `run` types, or what is piped in."""

import asyncio
import os
import sys
import threading
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.output import create_output

# Lines that arrive this close together were pasted.
_PASTE_SECONDS = 0.05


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
            return (await editor.prompt_async(handle_sigint=False)).rstrip()
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None

    async def read(self) -> str | None:
        """One plain line, for while a turn prints. None at the end."""
        await self._wait_for_line()
        return self._lines.pop(0) if self._lines else None

    async def read_pasted(self) -> str | None:
        """The same, together with any lines that were pasted with it."""
        count = 0
        while not count or count != len(self._lines):
            await self._wait_for_line()
            if not (count := len(self._lines)):
                return None
            await asyncio.sleep(_PASTE_SECONDS)
        lines, self._lines = self._lines, []
        return "\n".join(lines).rstrip()

    async def _wait_for_line(self) -> None:
        while not self._lines and not self._is_over:
            self._listen()
            self._readers.append(reader := asyncio.get_running_loop().create_future())
            try:
                await reader
            finally:
                self._readers.remove(reader)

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
            self._lines.append(line.decode(errors="replace").rstrip())
            waiting = waiting[-1:]
        else:
            self._is_over = True
            if self.is_terminal:
                self._leave_terminal()
        for reader in waiting:
            reader.set_result(None)
