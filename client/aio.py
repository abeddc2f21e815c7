"""The client, for asyncio."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, nullcontext
from typing import Self, TypeVar, Unpack

import grpc
from pydantic import BaseModel

from ..contracts import pb
from ..contracts.messages import FINAL_STATES
from .claims import claimed, resolve
from .connection import TurngateError
from .handlers import Function, Handlers
from .options import (
    AGENT_FIELDS,
    AgentOptions,
    ForkOptions,
    HandlerOptions,
    Input,
    RedoOptions,
    SessionOptions,
    TurnOptions,
    UpdateOptions,
    agent_of,
    among,
    check,
    fields_of,
    handlers_of,
    parts_of,
)
from .resources import Resources
from .signals import on_signals
from .tool_worker import ToolWorker
from .updates import Transcript, TurnFailed, Update

Output = TypeVar("Output", bound=BaseModel)
# Someone else has claimed or answered the action, or it has expired or been closed.
_SOMEONE_ELSES = (
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
)


class AsyncClient(Resources):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def create_session(self, **options: Unpack[SessionOptions]) -> "AsyncSession":
        """Start a conversation with an agent. With no options, it has the default model and no tools."""
        check(options, SessionOptions)
        agent = agent_of(options, options.get("functions", ()))
        request = pb.CreateSessionRequest(
            agent=agent, **fields_of(options, pb.CreateSessionRequest)
        )
        response = await self.call(self.turns.CreateSession, request)
        return AsyncSession(self, response.session.id, handlers_of(options))

    def session(self, session_id: str, **options: Unpack[HandlerOptions]) -> "AsyncSession":
        """A session that exists already. This makes no call."""
        check(options, HandlerOptions)
        return AsyncSession(self, session_id, handlers_of(options))

    async def serve(
        self,
        functions: Sequence[Function],
        *,
        concurrency: int = 16,
        lease_seconds: float = 30,
        stop: asyncio.Event | None = None,
    ) -> None:
        """Run these caller's tools for all of the account's sessions, `concurrency` calls at a time.

        Once `stop` is set, or without one on SIGTERM or SIGINT, it finishes its calls and returns.
        """
        worker = ToolWorker(self, functions, concurrency, lease_seconds)
        own, loop = asyncio.Event(), asyncio.get_running_loop()
        with nullcontext() if stop else on_signals(lambda: loop.call_soon_threadsafe(own.set)):
            await worker.run(stop or own)


class AsyncSession:
    """One conversation. Get it from `create_session` or `session`. Its id is in `id`."""

    def __init__(self, client: AsyncClient, session_id: str, handlers: Handlers) -> None:
        self.id = session_id
        self._client = client
        self._handlers = handlers

    async def start(self, input: Input, **options: Unpack[TurnOptions]) -> "AsyncRun":
        """Start a turn, and return once its input is stored. It runs whether or not you follow it."""
        check(options, TurnOptions)
        request = pb.StartTurnRequest(session_id=self.id, input=parts_of(input), **options)
        response = await self._client.call(self._client.turns.StartTurn, request)
        return AsyncRun(
            self._client, response.turn, self._handlers, response.after_sequence, response.input_id
        )

    async def run(self, input: Input, **options: Unpack[TurnOptions]) -> pb.Turn:
        """Run a turn to its end, and return it. Raises TurnFailed if it fails or is cancelled."""
        return await (await self.start(input, **options)).result()

    async def parse(
        self, input: Input, output: type[Output], **options: Unpack[TurnOptions]
    ) -> Output:
        """Run a turn whose answer is an instance of `output`."""
        options["output_schema_json"] = json.dumps(output.model_json_schema())
        turn = await self.run(input, **options)
        if turn.stop_reason != pb.STOP_REASON_ANSWERED:
            raise TurnFailed(turn)
        return output.model_validate_json(turn.output)

    async def attach(self, turn_id: str) -> "AsyncRun":
        """Follow a turn from its beginning, as after a restart of your process."""
        response = await self._client.call(
            self._client.turns.GetTurn, pb.GetTurnRequest(turn_id=turn_id)
        )
        return AsyncRun(self._client, response.turn, self._handlers)

    async def get(self) -> pb.Session:
        """The session as it is now, with its agent, its active turn and its charges."""
        request = pb.GetSessionRequest(session_id=self.id)
        return (await self._client.call(self._client.turns.GetSession, request)).session

    async def history(
        self, *, newest_first: bool = False, limit: int | None = None
    ) -> list[pb.HistoryItem]:
        """Its inputs, steps and tool results, oldest first unless you ask otherwise."""
        request = pb.ListHistoryRequest(session_id=self.id, newest_first=newest_first)
        return await self._client.list_all(self._client.turns.ListHistory, request, "items", limit)

    async def update(self, **options: Unpack[UpdateOptions]) -> pb.Session:
        """Change only what is given, for later turns. `agent` replaces the whole agent."""
        check(options, UpdateOptions)
        fields = fields_of(options, pb.UpdateSessionRequest)
        paths = (
            ["agent"]
            if "agent" in options
            else [f"agent.{n}" for n in AGENT_FIELDS if n in options]
        )
        request = pb.UpdateSessionRequest(session_id=self.id, **fields)
        if paths:
            request.agent.CopyFrom(agent_of(options))
        request.update_mask.paths.extend([*paths, *fields])
        return (await self._client.call(self._client.turns.UpdateSession, request)).session

    async def create_token(
        self, *, user: str = "", ttl_seconds: float = 0, may_approve: bool = False
    ) -> str:
        """A key for a browser, with which one user talks in this session."""
        request = pb.CreateSessionTokenRequest(
            session_id=self.id, user=user, ttl_seconds=ttl_seconds, may_approve=may_approve
        )
        return (await self._client.call(self._client.turns.CreateSessionToken, request)).token

    async def delete(self) -> None:
        """Cancel its turns, and remove its content and files. Its billing records stay."""
        await self._client.call(
            self._client.turns.DeleteSession, pb.DeleteSessionRequest(session_id=self.id)
        )

    async def fork(
        self, before_turn_id: str = "", **options: Unpack[ForkOptions]
    ) -> "AsyncSession":
        """A new session with the history before that turn, or of all ended turns.

        As in `update`, the options change only what they name.
        """
        check(options, ForkOptions)
        fields = fields_of(options, pb.ForkSessionRequest)
        request = pb.ForkSessionRequest(session_id=self.id, before_turn_id=before_turn_id, **fields)
        if "agent" in options:
            request.agent.CopyFrom(agent_of(options))
        elif changed := [name for name in AGENT_FIELDS if name in options]:
            agent = (await self.get()).agent
            for name in changed:
                agent.ClearField(name)  # type: ignore[arg-type]
            request.agent.CopyFrom(agent_of(among(options, AgentOptions) | {"agent": agent}))
        response = await self._client.call(self._client.turns.ForkSession, request)
        return AsyncSession(self._client, response.session.id, self._handlers)

    async def edit(self, turn_id: str, input: Input, **options: Unpack[RedoOptions]) -> "AsyncRun":
        """Run other input in place of that turn's, as the same user. The run's `session` is a fork."""
        return await self._redo(await self._inputs_of(turn_id), input, options)

    async def regenerate(self, turn_id: str = "", **options: Unpack[RedoOptions]) -> "AsyncRun":
        """Run that turn's input again, or the last one's. The run's `session` is a fork."""
        said = await self._inputs_of(turn_id)
        # Another user's steering must not go out under this user's name.
        said = [item for item in said if item.user_message.user in ("", said[0].user_message.user)]
        return await self._redo(
            said, [part for item in said for part in item.user_message.input], options
        )

    async def _inputs_of(self, turn_id: str) -> list[pb.HistoryItem]:
        """Its input and any steering. History is read from its end, and no further than that turn."""
        request, found = (
            pb.ListHistoryRequest(session_id=self.id, newest_first=True),
            list[pb.HistoryItem](),
        )
        while True:
            page = await self._client.call(self._client.turns.ListHistory, request)
            for item in page.items:
                if found and item.turn_id != found[0].turn_id:
                    return found
                if item.HasField("user_message") and turn_id in ("", item.turn_id):
                    found.insert(0, item)
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        if not found:
            which = f"of turn {turn_id!r}" if turn_id else "at all"
            raise TurngateError(
                grpc.StatusCode.NOT_FOUND, f"session {self.id} has no input {which}"
            )
        return found

    async def _redo(
        self, said: list[pb.HistoryItem], input: Input, options: RedoOptions
    ) -> "AsyncRun":
        check(options, RedoOptions)
        fork = await self.fork(said[0].turn_id, **among(options, ForkOptions))
        return await fork.start(
            input, **{"user": said[0].user_message.user} | among(options, TurnOptions)
        )


