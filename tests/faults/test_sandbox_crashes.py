"""A command takes effect exactly once, whatever becomes of its worker."""

import os
import secrets
import signal
from unittest.mock import AsyncMock

import pytest

from support.sandbox import content, outputs, processes_with, shell, text_of
from support.waiting import until
from turngate.activities.guard import Guard
from turngate.testing import Reply
from turngate.tools.sandbox import transfer
from turngate.turns.claimed import ClaimedTurn


class Pause:
    """A command that adds a line, and then waits until the test ends its `sleep`."""

    def __init__(self):
        self._marker = f"600.{secrets.randbelow(10**9)}"
        self.command = f"echo x >> f; sleep {self._marker}; echo y >> f"

    @property
    def sleepers(self):
        return processes_with(self._marker)

    async def next_run(self, besides=()):
        return (await until(lambda: set(self.sleepers) - set(besides))).pop()


def wake(process_id):
    os.kill(process_id, signal.SIGTERM)


async def begin(app, sandbox):
    session, pause = await app.session(sandbox), Pause()
    await outputs(app, session, "echo first > f")
    app.sim.script(Reply(calls=[shell(pause.command)]), "Done")
    run = await session.start("go")
    return session, run, pause, await pause.next_run()


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_a_command_that_is_cut_off_runs_again_on_the_committed_files(deploy, fault):
    app = await deploy(worker=False, sandboxes={"box": {}}, turns={"attempt_timeout_seconds": 2})
    await app.workers(2)
    session, run, pause, first = await begin(app, "box")
    owner = await app.owner(run.turn)
    if fault == "killed":
        await app.kill(owner)
        await until(lambda: first not in pause.sleepers)
    else:
        owner.send(signal.SIGSTOP)
    second = await pause.next_run(besides=[first])
    if fault == "frozen":
        # Its command ends, and its worker comes back to find the turn gone.
        wake(first)
        owner.send(signal.SIGCONT)
    wake(second)
    await run.result()
    assert await content(app, session, "f") == b"first\nx\ny\n"


async def test_with_a_network_a_command_that_is_cut_off_has_an_unknown_outcome(deploy):
    app = await deploy(worker=False, sandboxes={"online": {"network": True}})
    await app.workers(2)
    session, run, pause, _ = await begin(app, "online")
    await app.kill(await app.owner(run.turn))
    await run.result()
    result = (await app.events(session.id, "tool_finished"))[-1].result
    assert "outcome of this call is unknown" in text_of(result)
    assert (pause.sleepers, await content(app, session, "f")) == ([], b"first\n")


async def test_a_cancelled_command_is_ended_and_leaves_nothing(deploy):
    app = await deploy(sandboxes={"box": {}})
    session, run, pause, _ = await begin(app, "box")
    await run.cancel()
    await until(lambda: not pause.sleepers)
    app.sim.reset()
    assert await outputs(app, session, "cat f") == ["first\n"]


@pytest.mark.parametrize(
    ("owner", "name", "command"),
    [
        (transfer, "save", "echo x >> f; cat f"),
        (ClaimedTurn, "_commit_patiently", "echo x >> f; cat f"),
        # This one uploads nothing, so only the folder's version tells that its copy is wrong.
        (ClaimedTurn, "_commit_patiently", "cat f; mv g f && cat f"),
    ],
)
async def test_a_superseded_attempts_files_are_never_seen(
    deploy, monkeypatch, owner, name, command
):
    """The same worker takes the turn again, so its copy of the folder has the uncommitted change."""
    app = await deploy(sandboxes={"box": {}})
    session, original, faults = await app.session("box"), getattr(owner, name), []
    await outputs(app, session, "echo first > f; echo x > g")

    async def superseded_first(*given):
        if not faults and (owner is transfer or given[1] == "tool result"):
            faults.append(name)
            await app.sql("UPDATE turns SET generation = generation + 1 WHERE end_time IS NULL")
        return await original(*given)

    # Otherwise the attempt may notice by itself, and never try to commit.
    monkeypatch.setattr(Guard, "_check", AsyncMock())
    monkeypatch.setattr(owner, name, superseded_first)
    assert await outputs(app, session, command) == ["first\nx\n"]
    assert faults == [name]
    assert await content(app, session, "f") == (b"x\n" if "mv" in command else b"first\nx\n")
    assert await app.sql("SELECT FROM refused_writes WHERE name = 'tool result'")
