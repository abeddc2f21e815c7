"""A TCP proxy in front of Postgres that loses connections on request."""

import asyncio
from contextlib import closing, suppress
from urllib.parse import urlsplit

# A turn's progress. Outside a transaction, the statement that has it is also its commit.
PROGRESS = b'{"inbox":'


class PostgresProxy:
    def __init__(self, url):
        self._target = urlsplit(url)
        self._writers = set()
        # This many commits go through, and then their connections are cut before the answer.
        self.commits_to_lose = 0
        self.commits_lost = 0
        # While this is clear, Postgres's answers are held back.
        self.is_answering = asyncio.Event()
        self.is_answering.set()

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
        is_open = False
        with suppress(OSError), closing(writer):
            while (data := await reader.read(2**16)) and not writer.is_closing():
                if not client:
                    await self.is_answering.wait()
                writer.write(data)
                is_commit = b"COMMIT\0" in data or (PROGRESS in data and not is_open)
                is_open = b"BEGIN;" in data or (
                    is_open and not is_commit and b"ROLLBACK\0" not in data
                )
                if client and self.commits_to_lose and is_commit:
                    self.commits_to_lose -= 1
                    self.commits_lost += 1
                    client.close()
                await writer.drain()
