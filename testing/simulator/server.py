"""The simulator's HTTP and WebSocket server."""

import asyncio
import json
import logging
import re
import secrets
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from typing import Self

from aiohttp import WSMsgType, web

from ...contracts.config import Api, Dialect
from . import conversations, frames, vendors
from .script import Fault, Json, Reply, Request, Tokens

Scripted = Reply | Fault | str
Send = Callable[[Json | str | None], Awaitable[None]]
_PATHS: dict[str, Api] = {
    "/v1/chat/completions": "openai-chat",
    "/v1/responses": "openai-responses",
    "/v1/completions": "openai-completions",
    "/v1/messages": "anthropic",
}


class Simulator:
    """A provider on loopback, in a thread of its own, for as long as it is entered.

    It answers with what `script` has queued, and after that with `respond(request)`.
    """

    def __init__(self, *script: Scripted, port: int = 0) -> None:
        self.reset()
        self.script(*script)
        self.url = ""
        self._port = port
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="simulator", daemon=True
        )
        app = web.Application(client_max_size=2**28)
        app.add_routes([web.post(path, partial(self._post, api)) for path, api in _PATHS.items()])
        app.add_routes(
            [web.get("/v1/responses", self._socket), web.get("/v1/models", self._models)]
        )
        app.add_routes([web.get("/api/ps", self._loaded), web.post("/api/generate", self._load)])
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )

    def reset(self) -> None:
        self.requests: list[Request] = []
        self.respond: Callable[[Request], Scripted] = lambda request: (
            f"You said: {request.last.text}"
        )
        # A longer prompt is refused as an overflow, or in Ollama's dialect, silently truncated.
        self.context_window: int | None = None
        # On OpenAI's protocols, the vendor whose further rules it enforces.
        self.dialect: Dialect = "generic"
        # OpenAI gives reasoning summaries only to organisations that it has verified.
        self.is_verified = True
        self.accepts_websockets = True
        # Answer every `previous_response_id` as a server that has lost it.
        self.forgets_responses = False
        self._script: deque[Scripted] = deque()
        self._loaded_models: set[str] = set()

    def script(self, *replies: Scripted) -> None:
        self._script.extend(replies)

    def config(self, api: Api = "openai-chat") -> str:
        """TOML for a provider and a model that are both called `simulated`.

        The model's table comes last, so that `openai-completions` can add its `chat_template`.
        """
        return f"""
[providers.simulated]
api = "{api}"
base_url = "{self.url}"

[models.simulated]
provider = "simulated"
context_window = {self.context_window or 128_000}
price = {{ input = 1.0, output = 5.0, cache_read = 0.1, cache_write = 1.25 }}
"""

    def __enter__(self) -> Self:
        async def listen() -> None:
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096).start()

        self._thread.start()
        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response(
            {"data": [{"id": "simulated", "max_model_len": self.context_window}]}
        )

    async def _loaded(self, _: web.Request) -> web.Response:
        if self.dialect != "ollama":
            raise web.HTTPNotFound
        window = self.context_window
        models = [{"name": f"{n}:latest", "context_length": window} for n in self._loaded_models]
        return web.json_response({"models": models})

    async def _load(self, http: web.Request) -> web.Response:
        self._loaded_models.add((await http.json())["model"])
        return web.json_response({"done": True, "done_reason": "load"})

    def _decide(self, request: Request, earlier_input: list[Json]) -> frames.Answer | Fault:
        request.response_id = f"resp_{secrets.token_hex(12)}"
        try:
            conversations.read(request, earlier_input)
            vendors.check(request, self.dialect, self.is_verified)
        except conversations.Malformed as problem:
            request.rejection, request.rejected_field = problem.message, problem.field
        except ValueError as problem:
            request.rejection = str(problem)
        self.requests.append(request)
        if request.rejection:
            return Fault("invalid")
        if self.context_window and request.prompt_tokens > self.context_window:
            if self.dialect != "ollama":
                return Fault("overflow")
            vendors.truncate_as_ollama(request, self.context_window)
        scripted = self._script.popleft() if self._script else self.respond(request)
        if isinstance(scripted, Fault):
            return (
                scripted if frames.is_error(scripted) else _answer(request, Reply(fault=scripted))
            )
        return _answer(request, Reply(scripted) if isinstance(scripted, str) else scripted)

    async def _post(self, api: Api, http: web.Request) -> web.StreamResponse:
        data = await http.read()
        request = Request(api, "http", json.loads(data), len(data), http.headers, http.query)
        request.peer = _peer(http)
        try:
            if isinstance(answer := self._decide(request, []), Fault):
                status, body = frames.error(request, answer)
                return web.json_response(body, status=status, headers=_retry_after(answer))
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(http)

            async def send(frame: Json | str | None) -> None:
                name = (
                    f"event: {frame['type']}\n"
                    if isinstance(frame, dict) and "type" in frame
                    else ""
                )
                data = json.dumps(frame) if isinstance(frame, dict) else frame
                await response.write(f"{name}data: {data}\n\n".encode() if data else b": alive\n\n")

            if await _play(answer, send, http) and api in ("openai-chat", "openai-completions"):
                await send("[DONE]")
            return response
        except ConnectionError:
            return web.Response()
        finally:
            request.is_over = True

    async def _socket(self, http: web.Request) -> web.StreamResponse:
        if not self.accepts_websockets:
            raise web.HTTPNotFound
        socket = web.WebSocketResponse(max_msg_size=2**28, compress=False)
        await socket.prepare(http)
        remembered: dict[str, list[Json]] = {}
        playing: asyncio.Task[None] | None = None
        try:
            # Reading goes on during a response, so that a close is noticed at once.
            async for message in socket:
                if message.type is WSMsgType.TEXT:
                    body = json.loads(message.data)
                    request = Request(
                        "openai-responses",
                        "websocket",
                        body,
                        len(message.data),
                        http.headers,
                        http.query,
                        peer=_peer(http),
                    )
                    playing = asyncio.create_task(self._respond(socket, http, request, remembered))
        finally:
            if playing:
                playing.cancel()
        return socket

    async def _respond(
        self,
        socket: web.WebSocketResponse,
        http: web.Request,
        request: Request,
        remembered: dict[str, list[Json]],
    ) -> None:
        previous = request.body.get("previous_response_id")
        earlier = remembered.pop(previous, None) if previous else []
        remembered.clear()

        async def send(frame: Json | str | None) -> None:
            if isinstance(frame, dict) and frame.get("type") == "response.completed":
                output = [
                    i
                    for i in frame["response"]["output"]
                    if i["type"] in ("message", "reasoning", "function_call")
                ]
                said = [
                    {name: value for name, value in item.items() if name != "id"} for item in output
                ]
                remembered[request.response_id] = [*(earlier or ()), *request.body["input"], *said]
            await socket.send_str(frame if isinstance(frame, str) else json.dumps(frame))

        try:
            if earlier is None or (previous and self.forgets_responses):
                self.requests.append(request)
                error = {
                    "code": "previous_response_not_found",
                    "type": "invalid_request_error",
                    "message": "Not found.",
                }
                await send({"type": "error", "status": 400, "error": error})
            elif isinstance(answer := self._decide(request, earlier), Fault):
                status, body = frames.error(request, answer)
                await send(
                    {
                        "type": "error",
                        "status": status,
                        "error": body["error"] | {"headers": _retry_after(answer)},
                    }
                )
            elif not await _play(answer, send, http):
                await socket.close()
        except ConnectionError:
            pass
        except Exception:
            # A script that raises must not look like a model that stalls.
            logging.getLogger(__name__).exception("the script failed")
            await socket.close()
        finally:
            request.is_over = True


