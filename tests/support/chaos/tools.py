"""Scenarios of tools with state outside the turn: tool workers, credentials, sandboxes and jobs."""

import asyncio
import signal
from collections import Counter
from itertools import pairwise

from turngate.client import caller_tool, pb

from .. import tool_worker
from ..forking import Forked
from ..jobs import noted
from ..release import use
from ..sandbox import content
from ..stored import places_of
from ..tools import effects
from ..waiting import until
from .load import LEASE_SECONDS
from .scenario import UNKNOWN, Scenario


class ToolWorkers(Scenario):
    """Two processes serve a function. In every third round both are killed while one runs it."""

    expected = ("answered", "killed in a call")

    async def prepare(self):
        await super().prepare()
        env = self.app.environ(TURNGATE_ADDRESS=self.address, TURNGATE_API_KEY=self.client.key)
        command, options = ["support.tool_worker", str(LEASE_SECONDS)], {"cwd": self.folder}
        self.workers = [
            Forked("tools", command, self.folder / f"{number}.log", env=env, options=options)
            for number in range(2)
        ]
        self.app.processes += self.workers
        self.outputs = {}
        await self._restart()

    async def _restart(self):
        for worker in self.workers:
            await asyncio.to_thread(worker.stop, signal.SIGKILL)
            await asyncio.to_thread(worker.start)

    async def play(self, number):
        log, go = self.folder / f"{number}.effects", self.folder / f"{number}.go"
        session = await self.session(agent=pb.Agent(caller_tools=[caller_tool(tool_worker.refund)]))
        run = await session.start(use("refund", log=str(log), wait_for=str(go)))
        if number % 3 == 2 and await self.until_or_end(lambda: effects(log), run):
            await self._restart()
            self.seen["killed in a call"] += 1
        go.touch()
        self.outputs[log] = (await run.result()).output
        self.seen["answered"] += self.outputs[log] == "refunded"

    async def judge(self):
        for log, output in self.outputs.items():
            runs = len(effects(log))
            assert runs == 1 if output == "refunded" else (UNKNOWN in output and runs <= 1), output


class Credentials(Scenario):
    """Two users' tokens last two seconds, and the server revokes them if one is refreshed twice."""

    expected = ("answered", "refreshes")
    users = ("grace", "edsger")

    def __init__(self, *usual, calendar):
        super().__init__(*usual)
        self.calendar, calendar.expires_in = calendar, 2

    async def prepare(self):
        await super().prepare()
        for user in self.users:
            await self._connect(user)

    async def _connect(self, user):
        await self.client.put_credential("calendar", user=user, oauth=self.calendar.oauth(user, 2))

    async def _connect_again(self, action):
        self.seen["asked to connect again"] += 1
        await self._connect(action.credential_user)

    async def _ask(self, user):
        session = await self.session(tools=["calendar"], on_credential=self._connect_again)
        output = (turn := await session.run(use("events"), user=user)).output
        self.workflow_ids.append(turn.workflow_id)
        assert output == f"events of {user}" or UNKNOWN in output, output
        self.seen["answered"] += UNKNOWN not in output

    async def play(self, number):
        await asyncio.gather(*(self._ask(self.chance.choice(self.users)) for _ in range(2)))
        self.seen["refreshes"] = len(self.calendar.refreshes)
        await asyncio.sleep(1)

    async def judge(self):
        # Only a worker that ends with the sole copy of a new token leaves the old one to be sent again.
        restarts = self.faults.worker_restarts
        for token in self.calendar.reused:
            for first, second in pairwise(self.calendar.times_sent[token]):
                assert any(began < second and first < ended for began, ended in restarts), token
        self.seen["refresh tokens sent twice"] = len(self.calendar.reused)
        stored = await self.everything_stored()
        stored["logs"] = b"".join(process.log.read_bytes() for process in self.app.processes)
        starts = {token[: token.index(".") + 2] for token in self.calendar.issued}
        assert [start for start in starts if places_of(start, stored)] == []


class Sandboxes(Scenario):
    """Each command adds a line to a file, in a session and then in its fork."""

    expected = ("commands",)

    async def prepare(self):
        await super().prepare()
        self.files = []

    async def _add(self, session, lines, line):
        """Returns the file's lines afterwards."""
        command = f"echo {line} >> f; sleep 0.3; cat f"
        output = (await session.run(use("shell", command=command))).output
        if "storage" in output:
            self.seen["undone while S3 was away"] += 1
            return lines
        assert output.split() == [*lines, line], output
        self.seen["commands"] += 1
        return [*lines, line]

    async def play(self, number):
        session, lines = await self.session(tools=["box"]), []
        for line in ("one", "two", "three"):
            lines = await self._add(session, lines, line)
        fork = await session.fork()
        self.files += [(fork, await self._add(fork, lines, "forked")), (session, lines)]

    async def judge(self):
        for session, lines in self.files:
            if lines:
                assert (await content(self, session, "f")).decode().split() == lines


class Jobs(Scenario):
    """A priced job is polled. Then it ends, or its turn is cancelled."""

    expected = ("done", "cancelled")

    async def prepare(self):
        await super().prepare()
        self.turns = {}

    async def play(self, number):
        (folder := self.folder / str(number)).mkdir()
        session = await self.session(tools=["render"])
        run = await session.start(use("render", folder=str(folder)))
        is_polled = await self.until_or_end(lambda: len(noted(folder)) > 1, run)
        if is_polled and number % 2:
            await run.cancel()
        else:
            (folder / "state").write_text("done")
        self.turns[folder] = turn = await run.wait()
        self.seen["done"] += turn.output == '{"frames":24}'
        self.seen["cancelled"] += turn.state == pb.TURN_STATE_CANCELLED

    async def judge(self):
        charged = Counter()
        for record in await self.app.billing("usage_recorded", self.name):
            charged[record.turn_id] += record.charged_micros * (record.purpose == "tool")
        for folder, turn in self.turns.items():
            is_done = turn.output == '{"frames":24}'
            assert noted(folder).count("started") in ((1,) if is_done else (0, 1))
            assert charged[turn.id] == 1000 * is_done
            if turn.state == pb.TURN_STATE_CANCELLED:
                await until(lambda folder=folder: "cancelled:" in noted(folder))
            else:
                assert is_done or UNKNOWN in turn.output, turn
