"""A load that goes on while processes and services are restarted."""

import asyncio

from turngate.client import pb
from turngate.testing import Call, Reply

from .tools import effects
from .waiting import until


class SteadyLoad:
    """Runs turns with a side effect until it is told to stop."""

    async def start(self, app):
        """Start two API processes and three workers, and the turns."""
        self.processes = await asyncio.gather(
            *(app.spawn(role) for role in ["api"] * 2 + ["worker"] * 3)
        )
        return await self.send_to(app, [api.address for api in self.processes[:2]])

    async def send_to(self, app, addresses):
        """Start the turns, on processes that are already up."""
        self.app, self.turns, self.is_over = app, [], False
        client = app.connect(app.client.key, "ipv4:" + ",".join(addresses), retry_seconds=300)
        effect = Call("effect", {"log": str(app.folder / "effects")})
        app.sim.respond = lambda r: Reply("a b c d", [effect] * (r.last.role == "user"), delay=0.1)
        self.lanes = asyncio.gather(*(self._lane(client) for _ in range(6)))
        await self.progress()
        return self

    async def _lane(self, client):
        while not self.is_over:
            self.turns.append(
                await (await (await client.create_session(tools=["effect"])).start("go")).wait()
            )

    async def progress(self):
        goal = len(self.turns) + 6
        await until(lambda: len(self.turns) >= goal or self.lanes.done())

    async def finish(self):
        await self.progress()
        self.is_over = True
        await self.lanes
        assert {turn.stop_reason for turn in self.turns} == {pb.STOP_REASON_ANSWERED}
        return effects(self.app.folder / "effects")