class AsyncRun:
    """A turn being followed. Iterating over it gives its updates, and answers its actions.

    `turn` is the turn as of the last update, `session` its session, and `input_id` the id of your input.
    """

    def __init__(
        self,
        client: AsyncClient,
        turn: pb.Turn,
        handlers: Handlers,
        after: int = 0,
        input_id: str = "",
    ) -> None:
        self.turn = turn
        self.input_id = input_id
        self.session = AsyncSession(client, turn.session_id, handlers)
        self._client = client
        self._handlers = handlers
        self._after = after
        self._transcript = Transcript()
        self._handled: set[str] = set()

    async def __aiter__(self) -> AsyncGenerator[Update, None]:
        if self._after:
            await self._answer_actions()
        async with aclosing(
            self._client.watch(self.turn.session_id, self._after, self.turn.id)
        ) as events:
            async for event in events:
                self._after = event.sequence
                if is_change := event.HasField("turn_changed"):
                    self.turn = event.turn_changed
                yield self._transcript.apply(event)
                if is_change:
                    await self._answer_actions()

    async def _answer_actions(self) -> None:
        client = self._client
        if not self._handlers or self._handled.issuperset(a.id for a in self.turn.pending_actions):
            return
        # An old event may list actions that have been answered since.
        current = await client.call(client.turns.GetTurn, pb.GetTurnRequest(turn_id=self.turn.id))
        actions = [a for a in current.turn.pending_actions if a.id not in self._handled]
        tools = [action for action in actions if action.kind == pb.ACTION_KIND_CALLER_TOOL]
        await asyncio.gather(*map(self._answer, tools))
        # A person is asked one thing at a time.
        for action in actions:
            if action not in tools:
                await self._answer(action)

    async def _answer(self, action: pb.Action) -> None:
        handlers = self._handlers
        try:
            async with AsyncExitStack() as stack:
                if handlers.runs(action):
                    claim = claimed(self._client, action, handlers.lease_seconds)
                    await stack.enter_async_context(claim)
                request = await handlers.answer(action)
                self._handled.add(action.id)
                if request:
                    await resolve(self._client, request)
        except TurngateError as error:
            # If another's claim on an idempotent call lapses, an event brings us back here.
            if error.code not in _SOMEONE_ELSES:
                raise

    async def wait(self) -> pb.Turn:
        """Follow the turn to its end, and return it however it has ended."""
        async for _ in self:
            pass
        assert self.turn.state in FINAL_STATES
        return self.turn

    async def result(self) -> pb.Turn:
        """Follow the turn to its end, and return it. Raises TurnFailed if it fails or is cancelled."""
        if (turn := await self.wait()).state != pb.TURN_STATE_COMPLETED:
            raise TurnFailed(turn)
        return turn

    async def cancel(self, reason: str = "") -> pb.Turn:
        """Stop the turn and its delegates. The text that it has streamed is kept."""
        request = pb.CancelTurnRequest(turn_id=self.turn.id, reason=reason)
        return (await self._client.call(self._client.turns.CancelTurn, request)).turn
