"""The scenario of a tenant who sends the most expensive input that the limits allow."""

import asyncio
import json

from turngate.client import File, Image, pb

from ..files import pdf_bomb
from ..release import use
from ..tools import picture
from ..waiting import refused, until
from .scenario import Scenario, say

MODEL = "vast"
TURNS_BETWEEN_CASES = 100


class Greedy(Scenario):
    """Each case must end as the docs say. That the neighbours' turns end too is the load's to judge."""

    async def prepare(self):
        await super().prepare()
        cases = [name for name in vars(Greedy) if name.startswith("send_")]
        self.expected = self.chance.sample(cases, len(cases))
        self.turns_between = min(TURNS_BETWEEN_CASES, self.load.turns // len(cases))
        self.image = Image(await asyncio.to_thread(picture, 8000, 8000))

    async def play(self, number):
        due, case = (
            self.load.started + self.turns_between,
            self.expected[number % len(self.expected)],
        )
        await getattr(self, case)()
        self.seen[case] += 1
        await until(lambda: self.load.started >= due or self.is_over.is_set(), seconds=None)

    async def _turn(self, input, **agent):
        session = await self.client.create_session(agent=pb.Agent(model=MODEL, **agent))
        return await (await session.start(input)).wait()

    async def send_doubling_schema(self):
        twice = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
        schema = json.dumps({"$ref": "#/$defs/0", "$defs": twice | {"40": {}}})
        turn = await self._turn(say("{}"), output_schema_json=schema)
        assert turn.failure.code == "output_invalid", turn

    async def send_unique_items(self):
        answer = json.dumps([{"n": number} for number in range(6000)])
        turn = await self._turn(say([answer]), output_schema_json='{"uniqueItems": true}')
        assert turn.output == answer or turn.failure.code == "output_invalid", turn.failure

    async def send_largest_images(self):
        assert (await self._turn([say("seen"), *[self.image] * 4])).output == "seen"

    async def send_largest_inputs(self):
        turns = await asyncio.gather(*(self._turn([say("read"), "x" * 900_000]) for _ in range(4)))
        assert {turn.output for turn in turns} == {"read"}

    async def send_oversized_requests(self):
        session = await self.session()
        for _ in range(3):
            with refused("INVALID_ARGUMENT"):
                await session.start("x" * 30_000_000)

    async def send_pdf_bomb(self):
        turn = await self._turn(
            [say("opened"), File(await asyncio.to_thread(pdf_bomb), "bomb.pdf")]
        )
        assert turn.output == "opened", turn

    async def send_fork_bomb_and_flood(self):
        # The flood is one word, because the model repeats it a word at a time.
        bomb = use("shell", command="f() { f | f & }; f; exec tr '\\0' y </dev/zero")
        turn = await self._turn(bomb, tools=[{"name": "box"}])
        assert "The command was stopped at its limit" in turn.output, turn
