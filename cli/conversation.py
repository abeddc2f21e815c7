"""`turngate run` and `turngate chat`."""

import asyncio
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.json_format import MessageToJson

from ..client import AsyncClient, AsyncRun, AsyncSession, File, TurngateError
from ..contracts import pb
from ..contracts.errors import SetupError
from ..contracts.text import one_line
from .files import read_attachment
from .keyboard import Keyboard
from .remote import with_client
from .terminal import Printer

_PATIENCE_SECONDS = 60
_QUIET_SECONDS = 2
_NO_WORKER = "No worker is running, so the turn waits. Start one with `turngate worker`."
_NO_ANSWER = f"Turngate does not answer. Trying for {_PATIENCE_SECONDS} seconds."
_HINT = "/attach FILE adds a file, Alt-Enter starts a new line, and Ctrl-D leaves."


@dataclass(frozen=True)
class Setup:
    session_id: str
    model: str
    instructions: str
    tools: list[str]
    agent_name: str = ""
    user: str = ""


class _Conversation:
    def __init__(self, client: AsyncClient, *, is_quiet: bool = False) -> None:
        self.printer = Printer()
        self.keyboard = Keyboard()
        self._client = client
        self._is_quiet = is_quiet
        self._interrupted = asyncio.Event()
        self._is_following = False
        self._user = ""
        self._has_news = False
        self._attached: list[File] = []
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
        is_approved = (await self.keyboard.read() or "").strip().lower() in ("y", "yes")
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
            elif (line := line.strip()) in choices or (line and not choices):
                return line
            elif line.isdecimal() and 1 <= int(line) <= len(choices):
                return choices[int(line) - 1]

    async def _show(self, run: AsyncRun) -> None:
        async for update in run:
            self._has_news = True
            if not self._is_quiet:
                self.printer.show(update)

    @contextmanager
    def _explaining_delay(self) -> Iterator[None]:
        """The client repeats a call in silence while the API is away."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_QUIET_SECONDS, self.printer.remark, _NO_ANSWER, "yellow")
        try:
            yield
        finally:
            timer.cancel()

    async def _explain_silence(self, turn_id: str) -> None:
        was_told = False
        while True:
            self._has_news = False
            await asyncio.sleep(_QUIET_SECONDS)
            if self._has_news:
                continue
            # The stream raises whatever is wrong with the API itself.
            with suppress(TurngateError), self._explaining_delay():
                request = pb.GetTurnRequest(turn_id=turn_id)
                found = await self._client.call(self._client.turns.GetTurn, request)
                if found.has_no_worker and not was_told:
                    self.printer.remark(_NO_WORKER, "yellow")
                was_told = found.has_no_worker

    async def follow(self, run: AsyncRun) -> pb.Turn:
        """Ctrl-C cancels the turn."""
        self._is_following = True
        self._interrupted.clear()
        showing = asyncio.create_task(self._show(run))
        interrupted = asyncio.create_task(self._interrupted.wait())
        explaining = asyncio.create_task(self._explain_silence(run.turn.id))
        try:
            await asyncio.wait([showing, interrupted], return_when=asyncio.FIRST_COMPLETED)
            if showing.done():
                showing.result()
                turn = run.turn
            else:
                showing.cancel()
                with self._explaining_delay():
                    turn = await run.cancel("interrupted in the terminal")
        finally:
            interrupted.cancel()
            explaining.cancel()
            self._is_following = False
        if not self._is_quiet:
            self.printer.summary(turn)
        return turn

    async def follow_and_steer(self, session: AsyncSession, run: AsyncRun) -> None:
        """Steering that comes too late for a turn starts the next, which is followed too."""

        is_steered, followed = False, [run.turn.id]

        async def steer() -> None:
            nonlocal is_steered
            keyboard = self.keyboard
            while keyboard.is_terminal and (typed := await keyboard.read()) is not None:
                if message := self._message_of(typed):
                    is_steered = True
                    await self._send(session, message, pb.IF_BUSY_STEER)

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

    async def start(
        self,
        session: AsyncSession,
        message: list[str | File],
        if_busy: pb.IfBusy.ValueType = pb.IF_BUSY_UNSPECIFIED,
    ) -> AsyncRun:
        with _naming_files(message), self._explaining_delay():
            return await session.start(message, user=self._user, if_busy=if_busy)

    async def _send(
        self,
        session: AsyncSession,
        message: list[str | File],
        if_busy: pb.IfBusy.ValueType = pb.IF_BUSY_UNSPECIFIED,
    ) -> AsyncRun | None:
        try:
            return await self.start(session, message, if_busy)
        except TurngateError as error:
            advice = "\nTo send it again, attach its files again." if message[1:] else ""
            self.printer.remark(f"{error}{advice}", "red")
            return None

    async def chat(self, setup: Setup) -> None:
        session = await self.open(setup)
        if self.keyboard.is_terminal:
            self.printer.remark(_HINT)
        active = (await session.get()).active_turn_id
        for item in reversed(await session.history(newest_first=True, limit=6)):
            # Following the active turn shows what it has said.
            if item.turn_id == active and item.HasField("model_step"):
                continue
            said = [
                *item.user_message.input,
                *(p for m in item.model_step.messages for p in m.content),
            ]
            text = " ".join(part.text for part in said if part.text)
            if text and item.HasField("user_message"):
                self.keyboard.history.append_string(text)
                text = f"> {text}"
            if text:
                self.printer.remark(one_line(text, 200))
        if active:
            await self.follow_and_steer(session, await session.attach(active))
        while (typed := await self.keyboard.edit("> ")) is not None:
            if (message := self._message_of(typed)) and (run := await self._send(session, message)):
                await self.follow_and_steer(session, run)
        self.printer.remark(f"\nGo on later with: turngate chat --session {session.id}")

    def _message_of(self, typed: str) -> list[str | File]:
        """The text with the files that were attached before it. Empty if there is nothing to send."""
        command, _, path = typed.strip().partition(" ")
        if command == "/attach":
            self._attach(path.strip())
        elif typed:
            files, self._attached = self._attached, []
            return [typed, *files]
        return []

    def _attach(self, path: str) -> None:
        if not path:
            return self.printer.remark("Name a file: /attach FILE", "red")
        try:
            self._attached.append(file := read_attachment(_typed_path(path)))
        except SetupError as error:
            return self.printer.remark(str(error), "red")
        return self.printer.remark(f"{file.name} goes with your next message.")


@contextmanager
def _naming_files(message: Sequence[str | File]) -> Iterator[None]:
    """The server names a file that it refuses by its place in the input."""
    try:
        yield
    except TurngateError as error:
        field, _, problem = str(error).partition(": ")
        for place, part in enumerate(message):
            if isinstance(part, File) and field == f"input[{place}].blob":
                raise TurngateError(error.code, f"{part.name}: {problem}") from None
        raise


def _typed_path(typed: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):
        if not os.path.exists(typed):
            [typed] = shlex.split(typed)
    return Path(os.path.expanduser(typed))


def run(setup: Setup, prompt: str, attached: Sequence[Path], as_json: bool) -> int:
    message: list[str | File] = [prompt, *map(read_attachment, attached)]

    async def one_turn(client: AsyncClient) -> pb.Turn:
        conversation = _Conversation(client, is_quiet=as_json)
        session = await conversation.open(setup)
        started = await conversation.start(session, message)
        return await conversation.follow(started)

    turn = with_client(one_turn, "TURNGATE_API_KEY")
    if as_json:
        print(MessageToJson(turn))
    return int(turn.state != pb.TURN_STATE_COMPLETED)


def chat(setup: Setup) -> None:
    with_client(lambda client: _Conversation(client).chat(setup), "TURNGATE_API_KEY")
