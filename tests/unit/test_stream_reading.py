"""A busy worker leaves a provider's chunks in the socket until its next round."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager

import aiohttp
import pytest

from support.certificates import certificate
from support.providers import REQUEST
from support.waiting import until
from turngate.contracts.config import ProviderConfig
from turngate.providers.provider import Provider


def frame(text, finish=None):
    choice = {"delta": {"content": text}, "finish_reason": finish}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


@asynccontextmanager
async def resting_call(folder, scheme):
    """A call that has read its first chunk, its server's end, its deltas, and its one rest."""
    files, accepted = certificate(folder, "provider"), asyncio.Queue()
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    serving.load_cert_chain(*files)
    trusting = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=files[0]))
    server = await asyncio.start_server(
        lambda *ends: accepted.put_nowait(ends),
        *("127.0.0.1", 0),
        # A closing server waits this long for a client that is not reading to answer the end of TLS.
        **{"ssl": serving, "ssl_shutdown_timeout": 0.1} if scheme == "https" else {},
    )
    url = f"{scheme}://localhost:{server.sockets[0].getsockname()[1]}"
    async with server, aiohttp.ClientSession(connector=trusting) as http:
        provider = Provider(ProviderConfig(api="openai-chat", base_url=url), folder, http)
        deltas, rest = [], asyncio.get_running_loop().create_future()
        call = asyncio.create_task(
            provider.call(REQUEST, deltas.append, lambda: rest if len(deltas) == 1 else None)
        )
        reader, writer = await accepted.get()
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + frame("One "))
        await until(lambda: deltas)
        yield call, writer, deltas, rest


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_chunks_gather_in_the_socket_until_the_rest_is_over(tmp_path, scheme):
    async with resting_call(tmp_path, scheme) as (call, server, deltas, rest):
        server.write(frame("two"))
        # Loopback delivers at once, so a few passes of the loop would have read it.
        for _ in range(50):
            await asyncio.sleep(0)
        assert len(deltas) == 1
        rest.set_result(None)
        await until(lambda: len(deltas) == 2)
        server.write(frame("", "stop"))
        server.close()
        assert (await call).blocks[0].text == "One two"


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_reply_is_whole_although_its_server_closes_during_a_rest(tmp_path, scheme):
    async with resting_call(tmp_path, scheme) as (call, server, _, _):
        server.write(frame("two", "stop"))
        server.close()
        assert (await call).blocks[0].text == "One two"
