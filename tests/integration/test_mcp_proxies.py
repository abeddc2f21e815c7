"""MCP servers behind forward proxies and gateways."""

import asyncio
import json
import math
from contextlib import closing

from yarl import URL

from support.mcp import http_server, stdio_server
from support.waiting import seen, until
from turngate.testing import Call, Gate, Reply


async def identity(app, server):
    await app.run(Reply(calls=[Call("who_am_i")]), "Done", tools=[server])
    return json.loads(app.sim.requests[-1].last.text)


async def test_an_http_server_is_reached_through_the_proxy_unless_it_is_local(proxy, app):
    local = await http_server(app)
    remote = {"url": proxy.route("http://mcp.invalid", local["url"])}
    await app.reload(mcp={"local": local, "remote": remote})
    pid = (await identity(app, "local"))["pid"]
    assert proxy.requests == []
    assert (await identity(app, "remote"))["pid"] == pid
    assert proxy.hosts == {"mcp.invalid"}


async def test_a_stdio_server_inherits_the_proxy_except_for_loopback(proxy, deploy):
    app = await deploy(mcp={"local": stdio_server()})
    env = (await identity(app, "local"))["env"]
    assert (env["HTTPS_PROXY"], env["no_proxy"]) == (proxy.url, "localhost,127.0.0.1,::1")


async def test_a_call_is_not_sent_on_a_socket_that_the_server_is_about_to_close(app):
    upstream = URL((await http_server(app))["url"])
    clock, idle_seconds = asyncio.get_running_loop().time, 2

    async def gateway(reader, writer):
        """It closes an idle socket at the worst moment: just as the next request arrives."""
        answers, requests = await asyncio.open_connection(upstream.host, upstream.port)
        answered = math.inf

        async def pass_answers_on():
            nonlocal answered
            while data := await answers.read(2**16):
                writer.write(data)
                answered = clock()

        with closing(writer), closing(requests):
            passing = asyncio.create_task(pass_answers_on())
            while (data := await reader.read(2**16)) and clock() - answered < idle_seconds:
                requests.write(data)
            passing.cancel()

    async with await asyncio.start_server(gateway, "127.0.0.1") as server:
        url = upstream.with_port(server.sockets[0].getsockname()[1])
        await app.reload(mcp={"remote": {"url": str(url)}})
        app.sim.script(Reply("Wait.", [Call("who_am_i")], gate=(gate := Gate(1))), "Done")
        run = await (await app.session("remote")).start("go")
        await seen(run, "text_delta")
        listed = clock()
        await until(lambda: clock() - listed > idle_seconds)
        gate.open()
        await run.result()
    assert "pid" in app.sim.requests[-1].last.text
