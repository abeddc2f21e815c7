"""The benchmarks' model: a Chat Completions server that spends as little CPU as it can.

A model's name is its behaviour, as `CALLS-CHUNKS-MILLISECONDS`. Every call of a turn but the last
ends in a call of the first tool. With `-clock` added, each chunk is the time at which it was sent.
The model `obedient` gives the reply that its instructions spell out as JSON, and then says "Done".
"""

import asyncio
import itertools
import json
import sys
import time

import uvloop
from aiohttp import web

numbers = itertools.count()


def obey(body):
    instructions, *_, last = body["messages"]
    order = json.JSONDecoder().raw_decode(instructions["content"])[0]
    order = order if last["role"] == "user" else {}
    calls = [
        {"index": index, "id": f"call_{next(numbers)}", "function": function}
        for index, function in enumerate(order.get("calls", ()))
    ]
    delta = {"content": order.get("text", "Done"), "tool_calls": calls}
    choice = {"index": 0, "delta": delta, "finish_reason": "stop"}
    frame = {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    stream = f"data: {json.dumps(frame)}\n\ndata: [DONE]\n\n"
    return web.Response(text=stream, content_type="text/event-stream")


async def complete(request):
    body = await request.json()
    if body["model"] == "obedient":
        return obey(body)
    calls, chunks, milliseconds, *clock = body["model"].split("-")
    since_input = itertools.takewhile(lambda m: m["role"] != "user", reversed(body["messages"]))
    is_last = sum(message["role"] == "tool" for message in since_input) + 1 >= int(calls)
    number = next(numbers)

    def event(**fields):
        head = {"id": f"chatcmpl-{number}", "object": "chat.completion.chunk", "created": 1}
        return b"data: %b\n\n" % json.dumps(head | {"model": body["model"]} | fields).encode()

    def piece(finish_reason=None, **delta):
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    ending = piece("stop")
    if not is_last:
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"key":"a"}'}
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
        ending = piece(tool_calls=[call]) + piece("tool_calls")
    prompt = len(await request.read()) // 4
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": int(chunks),
        "total_tokens": prompt + int(chunks),
    }
    ending += event(choices=[], usage=usage) + b"data: [DONE]\n\n"
    words = [
        piece(role="assistant", content="word "),
        *[piece(content="word ")] * (int(chunks) - 1),
    ]

    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    if gap := int(milliseconds) / 1000:
        for word in words:
            await response.write(piece(content=f"{time.time()} ") if clock else word)
            await asyncio.sleep(gap)
    await response.write_eof(ending if gap else b"".join(words) + ending)
    return response


app = web.Application(client_max_size=2**28)
app.add_routes([web.post("/v1/chat/completions", complete), web.get("/", lambda _: web.Response())])
options = {"print": None, "access_log": None, "backlog": 4096, "shutdown_timeout": 0.1}
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), loop=uvloop.new_event_loop(), **options)
