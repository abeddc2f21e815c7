"""MCP servers and forward proxies."""

import json

from support.mcp import http_server, stdio_server
from turngate.testing import Call, Reply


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
