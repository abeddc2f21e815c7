"""The routes under /v1/responses."""

import json
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from pydantic_core import to_json

from ....contracts import pb
from ....contracts.errors import Invalid, NotFound, Outage
from ....service.responses import ResponseRow
from .. import errors
from ..bodies import Json
from ..errors import HttpError
from ..exchange import Exchange, Follow, Handler
from . import items, parameters
from .inputs import Inputs
from .output import Output


class _Following(Follow):
    """A response, from a given one of its events to its end."""

    def __init__(self, row: ResponseRow, *, is_streamed: bool, starting_after: int = -1) -> None:
        super().__init__(
            pb.WatchEventsRequest(
                session_id=row.session_id, turn_id=row.turn_id, after_sequence=row.after_sequence
            )
        )
        self.is_streamed, self.output = is_streamed, Output(row)
        self._starting_after = starting_after

    def opening(self) -> bytes:
        wanted = [
            e for e in self.output.take_events() if e["sequence_number"] > self._starting_after
        ]
        return b"".join(map(_frame, wanted)) if self.is_streamed else b""

    async def feed(self, events: Sequence[pb.Event]) -> bytes:
        for event in events:
            self.output.add(event)
        self.is_over = bool(self.output.ending)
        return self.opening()

    def failure(self, error: HttpError) -> bytes:
        """OpenAI's own types have the error's fields in the event, and Open Responses under `error`."""
        body = error.body()
        return _frame(
            body | {"type": "error", "sequence_number": self.output.next_number, "error": body}
        )

    @property
    def kept_bytes(self) -> int:
        return self.output.kept_bytes


class _Foreground(_Following):
    """For the request that made it, which is refused if it fails."""

    def __init__(
        self, exchange: Exchange, row: ResponseRow, *, is_streamed: bool, may_repeat: bool
    ) -> None:
        super().__init__(row, is_streamed=is_streamed)
        self._responses, self._sdk_try = exchange.service.responses, exchange.sdk_try
        self._row, self._may_repeat = row, may_repeat

    @property
    def may_be_refused(self) -> bool:
        return not self.output.has_begun

    def result(self) -> Json:
        if error := _failure_of(self.output, may_repeat=self._may_repeat):
            self._sdk_try.has_no_turn = True
            raise error
        return self.output.response()

    async def abandoned(self) -> None:
        # Nobody could read the rest. A client that was not streaming may yet send its request again.
        if self.is_streamed and not self._row.is_stored:
            with suppress(NotFound):
                await self._responses.cancel(self._row, "its client hung up")


def _frame(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))


def _failure_of(output: Output, *, may_repeat: bool) -> HttpError | None:
    """A retry makes a new turn, so none is asked for once a tool may have had its effect."""
    if not output.ending or output.status != "failed":
        return None
    error = errors.of_failure(output.ending.failure)
    return replace(
        error, is_retryable=error.is_retryable and may_repeat and not output.may_have_effects
    )


async def _so_far(exchange: Exchange, row: ResponseRow) -> Output:
    output = Output(row)
    async with aclosing(exchange.service.responses.events_so_far(row)) as pages:
        async for events in pages:
            for event in events:
                output.add(event)
            output.take_events()
            if output.ending:
                break
    return output


async def create(exchange: Exchange) -> Json | Follow:
    body = parameters.checked(await exchange.body())
    if body.stream or not body.background:
        exchange.count_as_stream()
    # A repeat would get the same response under its key, and would add its input to a conversation twice.
    may_repeat = not (exchange.request_id or body.conversation)
    row = await _made_before(exchange, may_repeat=may_repeat) or await _accept(exchange, body)
    if not body.background:
        return _Foreground(exchange, row, is_streamed=body.stream, may_repeat=may_repeat)
    return (
        _Following(row, is_streamed=True)
        if body.stream
        else (await _so_far(exchange, row)).response()
    )


async def _made_before(exchange: Exchange, *, may_repeat: bool) -> ResponseRow | None:
    """For a retry: the response of an earlier try, unless that has come to nothing."""
    sdk_try = exchange.sdk_try
    if not sdk_try.is_retry or await sdk_try.follows_refusal():
        return None
    responses = exchange.service.responses
    if not (
        row := await responses.first_try(exchange.digest, sdk_try.timeout_seconds, exchange.caller)
    ):
        return None
    output = await _so_far(exchange, row)
    error = _failure_of(output, may_repeat=may_repeat)
    was_hung_up_on = output.status == "cancelled" and not (row.is_stored or output.may_have_effects)
    return None if was_hung_up_on or (error and error.is_retryable) else row


async def _accept(exchange: Exchange, body: parameters.Body) -> ResponseRow:
    exchange.sdk_try.has_no_turn = True
    inputs = Inputs(exchange)
    await inputs.read("input", body.input)
    if not (inputs.items or body.conversation or body.previous_response_id or body.instructions):
        raise Invalid("input", "is blank")
    input_json = to_json(inputs.echo if body.store else []).decode()
    asked = parameters.asked(body, inputs.items, input_json, exchange.request_id, exchange.digest)
    try:
        row = await exchange.service.responses.create(asked, exchange.caller)
    except Invalid as error:
        raise parameters.renamed(error) from None
    except Outage:
        # The commit may have gone through.
        exchange.sdk_try.has_no_turn = False
        raise
    exchange.sdk_try.has_no_turn = False
    return row


async def _named(exchange: Exchange) -> ResponseRow:
    return await exchange.service.responses.find(exchange.path("response_id"), exchange.caller)


async def retrieve(exchange: Exchange) -> Json | Follow:
    row = await _named(exchange)
    if exchange.query("stream").lower() != "true":
        return (await _so_far(exchange, row)).response()
    exchange.count_as_stream()
    if not await exchange.service.responses.has_deltas(row):
        raise Invalid("stream", "this response is too old to be streamed; retrieve it whole")
    return _Following(
        row, is_streamed=True, starting_after=exchange.number("starting_after", -1, -1, 2**62)
    )


async def cancel(exchange: Exchange) -> Json:
    row = await _named(exchange)
    await exchange.service.responses.cancel(row, "cancelled by its caller")
    return (await _so_far(exchange, row)).response()


async def delete(exchange: Exchange) -> Json:
    row = await _named(exchange)
    await exchange.service.responses.delete(row)
    return {"id": row.id, "object": "response.deleted", "deleted": True}


async def input_items(exchange: Exchange) -> Json:
    count, newest_first, after = items.list_query(exchange)
    found = json.loads(await exchange.service.responses.input_json(await _named(exchange)))
    return items.page_of(items.following(found[::-1] if newest_first else found, after), count)


_ONE = "/v1/responses/{response_id}"
ROUTES: dict[tuple[str, str], Handler] = {
    ("POST", "/v1/responses"): create,
    ("GET", _ONE): retrieve,
    ("DELETE", _ONE): delete,
    ("POST", f"{_ONE}/cancel"): cancel,
    ("GET", f"{_ONE}/input_items"): input_items,
}
