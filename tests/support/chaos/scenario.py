"""A scenario plays one feature over and over beside the load, and then judges it from outside."""

import asyncio
import json
import random
import re
from collections import Counter

from turngate.client import pb
from turngate.contracts.errors import Outage
from turngate.testing import Call, Reply

from ..stored import everything_stored
from ..waiting import until
from .load import PLENTY

MODEL = "scripted"
UNKNOWN = "outcome of this call is unknown"
_ROUND_SECONDS = 400


def say(text):
    """An input that the model answers with this text."""
    return f"/say {json.dumps(text)}"


def scripted_reply(request, fault):
    """The model follows the last input: `say`, or `use` a tool and then repeat its result."""
    for message in reversed(request.messages):
        if message.role == "tool":
            return Reply(message.text or "nothing", delay=0.02, fault=fault)
        if order := re.search(r"^/(\w+) ", message.text, re.MULTILINE):
            given, _ = json.JSONDecoder().raw_decode(message.text, order.end())
            if order[1] == "say":
                return Reply(given, delay=0.02, fault=fault)
            return Reply("Calling it.", [Call(order[1], given)], delay=0.02, fault=fault)
    raise AssertionError(f"no order in {request.messages}")


class Scenario:
    # A run in which one of these never happened has not tested it.
    expected = ()

    def __init__(self, app, load, faults, seed):
        self.app, self.load, self.faults = app, load, faults
        self.name = type(self).__name__.lower()
        self.chance = random.Random(f"{seed} {self.name}")
        self.folder = app.folder / self.name
        self.folder.mkdir()
        self.seen = Counter()
        # The workflows whose histories `everything_stored` reads.
        self.workflow_ids = []

    @property
    def address(self):
        return "ipv4:" + ",".join(api.address for api in self.faults.apis)

    async def prepare(self):
        """Before the first fault."""
        key = (await self.app.new_account(self.name, PLENTY)).key
        self.client = self.app.connect(key, self.address, retry_seconds=300)

    async def run(self, is_over):
        """`is_over` is set once the load and the faults have ended."""
        self.is_over, number = is_over, 0
        while not is_over.is_set() or not all(self.seen[kind] for kind in self.expected):
            number += 1
            try:
                async with asyncio.timeout(_ROUND_SECONDS):
                    await self.play(number)
            except TimeoutError as error:
                raise AssertionError(f"round {number} of {self.name} is stuck") from error
        await self.finish()

    async def play(self, number):
        raise NotImplementedError

    async def finish(self):
        """Stop whatever would start more turns."""

    async def judge(self):
        """Once every turn has ended."""

    async def session(self, **options):
        return await self.client.create_session(model=MODEL, **options)

    async def everything_stored(self):
        return await everything_stored(self.app, self.workflow_ids, self.name)

    async def sql(self, query, *values):
        async def rows():
            return [await self.app.sql(query, *values)]

        return (await until(rows, ignoring=Outage))[0]

    async def until_or_end(self, condition, run):
        """Returns whether the condition came true before the turn ended."""
        following = asyncio.create_task(run.wait())
        await until(lambda: condition() or following.done(), seconds=_ROUND_SECONDS)
        following.cancel()
        await asyncio.wait([following])
        return run.turn.state != pb.TURN_STATE_COMPLETED and bool(condition())
