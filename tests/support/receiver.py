"""A webhook receiver that checks signatures, and fails when it is told to."""

import base64
import json

from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

SECRET = "whsec_" + base64.b64encode(b"a secret for the tests' sinks").decode()


class Receiver:
    def __init__(self):
        self.accepted, self.attempts, self.forged = [], [], []
        self.status = lambda event: 204

    async def __aenter__(self):
        app = web.Application()
        app.add_routes([web.post("/events", self._take)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/events"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        assert self.forged == []

    def sink(self, **settings):
        return {"url": self.url, "secret_env": "SINK_SECRET", **settings}

    async def _take(self, request):
        self.body = body = await request.read()
        self.headers = request.headers
        try:
            Webhook(SECRET).verify(body, dict(request.headers))
        except WebhookVerificationError:
            self.forged.append(body)
            return web.Response(status=401)
        self.attempts.append(event := json.loads(body))
        if (status := self.status(event)) < 300:
            self.accepted.append(event)
        return web.Response(status=status)

    @property
    def events(self):
        """Each event once, in the order of first acceptance. A repeat must be identical."""
        first = {}
        for event in self.accepted:
            assert first.setdefault(event["id"], event) == event
        return list(first.values())
