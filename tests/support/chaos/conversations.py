"""Scenarios of sessions and their clients: forks, imports, erasure, HTTP streams and schedules."""

import asyncio
import json
import secrets
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import aiohttp
from temporalio.service import RPCError, RPCStatusCode

from turngate.client import File, pb

from ..responses import check_stream, text_of
from ..sandbox import download
from ..stored import places_of
from ..waiting import refused, until
from .scenario import MODEL, Scenario, say


class Histories(Scenario):
    """A user's session is forked and imported. Then it is deleted, or the user is erased in mid-turn."""

    expected = ("erased", "deleted")

    async def prepare(self):
        await super().prepare()
        await self.client.put_agent("reporter", pb.Agent(model=MODEL))
        self.erased, self.kept = {}, {}

    async def play(self, number):
        user, marker = f"user-{number}", f"marker-{secrets.token_hex(8)}"
        source = await self.session(user=user)
        first = await source.run([say(marker), File(marker.encode(), "a.txt")], user=user)
        self.workflow_ids.append(first.workflow_id)
        before = await source.history()
        second = await source.run(say("two"), user=user)
        fork = await source.fork(second.id)
        assert await fork.history() == before
        copy = await self.session(history=await source.history(), user=user)
        assert await copy.history() == await source.history()
        if number % 2:
            await source.delete()
            assert (await fork.run(say("three"), user=user)).output == "three"
            self.kept[marker] = before[0].user_message.input[1].artifact.id
            self.seen["deleted"] += 1
        else:
            await self.client.put_note("likes", marker, user=user)
            await self.client.put_credential("calendar", user=user, secret=marker)
            await self.client.create_schedule("@yearly", marker, agent_name="reporter", user=user)
            await copy.start(say(f"{marker} " * 10), user=user)
            await asyncio.sleep(self.chance.uniform(0, 0.3))
            await self.client.erase_user(user)
            self.erased[marker] = (user, [source, fork, copy])
            self.seen["erased"] += 1

    async def _is_erased(self, user):
        # An upload that failed might still land, so its erasure would wait for an hour.
        await self.sql(
            """UPDATE artifacts SET sweep_time = now()
               WHERE account_id = $1 AND state <> 'ready' AND sweep_time > now()""",
            self.name,
        )
        return (await self.client.get_erasure(user)).done

    async def judge(self):
        for user, sessions in self.erased.values():
            await until(partial(self._is_erased, user))
            for session in sessions:
                with refused("NOT_FOUND"):
                    await session.get()
        stored = await self.everything_stored()
        assert [marker for marker in self.erased if places_of(marker, stored)] == []
        for marker, artifact_id in self.kept.items():
            found = await self.app.call("GetArtifact", self.client, artifact_id=artifact_id)
            assert await download(found.url) == marker.encode()
        assert places_of(marker, stored) == {"Postgres", "S3"}


class Resumers(Scenario):
    """An HTTP client that keeps hanging up, and resumes through either API process."""

    expected = ("resumed",)

    async def play(self, number):
        text = " ".join(f"{number}.{word}" for word in range(20))
        body = {"model": MODEL, "input": say(text), "stream": True, "background": True}
        create = {"body": body, "headers": {"idempotency-key": f"round-{number}"}}
        received = []
        while not received or received[-1]["type"] != "response.completed":
            if received:
                self.seen["resumed"] += 1
                path = f"/responses/{received[0]['response']['id']}?stream=true"
                received += await self._some("GET", f"{path}&starting_after={len(received) - 1}")
            else:
                received += await self._some("POST", "/responses", **create)
        assert text_of(check_stream(received)) == text
        self.seen["responses"] += 1

    async def _some(self, method, path, **options):
        """Some of the stream's events, or none if it could not be opened."""
        http = self.app.http(self.client.key, self.chance.choice(self.faults.apis).http_url)
        received = []
        with suppress(aiohttp.ClientError):
            async with http.open(method, path, **options) as response:
                assert response.status in (200, 503), await response.text()
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        received.append(json.loads(line[6:]))
                        assert received[-1]["type"] not in ("error", "response.failed"), received
                        if self.chance.random() < 0.1:
                            break
        if not received:
            await asyncio.sleep(0.1)
        return received

    async def judge(self):
        assert len(await self.client.list_turns()) == self.seen["responses"]


class Schedules(Scenario):
    """One schedule fires each minute throughout. Others are made, triggered twice over, and deleted."""

    expected = ("triggered", "fired on the minute")

    async def prepare(self):
        await super().prepare()
        await self.client.put_agent("reporter", pb.Agent(model=MODEL))
        self.standing = await self.client.create_schedule(
            "* * * * *", say("report"), agent_name="reporter", user="clock"
        )
        self.deleted = [self.standing.id]

    async def play(self, number):
        session, far = await self.session(), (datetime.now(UTC).month + 5) % 12 + 1
        schedule = await self.client.create_schedule(
            f"0 0 1 {far} *", say(f"round {number}"), session_id=session.id
        )
        one, again = await asyncio.gather(
            *(self.client.trigger_schedule(schedule.id, f"round-{number}") for _ in range(2))
        )
        assert (one, one.outcome) == (again, "started")
        assert (await (await session.attach(one.turn_id)).result()).output == f"round {number}"
        assert len(await self.client.list_turns(session_id=session.id)) == 1
        await (session.delete() if number % 2 else self.client.delete_schedule(schedule.id))
        self.deleted.append(schedule.id)
        self.seen["triggered"] += 1
        self.seen["fired on the minute"] = len(await self.client.list_turns(user="clock"))
        await asyncio.sleep(1)

    async def finish(self):
        self.last_firing = (await self.client.get_schedule(self.standing.id)).last_firing
        self.end_time = datetime.now(UTC)
        await self.client.delete_schedule(self.standing.id)

    async def _is_gone_from_temporal(self, schedule_id):
        handle = self.app.node.temporal.get_schedule_handle(
            f"{self.app.name}/schedule/{schedule_id}"
        )
        try:
            await handle.describe()
        except RPCError as error:
            return error.status == RPCStatusCode.NOT_FOUND

    async def judge(self):
        first, minute = self.standing.next_time.ToDatetime(UTC), timedelta(minutes=1)
        turns = (await self.client.list_turns(user="clock"))[::-1]
        # A late firing is for the latest minute that has come.
        minutes = [(turn.create_time.ToDatetime(UTC) - first) // minute for turn in turns]
        assert minutes == sorted(set(minutes)) and minutes[0] >= 0
        assert {turn.output for turn in turns} == {"report"}
        # A firing that Temporal has lost is run once it is a minute overdue.
        assert self.last_firing.time.ToDatetime(UTC) > self.end_time - 3 * minute
        assert await self.client.list_schedules() == []
        for schedule_id in self.deleted:
            await until(partial(self._is_gone_from_temporal, schedule_id))
