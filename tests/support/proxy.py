"""A TCP proxy in front of Postgres that loses connections on request."""

import asyncio
from contextlib import closing, suppress
from urllib.parse import urlsplit

# The end of an ordinary transaction, and a turn's progress as an optimistic one sends it.
COMMITS = (b"COMMIT\0", b'{"inbox":')


class PostgresProxy:
    def __init__(self, url):
        self._target = urlsplit(url)
        self._writers = set()
        # This many commits go through, and then their connections are cut before the answer.
        self.commits_to_lose = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._target.geturl().replace(f":{self._target.port}/", f":{port}/")
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.drop_all()

    def drop_all(self):
        for writer in self._writers:
            writer.close()

    async def _serve(self, from_client, to_client):
        with suppress(OSError), closing(to_client):
            from_server, to_server = await asyncio.open_connection(
                self._target.hostname, self._target.port
            )
            self._writers |= {to_client, to_server}
            await asyncio.gather(
                self._pump(from_client, to_server, to_client),
                self._pump(from_server, to_client, None),
            )
            self._writers -= {to_client, to_server}

    async def _pump(self, reader, writer, client):
        with suppress(OSError), closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)
                if client and self.commits_to_lose and any(mark in data for mark in COMMITS):
                    self.commits_to_lose -= 1
                    client.close()
                await writer.drain()
