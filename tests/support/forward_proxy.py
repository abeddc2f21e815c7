"""A forward proxy that demands a login, records what it is asked for, and serves `.invalid` names."""

import asyncio
import base64
import ssl
from contextlib import closing, suppress
from urllib.parse import quote, urlsplit

from .certificates import certificate

PASSWORD = "hush@/#hush"
LOGIN = base64.b64encode(f"agent:{PASSWORD}".encode()).decode()


class ForwardProxy:
    def __init__(self, folder):
        # Each is a method and a host, such as "CONNECT provider.invalid".
        self.requests = []
        # Everything that clients sent through tunnels, which only servers should read.
        self.tunnelled = b""
        # Sent in place of any answer, if set.
        self.refusal = None
        self.ca_file, key = certificate(folder, "proxied", ["provider.invalid", "s3.invalid"])
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._tls.load_cert_chain(self.ca_file, key)
        self._routes, self._tasks = {}, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url = f"http://agent:{quote(PASSWORD, safe='')}@{self.address}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks)

    def route(self, origin, local_url):
        """Serve a loopback URL as `origin`, and return its new URL. For https, the proxy adds TLS."""
        local, public = urlsplit(local_url), urlsplit(origin)
        self._routes[public.hostname] = local.port
        return origin + local.path

    @property
    def hosts(self):
        return {request.split()[1] for request in self.requests}

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with (
            suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError),
            closing(writer),
        ):
            head = await reader.readuntil(b"\r\n\r\n")
            method, target, _ = head.decode().split(" ", 2)
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            self.requests.append(f"{method} {url.hostname}")
            if self.refusal is not None:
                writer.write(self.refusal)
            elif f"proxy-authorization: basic {LOGIN}".lower() not in head.decode().lower():
                writer.write(answer("407 Proxy Authentication Required"))
            elif url.hostname not in self._routes:
                writer.write(answer("502 Bad Gateway"))
            else:
                await self._relay(reader, writer, method, url, head)

    async def _relay(self, reader, writer, method, url, head):
        port = self._routes[url.hostname]
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        if method == "CONNECT":
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            if url.port == 443:
                await writer.start_tls(self._tls)
        else:
            head = head.replace(f"http://{url.netloc}".encode(), b"", 1)
            head = head.replace(f"Host: {url.netloc}".encode(), b"Host: 127.0.0.1:%d" % port)
            # The server closes after one request, so that the next one is recorded too.
            if b"upgrade:" not in head.lower():
                head = head.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
            to_server.write(head)
        await asyncio.gather(
            self._pump(reader, to_server, is_recorded=method == "CONNECT"),
            self._pump(from_server, writer, is_recorded=False),
        )

    async def _pump(self, reader, writer, is_recorded):
        with suppress(OSError), closing(writer):
            while (data := await reader.read(2**16)) and not writer.is_closing():
                if is_recorded:
                    self.tunnelled += data
                writer.write(data)
                await writer.drain()


def answer(status):
    return f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
