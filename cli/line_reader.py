"""Reading lines from a terminal while a turn prints to it.

The editor needs the screen to itself. The terminal's own line mode would split a paste at each
line break, and drop what follows the first 4,095 bytes of a line.
"""

import asyncio
import atexit
import sys
import termios
import tty
from collections.abc import Callable
from typing import Any

from prompt_toolkit.input import create_input
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.utils import get_cwidth

from ..contracts.text import with_plain_line_ends
from .terminal import printable


class LineReader:
    def __init__(self, on_line: Callable[[str | None], None]) -> None:
        """`on_line` gets each line once Enter is pressed, and None at the end of the input."""
        self.input, self.output = create_input(), create_output(sys.stderr)
        self._on_line = on_line
        self._typed = ""
        self._usual_mode: list[Any] | None = None
        atexit.register(self._restore_terminal)

    def start(self) -> None:
        if self._usual_mode is None:
            self._usual_mode = termios.tcgetattr(sys.stdin)
            tty.setcbreak(sys.stdin, termios.TCSANOW)
            self.output.enable_bracketed_paste()
            self.output.flush()
            asyncio.get_running_loop().add_reader(sys.stdin, self._read)

    def stop(self) -> str:
        """Returns what has been typed and not yet entered."""
        asyncio.get_running_loop().remove_reader(sys.stdin)
        self._restore_terminal()
        typed, self._typed = self._typed, ""
        return typed

    def _restore_terminal(self) -> None:
        mode, self._usual_mode = self._usual_mode, None
        # A terminal that has hung up is no terminal any more.
        if mode and sys.stdin.isatty():
            termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)
            self.output.disable_bracketed_paste()
            self.output.flush()

    def _read(self) -> None:
        for press in self.input.read_keys():
            self._press(press)
        if self.input.closed:
            self._end()

    def _press(self, press: KeyPress) -> None:
        match press.key:
            case Keys.Enter | Keys.ControlJ:
                self._echo("\n")
                line, self._typed = self._typed, ""
                self._on_line(line)
            case Keys.ControlD if not self._typed:
                self._end()
            case Keys.Backspace:
                self._erase_from(len(self._typed) - 1)
            case Keys.ControlW:
                self._erase_from(self._typed.rstrip().rfind(" ") + 1)
            case Keys.ControlU:
                self._erase_from(0)
            case Keys.BracketedPaste:
                self._add(with_plain_line_ends(press.data))
            case key if key == Keys.Tab or not isinstance(key, Keys):
                self._add(press.data)

    def _end(self) -> None:
        self.stop()
        self._on_line(None)

    def _add(self, text: str) -> None:
        self._typed += text
        self._echo(printable(text))

    def _erase_from(self, start: int) -> None:
        self._typed, erased = self._typed[:start], self._typed[start:]
        self._echo("\b \b" * get_cwidth(erased))

    def _echo(self, text: str) -> None:
        self.output.write_raw(text)
        self.output.flush()
