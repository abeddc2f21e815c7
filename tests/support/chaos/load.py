"""A seeded mixed load of ordinary turns: tools, delegates, steering, cancels and tight budgets."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress

from turngate.client import TurngateError, pb
from turngate.contracts.errors import Outage
from turngate.testing import Call, Fault, Reply

from ..providers import APIS
from ..waiting import until

ACCOUNTS = ["roomy", "tight", "capped", "limited"]
WIDTH = 20
# Short enough for some claims to lapse during a fault.
LEASE_SECONDS = 2
PLENTY = 10**9
PROVIDER_FAULTS = ["server_error", "overloaded", "rate_limit", "drop", "end", "garbage", "stall"]


class Load:
    def __init__(self, app, clients, seed, turns):
        self.app, self.clients, self.turns = app, clients, turns
        self.effects = app.folder / "effects"
        self.started, self.ended = 0, 0
        self.provider_faults = 0
        self.turn_ids, self.input_ids = set(), set()
        # Each turn that was cancelled, with the input that it was started for.
        self.cancelled = {}
        self.limit_micros = 0
        # By session: what its watcher received, over all of its reconnections.
        self.received = {}
        # By session: the account and user whose it is.
        self.owners = {}
        self.charges, self._receipts = Counter(), itertools.count()
        self._model = random.Random(f"{seed} model")
        self._lanes = [random.Random(f"{seed} lane {lane}") for lane in range(WIDTH)]

    def provider_fault(self):
        if self._model.random() >= 0.06:
            return None
        self.provider_faults += 1
        return Fault(self._model.choice(PROVIDER_FAULTS), self._model.choice([0, 2]))

    def respond(self, request):
        chance = self._model
        calls = [
            *[Call("effect", {"log": str(self.effects)})] * 3,
            Call("remote__effect", {"log": str(self.effects)}),
            Call("whoami"),
            Call("screenshot", {"seed": chance.randrange(100)}),
            Call("long_output", {"lines": 400}),
            Call("delegate", {"agent": "helper", "task": "help"}),
            Call("charge"),
            Call("memory_write", {"name": "mine", "text": request.instructions.partition("\n")[0]}),
            Call("memory_read", {"names": ["mine"]}),
        ]
        offered = [call for call in calls if call.name in request.tools]
        count = chance.choice([0, 0, 0, 1, 1, 2]) if offered else 0
        text = [f"{chance.randrange(1000)} " for _ in range(chance.choice([4, 4, 12, 24]))]
        made = [
            Call("charge", {"receipt": next(self._receipts)}) if call.name == "charge" else call
            for call in (chance.choices(offered, k=count) if count else [])
        ]
        return Reply(text, made, delay=0.02, fault=self.provider_fault())

    async def charge(self, receipt: int) -> str:
        """A caller's function, which two replicas are ready to run."""
        self.charges[receipt] += 1
        await asyncio.sleep(0.05)
        return "charged"

    async def run(self):
        async with asyncio.TaskGroup() as group:
            for chance in self._lanes:
                group.create_task(self._lane(chance))

    def _take_turn(self):
        """Counted at once, so that no other lane takes it while its session is being made."""
        if is_left := self.started < self.turns:
            self.started += 1
        return is_left

    async def _lane(self, chance):
        while self._take_turn():
            account, user = chance.choice(ACCOUNTS), chance.choice(["ada", "bob"])
            client = self.clients[account]
            ask = pb.ToolRef(name="whoami", policy=pb.TOOL_POLICY_ASK)
            helper = {"name": "helper", "agent": {"tools": [{"name": "effect"}], "max_steps": 3}}
            tools = [
                "effect",
                "screenshot",
                "long_output",
                "memory_read",
                "memory_write",
                ask,
                *["remote"] * (chance.random() < 0.3),
            ]
            session = await client.create_session(
                agent=pb.Agent(model=chance.choice(APIS), sub_agents=[helper], max_steps=6),
                instructions=f"{account} {user}",
                tools=tools,
                functions=[self.charge],
                lease_seconds=LEASE_SECONDS,
                on_approval=lambda action: chance.random() < 0.7,
                generate_title=chance.random() < 0.2,
            )
            self.owners[session.id] = (account, user)
            replica = client.session(
                session.id, functions=[self.charge], lease_seconds=LEASE_SECONDS
            )
            async with asyncio.TaskGroup() as group:
                watching = self._watch(client, session.id, random.Random(chance.random()))
                watcher = group.create_task(watching)
                for number in range(chance.randint(1, 8)):
                    if number == 0 or self._take_turn():
                        await self._turn(session, replica, chance)
                await self._finish(session)
                watcher.cancel()

    async def fail_if_stuck(self, seconds=120):
        """Names the turns that have not ended, if none has for this long."""
        while True:
            ended = self.ended
            await asyncio.sleep(seconds)
            if self.ended == ended and self.ended < self.turns:
                rows = await self.app.sql(
                    "SELECT * FROM turns WHERE end_time IS NULL OR check_time IS NOT NULL"
                )
                raise AssertionError(
                    [{k: v for k, v in r.items() if k not in ("plan", "agent")} for r in rows]
                )

    async def _start(self, session, **options):
        while True:
            try:
                run = await session.start("go on", user=self.owners[session.id][1], **options)
            except TurngateError as error:
                # The tight account can be at exactly nothing until its next grant.
                if "no credit" not in str(error):
                    raise
                await asyncio.sleep(0.1)
            else:
                self.turn_ids.add(run.turn.id)
                self.input_ids.add(run.input_id)
                return run

    async def _turn(self, session, replica, chance):
        run = await self._start(session)
        following = asyncio.create_task((await replica.attach(run.turn.id)).wait())
        meddling = chance.choice([None] * 7 + ["cancel", "steer", "steer"])
        after = chance.randrange(3, 9)
        async for _ in run:
            if (after := after - 1) == 0 and meddling == "cancel":
                self.cancelled[run.turn.id] = run.input_id
                await run.cancel()
            elif after == 0 and meddling == "steer":
                await self._start(
                    session, if_busy=pb.IF_BUSY_STEER, priority=chance.choice([1, 2, 3])
                )
        await following
        self.ended += 1
        # Steering that came late has made a turn of its own.
        while active := (await session.get()).active_turn_id:
            await (await session.attach(active)).wait()

    async def _finish(self, session):
        last = (await session.get()).last_sequence
        await until(lambda: len(self.received[session.id]) >= last, seconds=300)

    async def _watch(self, client, session_id, chance):
        received = self.received[session_id] = []
        while True:
            stream = client.watch(session_id, received[-1].sequence if received else 0)
            async for event in stream:
                received.append(event)
                if chance.random() < 0.05:
                    break
            await stream.aclose()

    async def top_up(self):
        """The tight and the limited account get just enough for a few calls whenever they are short."""
        while True:
            with suppress(Outage):
                short = await self.app.sql(
                    "SELECT account_id FROM turns WHERE wait_line = 'budget'"
                    " UNION SELECT id FROM accounts WHERE balance_micros = 0"
                )
                for (account_id,) in short:
                    await (
                        self.app.grant(60_000, "tight")
                        if account_id == "tight"
                        else self.raise_limit()
                    )
            await asyncio.sleep(0.2)

    async def raise_limit(self):
        """It must have held until now."""
        [[taken]] = await self.app.sql(
            "SELECT $1 - balance_micros + held_micros FROM accounts WHERE id = 'limited'", PLENTY
        )
        assert taken <= self.limit_micros
        self.limit_micros += 60_000
        limit = pb.Limit(scope="LIMIT_SCOPE_ACCOUNT", meter="LIMIT_METER_COST")
        limit.period, limit.amount = pb.LIMIT_PERIOD_MONTH, self.limit_micros
        await self.app.as_admin("SetLimit", account_id="limited", limit=limit)
