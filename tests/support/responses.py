"""Plain HTTP against a deployment, and the checks that every response and event must pass."""

import asyncio
import copy
import json
from contextlib import asynccontextmanager
from typing import Annotated, NamedTuple, Union

import aiohttp
from openai.types.responses import Response, ResponseStreamEvent
from openresponses_types import types as open_responses
from pydantic import Field, TypeAdapter

from turngate.api.http.responses.output import Output

_OPENAI_EVENT = TypeAdapter(ResponseStreamEvent)
_OPEN_EVENTS = tuple(
    kind for name, kind in vars(open_responses).items() if name.endswith("StreamingEvent")
)
_OPEN_EVENT = TypeAdapter(Annotated[Union[_OPEN_EVENTS], Field(union_mode="left_to_right")])  # noqa: UP007


def _for_open_responses(response):
    """Its schema has no item for an approval, and allows only null where OpenAI's needs a JSON Schema."""
    response = copy.deepcopy(response)
    response["output"] = [i for i in response["output"] if i["type"] != "mcp_approval_request"]
    if "schema" in response["text"]["format"]:
        response["text"]["format"]["schema"] = None
    return response


def check_response(response):
    Response.model_validate_json(json.dumps(response), strict=True)
    open_responses.ResponseResource.model_validate(_for_open_responses(response))


def check_event(event):
    assert _OPENAI_EVENT.validate_json(json.dumps(event), strict=True).type == event["type"]
    if "response" in event:
        event = event | {"response": _for_open_responses(event["response"])}
    if event.get("item", {}).get("type") != "mcp_approval_request":
        _OPEN_EVENT.validate_python(event)


def check_stream(events):
    """A whole stream is in order, and its final response has each item that was not void. Returns that."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    deltas, done = {}, {}
    for event in events[1:-1]:
        kind, index = event["type"], event.get("output_index")
        if kind == "response.output_item.added":
            assert index == len(deltas)
            deltas[index] = ""
        elif index is not None:
            assert index in deltas and index not in done
            deltas[index] += event.get("delta", "")
            if kind.endswith(("text.done", "arguments.done")):
                assert event.get("text", event.get("arguments")) == deltas[index]
            if kind == "response.output_item.done":
                done[index] = event["item"]
    final = events[-1]["response"]
    assert done.keys() == deltas.keys()
    assert final["output"] == [item for _, item in sorted(done.items()) if item in final["output"]]
    left_out = [item for item in done.values() if item not in final["output"]]
    assert all(item["status"] == "incomplete" or item["type"] == "reasoning" for item in left_out)
    return final


def checking_all_output(monkeypatch):
    """Returns a function that validates whatever the API of this process has made since."""
    events, responses, take, make = [], [], Output.take_events, Output.response

    def recorded(method, keep):
        return lambda self: (result := method(self), keep(copy.deepcopy(result)))[0]

    monkeypatch.setattr(Output, "take_events", recorded(take, events.extend))
    monkeypatch.setattr(Output, "response", recorded(make, responses.append))

    def check():
        for event in events:
            check_event(event)
        for response in responses:
            check_response(response)

    return check


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for message in messages for part in message["content"])


class Answer(NamedTuple):
    status: int
    body: object
    headers: object

    @property
    def error(self):
        assert self.body["error"].keys() == {"message", "type", "param", "code"}
        return self.body["error"]


class Events:
    """The data of a stream's events, as they come."""

    def __init__(self, response):
        self.response, self.seen, self.is_done = response, [], False

    async def until(self, *kinds):
        """Read up to an event of one of these types, or to the end."""
        while line := await self.response.content.readline(max_line_length=2**24):
            if line == b"data: [DONE]\n":
                self.is_done = True
            elif line.startswith(b"data: "):
                self.seen.append(json.loads(line[6:]))
                if self.seen[-1]["type"] in kinds:
                    break
        return self.seen


class Http:
    def __init__(self, url, key, **options):
        self.url, self._key, self._options = url, key, options

    @asynccontextmanager
    async def open(self, method, path, body=None, headers=None, **options):
        headers = {"authorization": f"Bearer {self._key}", **(headers or {})}
        timeout = aiohttp.ClientTimeout(total=None)
        async with (
            aiohttp.ClientSession(timeout=timeout) as session,
            session.request(
                method,
                f"{self.url}/v1{path}",
                json=body,
                headers=headers,
                **self._options,
                **options,
            ) as response,
        ):
            yield response

    async def ask(self, method, path, body=None, **options):
        async with self.open(method, path, body, **options) as response:
            is_json = response.content_type == "application/json"
            return Answer(
                response.status,
                await (response.json() if is_json else response.read()),
                response.headers,
            )

    async def ok(self, method, path, body=None, **options):
        answer = await self.ask(method, path, body, **options)
        assert answer.status == 200, answer.body
        return answer.body

    @asynccontextmanager
    async def events(self, method, path, body=None, **options):
        async with self.open(method, path, body, **options) as response:
            assert response.status == 200, await response.text()
            yield Events(response)

    async def all_events(self, method, path, body=None, **options):
        async with self.events(method, path, body, **options) as events:
            await events.until()
            assert events.is_done
            return events.seen

    async def create(self, input="go", **body):
        """The response, from its stream if one is asked for."""
        body = {"model": "sim", "input": input} | body
        if body.get("stream"):
            return check_stream(await self.all_events("POST", "/responses", body))
        return await self.ok("POST", "/responses", body)

    def later(self, input="go", **body):
        return asyncio.create_task(self.create(input, **body))

    async def refusal(self, input="go", headers=None, **body):
        return await self.ask(
            "POST", "/responses", {"model": "sim", "input": input} | body, headers=headers
        )