def _peer(http: web.Request) -> object:
    return http.transport and http.transport.get_extra_info("peername")


def _retry_after(fault: Fault) -> dict[str, str]:
    return {} if fault.retry_after is None else {"retry-after": f"{fault.retry_after:g}"}


def _answer(request: Request, reply: Reply) -> frames.Answer:
    chunks = (
        re.findall(r"\s*\S+\s*|\s+", reply.text) if isinstance(reply.text, str) else [*reply.text]
    )
    calls = [
        replace(c, id=f"call_{secrets.token_hex(8)}") if c.id is None else replace(c)
        for c in reply.calls
    ]
    if not isinstance(reply.usage, str):
        return frames.Answer(request, reply, chunks, calls, reply.usage, reply.finish)

    def tokens(*texts: str) -> int:
        return -(-len("".join(texts).encode(errors="replace")) // 4)

    finish, cap = reply.finish, request.max_output_tokens
    output = tokens(reply.reasoning, *chunks, *(call.text for call in calls))
    if cap and output > cap:
        sizes = accumulate(len(chunk.encode(errors="replace")) for chunk in chunks)
        chunks = [chunk for chunk, size in zip(chunks, sizes, strict=True) if size <= 4 * cap]
        calls, finish, output = [], "length", cap
    usage = Tokens(request.prompt_tokens, output, reasoning=min(tokens(reply.reasoning), output))
    return frames.Answer(request, reply, chunks, calls, usage, finish)


async def _play(answer: frames.Answer, send: Send, http: web.Request) -> bool:
    """Returns whether the stream was sent to its end."""
    request, reply = answer.request, answer.reply
    numbers = count()
    for frame in answer.frames():
        if isinstance(frame, dict):
            is_numbered = request.api == "openai-responses"
            await send(frame | {"sequence_number": next(numbers)} if is_numbered else frame)
            continue
        if reply.gate and reply.gate.after == frame:
            await reply.gate._pass()
        if reply.fault and reply.fault.after == frame:
            await _misbehave(request, reply.fault, send, http)
            return False
        if frame == "calls":
            request.usage = answer.usage
        elif reply.delay:
            await asyncio.sleep(reply.delay)
    return True


async def _misbehave(request: Request, fault: Fault, send: Send, http: web.Request) -> None:
    if frames.is_error(fault):
        _, body = frames.error(request, fault)
        if request.api == "openai-responses":
            body = {"type": "response.failed", "response": {"id": request.response_id, **body}}
        await send(body)
    elif fault.kind == "garbage":
        await send('{"broken": ')
    elif fault.kind == "drop" and http.transport:
        http.transport.close()
    while fault.kind in ("stall", "keep_alive"):
        await asyncio.sleep(0.02)
        if fault.kind == "keep_alive":
            await send(frames.keep_alive(request.api))
