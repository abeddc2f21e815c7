"""The reference turn over HTTP, against the same over gRPC."""

import asyncio
import json

import aiohttp
from comparison import AFTERMATH_SECONDS, WARMING_SECONDS, cpu_in_turns, keep_busy
from rig import PACED, REFERENCE, Turngate

from turngate.client import pb


class OverHttp(Turngate):
    """Each turn is a streamed response of a stored agent, which has the reference tool."""

    async def __aenter__(self):
        await super().__aenter__()
        for model in (REFERENCE, PACED):
            await self.client.put_agent(
                f"agent-{model}", pb.Agent(model=model, tools=[{"name": "lookup"}])
            )
        self.http = aiohttp.ClientSession(
            f"http://{self.http_address}",
            headers={"authorization": f"Bearer {self.key}"},
            connector=aiohttp.TCPConnector(limit=0),
        )
        return self

    async def __aexit__(self, *_):
        await self.http.close()
        await super().__aexit__()

    async def turn(self, model=REFERENCE):
        body = {"model": f"agent-{model}", "input": "go", "stream": True}
        async with self.http.post("/v1/responses", json=body) as response:
            *_, last, _done = (await response.read()).split(b"data: ")
        answer = json.loads(last)["response"]["output"][-1]["content"][0]["text"]
        assert answer == "word " * int(model.split("-")[1]), last


async def over_http(rig):
    async with OverHttp(rig) as http, Turngate(rig) as grpc:
        systems = {"HTTP": http, "gRPC": grpc}
        for system in systems.values():
            await keep_busy(system, REFERENCE, 16, WARMING_SECONDS)
        await asyncio.sleep(AFTERMATH_SECONDS)
        for what, model, width in (
            ("32 at once", REFERENCE, 32),
            ("paced, 100 at once", PACED, 100),
        ):
            ours, usual = (await cpu_in_turns(systems, model, width, rounds=3)).values()
            print(
                f"CPU over HTTP, {what}: {ours:.0f} ms against {usual:.0f} ms ({ours / usual:.2f})"
            )
