"""The client, for code without an event loop. It runs the async one in a thread."""

import asyncio
import functools
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import nullcontext
from typing import ParamSpec, Self, TypeVar, Unpack

import grpc

from ..contracts import pb
from .aio import AsyncClient, AsyncRun, AsyncSession, Output
from .connection import Request, Response
from .handlers import Function
from .options import ForkOptions, HandlerOptions, Input, RedoOptions, SessionOptions, TurnOptions
from .signals import on_signals
from .updates import Update

T = TypeVar("T")
P = ParamSpec("P")


class _Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="turngate", daemon=True).start()

    def run(self, work: Awaitable[T]) -> T:
        async def awaited() -> T:
            return await work

        future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        # The loop closes a generator that is dropped before its end.
        while (item := self.run(anext(items, None))) is not None:
            yield item


_making_loop = threading.Lock()
_only_loop = functools.cache(_Loop)


def _loop() -> _Loop:
    """One for all clients: gRPC's asyncio layer works best with few loops."""
    with _making_loop:
        return _only_loop()


def _blocking(method: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(method)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        return _loop().run(method(*arguments, **options))

    return call


class Client:
    """Each method is the blocking form of AsyncClient's."""

    def __init__(
        self,
        address: str | None = None,
        api_key: str | None = None,
        *,
        credentials: grpc.ChannelCredentials | None = None,
        retry_seconds: float = 60,
    ) -> None:
        async def connect() -> AsyncClient:
            return AsyncClient(
                address, api_key, credentials=credentials, retry_seconds=retry_seconds
            )

        self._client = client = _loop().run(connect())
        self.turns, self.billing, self.admin = client.turns, client.billing, client.admin
        self.list_all = _blocking(client.list_all)
        self.list_sessions = _blocking(client.list_sessions)
        self.list_turns = _blocking(client.list_turns)
        self.put_agent = _blocking(client.put_agent)
        self.get_agent = _blocking(client.get_agent)
        self.list_agents = _blocking(client.list_agents)
        self.delete_agent = _blocking(client.delete_agent)
        self.list_notes = _blocking(client.list_notes)
        self.put_note = _blocking(client.put_note)
        self.delete_note = _blocking(client.delete_note)
        self.put_credential = _blocking(client.put_credential)
        self.list_credentials = _blocking(client.list_credentials)
        self.delete_credential = _blocking(client.delete_credential)
        self.erase_user = _blocking(client.erase_user)
        self.get_erasure = _blocking(client.get_erasure)
        self.list_grants = _blocking(client.list_grants)
        self.get_statement = _blocking(client.get_statement)
        self.void_grant = _blocking(client.void_grant)
        self.put_plan = _blocking(client.put_plan)
        self.get_plan = _blocking(client.get_plan)
        self.list_plans = _blocking(client.list_plans)
        self.list_files = _blocking(client.list_files)
        self.get_file = _blocking(client.get_file)
        self.create_schedule = _blocking(client.create_schedule)
        self.get_schedule = _blocking(client.get_schedule)
        self.list_schedules = _blocking(client.list_schedules)
        self.pause_schedule = _blocking(client.pause_schedule)
        self.resume_schedule = _blocking(client.resume_schedule)
        self.trigger_schedule = _blocking(client.trigger_schedule)
        self.delete_schedule = _blocking(client.delete_schedule)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        _loop().run(self._client.close())

    def call(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        return _loop().run(self._client.call(method, request))

    def watch(
        self, session_id: str, after_sequence: int = 0, turn_id: str = ""
    ) -> Generator[pb.Event, None, None]:
        return _loop().iterate(self._client.watch(session_id, after_sequence, turn_id))

    def watch_billing(
        self, cursor: str = "", account_id: str = ""
    ) -> Generator[pb.WatchBillingEventsResponse, None, None]:
        return _loop().iterate(self._client.watch_billing(cursor, account_id))

    def create_session(self, **options: Unpack[SessionOptions]) -> "Session":
        return Session(_loop().run(self._client.create_session(**options)))

    def session(self, session_id: str, **options: Unpack[HandlerOptions]) -> "Session":
        return Session(self._client.session(session_id, **options))

    def serve(
        self,
        functions: Sequence[Function],
        *,
        concurrency: int = 16,
        lease_seconds: float = 30,
        stop: threading.Event | None = None,
    ) -> None:
        """Run these caller's tools for all of the account's sessions, `concurrency` calls at a time.

        Once `stop` is set, or without one on SIGTERM or SIGINT, it finishes its calls and returns.
        """
        told, stopping = stop or threading.Event(), asyncio.Event()

        async def watch() -> None:
            # A thread that waited for the event could not be ended if the worker is refused.
            while not told.is_set():
                await asyncio.sleep(0.05)
            stopping.set()

        async def serve() -> None:
            watching = asyncio.create_task(watch())
            try:
                await self._client.serve(
                    functions, concurrency=concurrency, lease_seconds=lease_seconds, stop=stopping
                )
            finally:
                watching.cancel()

        with nullcontext() if stop else on_signals(told.set):
            _loop().run(serve())


class Session:
    def __init__(self, session: AsyncSession) -> None:
        self.id = session.id
        self._session = session
        self.get = _blocking(session.get)
        self.history = _blocking(session.history)
        self.update = _blocking(session.update)
        self.create_token = _blocking(session.create_token)
        self.delete = _blocking(session.delete)

    def start(self, input: Input, **options: Unpack[TurnOptions]) -> "Run":
        return Run(_loop().run(self._session.start(input, **options)))

    def run(self, input: Input, **options: Unpack[TurnOptions]) -> pb.Turn:
        return _loop().run(self._session.run(input, **options))

    def parse(self, input: Input, output: type[Output], **options: Unpack[TurnOptions]) -> Output:
        return _loop().run(self._session.parse(input, output, **options))

    def attach(self, turn_id: str) -> "Run":
        return Run(_loop().run(self._session.attach(turn_id)))

    def fork(self, before_turn_id: str = "", **options: Unpack[ForkOptions]) -> "Session":
        return Session(_loop().run(self._session.fork(before_turn_id, **options)))

    def edit(self, turn_id: str, input: Input, **options: Unpack[RedoOptions]) -> "Run":
        return Run(_loop().run(self._session.edit(turn_id, input, **options)))

    def regenerate(self, turn_id: str = "", **options: Unpack[RedoOptions]) -> "Run":
        return Run(_loop().run(self._session.regenerate(turn_id, **options)))


class Run:
    def __init__(self, run: AsyncRun) -> None:
        self.input_id = run.input_id
        self.session = Session(run.session)
        self._run = run

    @property
    def turn(self) -> pb.Turn:
        return self._run.turn

    def __iter__(self) -> Generator[Update, None, None]:
        return _loop().iterate(self._run.__aiter__())

    def wait(self) -> pb.Turn:
        return _loop().run(self._run.wait())

    def result(self) -> pb.Turn:
        return _loop().run(self._run.result())

    def cancel(self, reason: str = "") -> pb.Turn:
        return _loop().run(self._run.cancel(reason))
