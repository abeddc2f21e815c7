"""Responses over HTTP while workers, API processes and Postgres fail."""

import asyncio
import signal

import aiohttp
import pytest

from support.responses import check_stream, text_of
from support.waiting import until
from turngate.contracts.errors import Outage
from turngate.db.queries.event_pages import EventReader
from turngate.testing import Gate, Reply

BODY = {"model": "sim", "input": "go", "stream": True}


async def test_a_killed_worker_is_invisible_unless_its_text_has_gone_out_in_the_foreground(deploy):
    app = await deploy(worker=False)
    [worker], http, gates = await app.workers(1), app.http(), [Gate(1) for _ in range(3)]
    app.sim.script(*(Reply("void words", gate=gate) for gate in gates))
    app.sim.respond = lambda _: "The answer."
    whole = http.later()
    async with (
        http.events("POST", "/responses", BODY | {"background": True}) as background,
        http.events("POST", "/responses", BODY) as foreground,
    ):
        for events in (background, foreground):
            await events.until("response.output_text.delta")
        await asyncio.gather(*(gate.reached() for gate in gates))
        await app.kill(worker)
        await app.workers(1)
        resumed, failed = [
            check_stream(await events.until()) for events in (background, foreground)
        ]
    assert text_of(await whole) == text_of(resumed) == "The answer."
    assert (failed["status"], failed["error"]["code"], failed["output"]) == (
        "failed",
        "server_error",
        [],
    )
    records = [r for r in await app.usage() if r.turn_id == failed["turngate"]["turn_id"]]
    assert [(record.outcome, record.charged_micros) for record in records] == [("lost", 0)]


@pytest.mark.parametrize("is_cut_short", [False, True])
async def test_a_stopping_api_finishes_its_answers_or_else_says_that_it_has_not(
    deploy, is_cut_short
):
    app = await deploy(turns={"drain_seconds": None})
    api, gates = await app.spawn("api"), [Gate(1), Gate(1)]
    app.sim.script(*(Reply("one two", gate=gate) for gate in gates))
    http = app.http(url=api.http_url)
    whole = asyncio.create_task(http.refusal())
    await gates[0].reached()
    async with http.events("POST", "/responses", BODY) as events:
        await events.until("response.output_text.delta")
        api.send(signal.SIGTERM)

        async def is_closed():
            try:
                await http.ask("GET", "/models")
            except aiohttp.ClientConnectorError:
                return True

        await until(is_closed, ignoring=aiohttp.ClientError)
        if is_cut_short:
            api.send(signal.SIGTERM)
            with pytest.raises(aiohttp.ClientPayloadError):
                await events.until()
            assert ((await whole).status, (await whole).headers["x-should-retry"]) == (503, "true")
            whole = app.http().refusal(headers={"x-stainless-retry-count": "1"})
        for gate in gates:
            gate.open()
        assert is_cut_short or text_of(check_stream(await events.until())) == "one two"
    assert (text_of((await whole).body), len(app.sim.requests)) == ("one two", 2)
    await until(lambda: not api.is_running)


async def test_a_stream_rides_out_an_outage_of_postgres(app, monkeypatch):
    app.sim.script(Reply("one two", gate=(gate := Gate(1))))
    outages, read = [Outage("away")] * 2, EventReader.read

    async def failing(*arguments):
        if outages:
            raise outages.pop()
        return await read(*arguments)

    async with app.http().events("POST", "/responses", BODY) as events:
        await events.until("response.output_text.delta")
        monkeypatch.setattr(EventReader, "read", failing)
        gate.open()
        assert (text_of(check_stream(await events.until())), outages) == ("one two", [])
