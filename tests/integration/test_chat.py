"""`turngate chat`, in a terminal."""

import asyncio
import os
import pty
import re
import signal
import sys
import termios

import pytest

from support.tools import picture
from support.waiting import until
from turngate.testing import Call, Gate, Reply

# The editor asks where the cursor is, once it has the terminal.
EDITOR = "\x1b[6n"


class Terminal:
    def __init__(self):
        self.keyboard, self.device = pty.openpty()
        self.screen = bytearray()
        self.process = None

    async def chat(self, app, *flags, **env):
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "turngate", "chat", *flags),
            env=app.environ(TERM="xterm", **env),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.device),
        )

    def watch(self):
        self.screen.extend(os.read(self.keyboard, 4096))

    async def expect(self, text, then=""):
        await until(lambda: text.encode() in self.screen)
        del self.screen[: self.screen.index(text.encode()) + len(text)]
        await asyncio.to_thread(os.write, self.keyboard, then.encode())

    async def at_the_prompt(self, typed):
        await self.expect(EDITOR, typed)


@pytest.fixture
async def terminal():
    terminal, loop = Terminal(), asyncio.get_running_loop()
    loop.add_reader(terminal.keyboard, terminal.watch)
    yield terminal
    if terminal.process and terminal.process.returncode is None:
        terminal.process.kill()
    loop.remove_reader(terminal.keyboard)
    os.close(terminal.keyboard)
    os.close(terminal.device)


def pasted(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


async def test_chat_asks_for_approval_steers_cancels_and_resumes(deploy, terminal):
    app = await deploy(tools={"lookup": {"policy": "ask"}})
    expect, at_the_prompt = terminal.expect, terminal.at_the_prompt
    app.sim.script(
        Reply(calls=[Call("lookup", {"key": "a"})]),
        Reply("Slowly \x1b[2J done", gate=(gate := Gate(2))),
        "Steered",
        Reply("Endless talk", gate=Gate(1)),
    )
    (attached := app.folder / "a table.csv").write_text("units\n720\n")
    (broken := app.folder / "broken.png").write_bytes(picture(50, 50)[:60])
    await terminal.chat(app, "--tool", "lookup")
    await at_the_prompt("hello\n")
    await expect("Allow it?", "y\n")
    await expect("tool result: value of a")
    await expect("Slowly \ufffd[2J", f"/attach '{attached}'\n")
    await expect("a table.csv goes with", "and also\n")
    await until(lambda: app.sql("SELECT FROM inputs"))
    gate.open()
    await expect("Steered")
    assert re.match("and also.*units\n720", app.sim.requests[-1].last.text, re.DOTALL)
    await at_the_prompt("more\n")
    await expect("Endless")
    terminal.process.send_signal(signal.SIGINT)
    await expect("cancelled")
    await at_the_prompt("\x04")
    assert await terminal.process.wait() == 0
    [[session_id]] = await app.sql("SELECT id FROM sessions")
    await terminal.chat(app, "--session", session_id)
    await expect("> more")
    # The up arrow, Ctrl-A, some more text and Alt-Enter.
    await at_the_prompt("\x1b[A\x01once\x1b\r\n")
    await expect("You said: once\r\nmore")
    await at_the_prompt("/attach missing\n")
    await expect("missing: No such file")
    await at_the_prompt("/attach\n")
    await expect("Name a file")
    await at_the_prompt(f"/attach {broken}\n")
    await expect("broken.png goes with")
    await at_the_prompt("look\n")
    await expect("broken.png: not a whole")
    await expect("attach its files again")
    await at_the_prompt(f"/attach '{attached}'\n")
    await expect("a table.csv goes with")
    await at_the_prompt(pasted("  pasted\nlines") + "\n")
    await expect("You said:")
    assert re.match("  pasted\nlines.*units\n720", app.sim.requests[-1].last.text, re.DOTALL)
    await at_the_prompt("\x04")
    assert await terminal.process.wait() == 0


async def test_what_is_typed_or_pasted_during_a_turn_is_sent_whole_and_only_on_enter(app, terminal):
    app.sim.script(Reply("Slowly done", gate=(gate := Gate(1))), "Steered")
    text = f"one\n  {'é' * 5000}\nthree"
    await terminal.chat(app)
    await terminal.at_the_prompt("hello\n")
    # Ctrl-U, Ctrl-W and Backspace each take something back.
    await terminal.expect("Slowly", f"all this\x15{pasted(text)} word\x17fourr\x7f\n")
    await until(lambda: app.sql("SELECT FROM inputs"))
    await terminal.expect("fourr", pasted("not yet\nentered"))
    await terminal.expect("entered")
    gate.open()
    await terminal.expect("Steered")
    assert app.sim.requests[-1].last.text == f"{text} four"
    await terminal.at_the_prompt(" until now\n")
    await terminal.expect("You said:")
    assert app.sim.requests[-1].last.text == "not yet\nentered until now"


async def test_chat_says_when_the_api_is_away_and_leaves_the_terminal_as_it_was(app, terminal):
    usual_mode, api = termios.tcgetattr(terminal.device), await app.spawn("api")
    app.sim.script(Reply("Endless talk", gate=Gate(1)))
    await terminal.chat(app, TURNGATE_ADDRESS=api.address)
    await terminal.at_the_prompt("")
    await app.kill(api)
    await terminal.expect("", "hello\n")
    await terminal.expect("Turngate does not answer")
    await asyncio.to_thread(api.start)
    await terminal.expect("Endless")
    await app.kill(api)
    await terminal.expect("Turngate does not answer")
    # The first Ctrl-C tries to cancel the turn, and the second leaves.
    terminal.process.send_signal(signal.SIGINT)
    await terminal.expect("Turngate does not answer")
    terminal.process.send_signal(signal.SIGINT)
    assert await terminal.process.wait() == 130
    assert termios.tcgetattr(terminal.device) == usual_mode
