"""The client, for asyncio."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any, Self, TypedDict, TypeVar, Unpack

import grpc
from pydantic import BaseModel

from ..contracts import pb
from ..contracts.history import Image
from ..contracts.messages import FINAL_STATES
from ..contracts.text import well_formed
from .claims import claimed
from .connection import Connection, TurngateError
from .handlers import Function, Handlers, OnApproval, OnQuestion, caller_tool
from .updates import Transcript, TurnFailed, Update

Output = TypeVar("Output", bound=BaseModel)
Input = str | Sequence[str | Image | pb.Part]
_REFUSED_CONTENT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
# Someone else has claimed or answered the action, or it has expired or been closed.
_SOMEONE_ELSES = (
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
)


class HandlerOptions(TypedDict, total=False):
    # Typed functions that the model may call. They run here, while a turn is being followed.
    functions: Sequence[Function]
    on_approval: OnApproval
    on_question: OnQuestion
    # How long after this process dies in a function the turn goes on without it. The default is 30.
    lease_seconds: float


class SessionOptions(HandlerOptions, total=False):
    model: str
    instructions: str
    # Tools that the operator has configured.
    tools: Sequence[str | pb.ToolRef]
    # Everything else about the agent. The options above are added to it.
    agent: pb.Agent
    workspace: str
    labels: Mapping[str, str]
    title: str
    generate_title: bool
    max_cost_micros: int
    request_id: str


class TurnOptions(TypedDict, total=False):
    user: str
    if_busy: pb.IfBusy.ValueType
    priority: pb.InputPriority.ValueType
    output_schema_json: str
    max_cost_micros: int
    # Give your own to make the call safe to repeat across restarts of your process.
    request_id: str


def _part(piece: str | Image | pb.Part) -> pb.Part:
    if isinstance(piece, str):
        return pb.Part(text=well_formed(piece))
    return pb.Part(blob=pb.Blob(data=piece.data)) if isinstance(piece, Image) else piece


def _check(options: Mapping[str, object], kind: type) -> None:
    if unknown := sorted(options.keys() - kind.__annotations__):
        raise TypeError(f"unknown option {unknown[0]!r}; use {', '.join(kind.__annotations__)}")
    if isinstance(options.get("tools"), str):
        raise TypeError("`tools` must be a list of names")


def _handlers(options: HandlerOptions) -> Handlers:
    given: dict[str, Any] = dict(options)
    return Handlers(**{name: given[name] for name in HandlerOptions.__annotations__.keys() & given})


class AsyncClient(Connection):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def create_session(self, **options: Unpack[SessionOptions]) -> "AsyncSession":
        _check(options, SessionOptions)
        request = pb.CreateSessionRequest(
            request_id=options.get("request_id", ""),
            agent=options.get("agent"),
            workspace=options.get("workspace", ""),
            labels=options.get("labels"),
            title=options.get("title", ""),
            generate_title=options.get("generate_title", False),
            max_cost_micros=options.get("max_cost_micros"),
        )
        added = pb.Agent(
            model=options.get("model", ""),
            instructions=well_formed(options.get("instructions", "")),
            tools=[
                pb.ToolRef(name=t) if isinstance(t, str) else t for t in options.get("tools", ())
            ],
            caller_tools=map(caller_tool, options.get("functions", ())),
        )
        request.agent.MergeFrom(added)
        response = await self.call(self.turns.CreateSession, request)
        return AsyncSession(self, response.session.id, _handlers(options))

    def session(self, session_id: str, **options: Unpack[HandlerOptions]) -> "AsyncSession":
        """A session that exists already."""
        _check(options, HandlerOptions)
        return AsyncSession(self, session_id, _handlers(options))


class AsyncSession:
    def __init__(self, client: AsyncClient, session_id: str, handlers: Handlers) -> None:
        self.id = session_id
        self._client = client
        self._handlers = handlers

    async def start(self, input: Input, **options: Unpack[TurnOptions]) -> "AsyncRun":
        """Returns once the input is committed. The turn runs whether or not it is followed."""
        _check(options, TurnOptions)
        parts = map(_part, [input] if isinstance(input, str) else input)
        request = pb.StartTurnRequest(session_id=self.id, input=parts, **options)
        response = await self._client.call(self._client.turns.StartTurn, request)
        return AsyncRun(
            self._client, response.turn, self._handlers, response.after_sequence, response.input_id
        )

    async def run(self, input: Input, **options: Unpack[TurnOptions]) -> pb.Turn:
        """Returns the completed turn. Raises TurnFailed if it fails or is cancelled."""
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
        request = pb.GetSessionRequest(session_id=self.id)
        return (await self._client.call(self._client.turns.GetSession, request)).session

    async def history(self) -> list[pb.HistoryItem]:
        request = pb.ListHistoryRequest(session_id=self.id)
        return await self._client.list_all(self._client.turns.ListHistory, request, "items")


class AsyncRun:
    """A turn being followed. Iterating over it gives its updates, and answers its actions."""

    def __init__(
        self,
        client: AsyncClient,
        turn: pb.Turn,
        handlers: Handlers,
        after: int = 0,
        input_id: str = "",
    ) -> None:
        # As of the last update.
        self.turn = turn
        self.input_id = input_id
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
                    await self._resolve(request)
        except TurngateError as error:
            # If another's claim on an idempotent call lapses, an event brings us back here.
            if error.code not in _SOMEONE_ELSES:
                raise

    async def _resolve(self, request: pb.ResolveActionRequest) -> None:
        """A function has run by now, so an image that is refused must not cost its whole result."""
        try:
            await self._client.call(self._client.turns.ResolveAction, request)
        except TurngateError as error:
            images = [part for part in request.tool_result.content if part.HasField("blob")]
            if not images or error.code not in _REFUSED_CONTENT:
                raise
            for part in images:
                part.text = f"[An image is not shown: {error}]"
            await self._client.call(self._client.turns.ResolveAction, request)

    async def wait(self) -> pb.Turn:
        """Follow the turn to its end, whatever that is."""
        async for _ in self:
            pass
        assert self.turn.state in FINAL_STATES
        return self.turn

    async def result(self) -> pb.Turn:
        """Returns the completed turn. Raises TurnFailed if it fails or is cancelled."""
        if (turn := await self.wait()).state != pb.TURN_STATE_COMPLETED:
            raise TurnFailed(turn)
        return turn

    async def cancel(self, reason: str = "") -> pb.Turn:
        request = pb.CancelTurnRequest(turn_id=self.turn.id, reason=reason)
        return (await self._client.call(self._client.turns.CancelTurn, request)).turn
