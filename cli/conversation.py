"""`turngate run` and `turngate chat`."""

import asyncio
import os
import shlex
import signal
import sys
import threading
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass

from google.protobuf.json_format import MessageToJson

from ..client import AsyncClient, AsyncRun, AsyncSession, TurngateError
from ..contracts import pb
from ..contracts.text import one_line
from .remote import with_client
from .terminal import Printer

_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Setup:
    session_id: str
    model: str
    instructions: str
    tools: list[str]
    agent_name: str = ""
    user: str = ""


class _Keyboard:
    """Lines of standard input. Each goes to the newest reader, so a question comes before steering."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._readers: list[asyncio.Future[None]] = []
        self._is_over = False
        self._is_started = False

    def _pump(self, loop: asyncio.AbstractEventLoop) -> None:
        # An unbuffered file of its own has no lock for this thread to hold at exit.
        with suppress(RuntimeError), open(os.dup(0), "rb", buffering=0) as stdin:
            for line in stdin:
                loop.call_soon_threadsafe(self._take, line.decode(errors="replace").strip())
            loop.call_soon_threadsafe(self.end)

    def _take(self, line: str) -> None:
        self._lines.append(line)
        if waiting := [reader for reader in self._readers if not reader.done()]:
            waiting[-1].set_result(None)

    def end(self) -> None:
        self._is_over = True
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)

    async def read(self) -> str | None:
        loop = asyncio.get_running_loop()
        if not self._is_started:
            self._is_started = True
            threading.Thread(target=self._pump, args=[loop], daemon=True).start()
        while not self._lines and not self._is_over:
            self._readers.append(reader := loop.create_future())
            try:
                await reader
            finally:
                self._readers.remove(reader)
        return self._lines.pop(0) if self._lines else None


class _Conversation:
    def __init__(self, client: AsyncClient, *, is_quiet: bool = False) -> None:
        self.printer = Printer()
        self.keyboard = _Keyboard()
        self._client = client
        self._is_quiet = is_quiet
        self._interrupted = asyncio.Event()
        self._is_following = False
        self._user = ""
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._interrupt)

    def _interrupt(self) -> None:
        if self._is_following and not self._interrupted.is_set():
            self._interrupted.set()
        else:
            sys.exit(130)

    async def open(self, setup: Setup) -> AsyncSession:
        client, self._user = self._client, setup.user
        named = {
            name: getattr(setup, name) for name in ("model", "instructions", "tools", "agent_name")
        }
        given = {name: value for name, value in named.items() if value}
        session_id = setup.session_id or (await client.create_session(user=setup.user, **given)).id
        if setup.session_id and given:
            await client.session(session_id).update(**given)
        session = client.session(
            session_id,
            on_approval=self._approve,
            on_question=self._answer,
            on_credential=self._connect,
        )
        await session.get()
        client.retry_seconds = _PATIENCE_SECONDS
        return session

    async def _approve(self, action: pb.Action) -> pb.Approval:
        call = action.call
        self.printer.remark(f"{action.prompt} {call.name} {call.arguments_json}", "yellow")
        self.printer.prompt("Allow it? [y/N] ")
        is_approved = (await self.keyboard.read() or "").lower() in ("y", "yes")
        return pb.Approval(
            approved=is_approved, reason="" if is_approved else "declined in the terminal"
        )

    async def _connect(self, action: pb.Action) -> None:
        whose = ["--user", action.credential_user] if action.credential_user else []
        command = shlex.join(["turngate", "credentials", "put", action.credential_name, *whose])
        self.printer.remark(f"{action.prompt} In another shell: {command}", "yellow")

    async def _answer(self, action: pb.Action) -> str:
        choices = list(action.choices)
        listed = "".join(f"\n  {number}. {choice}" for number, choice in enumerate(choices, 1))
        while True:
            self.printer.prompt(f"{action.prompt}{listed}\n? ")
            if (line := await self.keyboard.read()) is None:
                # Nobody is there to answer.
                self._interrupted.set()
                await asyncio.Future()
            elif line in choices or (line and not choices):
                return line
            elif line.isdecimal() and 1 <= int(line) <= len(choices):
                return choices[int(line) - 1]

    async def _show(self, run: AsyncRun) -> None:
        async for update in run:
            if not self._is_quiet:
                self.printer.show(update)

    async def follow(self, run: AsyncRun) -> pb.Turn:
        """Ctrl-C cancels the turn."""
        self._is_following = True
        self._interrupted.clear()
        showing = asyncio.create_task(self._show(run))
        interrupted = asyncio.create_task(self._interrupted.wait())
        try:
            await asyncio.wait([showing, interrupted], return_when=asyncio.FIRST_COMPLETED)
            if showing.done():
                showing.result()
                turn = run.turn
            else:
                showing.cancel()
                turn = await run.cancel("interrupted in the terminal")
        finally:
            interrupted.cancel()
            self._is_following = False
        if not self._is_quiet:
            self.printer.summary(turn)
        return turn

    async def follow_and_steer(self, session: AsyncSession, run: AsyncRun) -> None:
        """Steering that comes too late for a turn starts the next, which is followed too."""

        is_steered, followed = False, [run.turn.id]

        async def steer() -> None:
            nonlocal is_steered
            while sys.stdin.isatty() and (line := await self.keyboard.read()) is not None:
                if line:
                    is_steered = True
                    await self._try(session.start(line, user=self._user, if_busy=pb.IF_BUSY_STEER))

        steering = asyncio.create_task(steer())
        try:
            await self.follow(run)
            while is_steered and (later := await self._turn_after(session, followed[-1])):
                followed.append(later)
                await self.follow(await session.attach(later))
        finally:
            steering.cancel()

    async def _turn_after(self, session: AsyncSession, turn_id: str) -> str | None:
        request = pb.ListTurnsRequest(session_id=session.id)
        turns = await self._client.list_all(self._client.turns.ListTurns, request, "turns")
        ids = [turn.id for turn in turns]
        return next(iter(ids[ids.index(turn_id) + 1 :]), None)

    async def _try(self, start: Awaitable[AsyncRun]) -> AsyncRun | None:
        try:
            return await start
        except TurngateError as error:
            self.printer.remark(str(error), "red")
            return None

    async def chat(self, setup: Setup) -> None:
        session = await self.open(setup)
        active = (await session.get()).active_turn_id
        for item in reversed(await session.history(newest_first=True, limit=6)):
            # Following the active turn shows what it has said.
            if item.turn_id == active and item.HasField("model_step"):
                continue
            said = [
                *item.user_message.input,
                *(p for m in item.model_step.messages for p in m.content),
            ]
            if text := one_line(" ".join(part.text for part in said), 200):
                self.printer.remark(f"> {text}" if item.HasField("user_message") else text)
        if active:
            await self.follow_and_steer(session, await session.attach(active))
        while True:
            self.printer.prompt("> ")
            if (line := await self.keyboard.read()) is None:
                break
            if line and (run := await self._try(session.start(line, user=self._user))):
                await self.follow_and_steer(session, run)
        self.printer.remark(f"\nGo on later with: turngate chat --session {session.id}")


def run(setup: Setup, prompt: str, as_json: bool) -> int:
    async def one_turn(client: AsyncClient) -> pb.Turn:
        conversation = _Conversation(client, is_quiet=as_json)
        session = await conversation.open(setup)
        return await conversation.follow(await session.start(prompt, user=setup.user))

    turn = with_client(one_turn, "TURNGATE_API_KEY")
    if as_json:
        print(MessageToJson(turn))
    return int(turn.state != pb.TURN_STATE_COMPLETED)


def chat(setup: Setup) -> None:
    with_client(lambda client: _Conversation(client).chat(setup), "TURNGATE_API_KEY")
