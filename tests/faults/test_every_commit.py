"""One turn that uses every feature, with its attempt failed at each of its transactions in turn."""

import asyncio
import os
import re
import traceback
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from functools import partial

import pytest
import structlog

from support.mcp import http_server
from support.waiting import until
from turngate.client import pb
from turngate.contracts.errors import Outage
from turngate.db.commit import Conflict
from turngate.db.database import Database
from turngate.db.queries import deltas
from turngate.testing import Call, Fault, Gate, Reply, Tokens
from turngate.turns import claimed, writer
from turngate.turns.drafts import TurnDraft

STEPS = [
    Reply(
        "Starting. ", [Call("screenshot"), Call("long_output", {"lines": 5000})], reasoning="Hm."
    ),
    Reply(calls=[Call("lookup", {"key": "approved"})]),
    Reply(calls=[Call("effect", {"log": os.devnull}), Call("unknown"), Call("order_status")]),
    Reply(calls=[Call("memory_write", {"name": "n", "text": "t"}), Call("explode")]),
    Reply(calls=[Call("delegate", {"agent": "helper", "task": "help"})]),
    Reply(calls=[Call("sleep", {"seconds": 0})]),
    Reply(calls=[Call("ask_user", {"question": "Sure?"})], usage=Tokens(95_000, 1)),
]
FEATURES = [
    *("compaction_summary", "Helped.", "Done", "Also this.", "shipped", "said at"),
    *('media_type: "image/png"', 'media_type: "text/plain'),
]
# When a transaction fails, and which attempt goes on.
WAYS = [
    ("before", "the next attempt"),
    ("after", "the next attempt"),
    ("after", "the same attempt"),
]


def order_status() -> str:
    return "shipped"


def respond(request, refused):
    """Each run is refused once. Otherwise a repeated call gets the same reply."""
    if request.instructions.startswith("run ") and request.instructions not in refused:
        refused.add(request.instructions)
        return Reply(fault=Fault("overloaded"))
    if request.instructions.startswith("Summarise"):
        return "The summary."
    if not request.instructions.startswith("run "):
        return "Helped."
    called = [call.name for message in request.messages for call in message.calls]
    if "The summary." in request.messages[0].text:
        return (
            "Done" if "no answer in it" in request.last.text else Reply(reasoning="Only thoughts.")
        )
    return STEPS[
        next(
            (n + 1 for n, step in enumerate(STEPS) if called and step.calls[-1].name == called[-1]),
            0,
        )
    ]


class Saboteur:
    """Fails one transaction of a run's attempts, its delegate's included, before or after it commits.

    A transaction is known by its site and its number there. Its number in the whole run would
    depend on timing: a title is written beside the steps, and a repeated wake adds an attempt.
    """

    def __init__(self, monkeypatch, when):
        # By root session: the transaction to fail, how many each site has had, and the one that failed.
        self.planned, self.commits, self.victims = {}, defaultdict(Counter), {}
        sessions = {}
        begin, commit, wake = Database.begin, writer.commit, TurnDraft.wake

        def noting(turn):
            sessions[turn.id] = turn.session.row.root_id, turn.session.id
            wake(turn)

        def count():
            turn = structlog.contextvars.get_contextvars().get("turn")
            root, session = sessions.get(turn, (None, None))
            callers = [
                frame.f_code.co_name
                for frame, _ in traceback.walk_stack(None)
                if frame.f_globals["__name__"].startswith("turngate.activities.")
            ]
            site = ("root" if session == root else "delegate", *callers)
            self.commits[root][site] += 1
            return root, site, self.commits[root][site]

        def fail_if_due(moment, root, site, number):
            if moment == when and self.planned.get(root) == (site, number):
                self.victims[root] = self.planned.pop(root)
                raise Outage

        @asynccontextmanager
        async def failing_begin(database):
            this = count()
            async with begin(database) as connection:
                yield connection
                fail_if_due("before", *this)
            fail_if_due("after", *this)

        async def failing_commit(reader, snapshot, *arguments):
            if snapshot.is_locked:
                return await commit(reader, snapshot, *arguments)
            root, site, _ = this = count()
            fail_if_due("before", *this)
            if isinstance(outcome := await commit(reader, snapshot, *arguments), Conflict):
                # Whether it comes to this depends on timing, and the same write follows with locks.
                self.commits[root][site] -= 1
            else:
                fail_if_due("after", *this)
            return outcome

        monkeypatch.setattr(Database, "begin", failing_begin)
        monkeypatch.setattr(writer, "commit", failing_commit)
        monkeypatch.setattr(TurnDraft, "wake", noting)


async def story(app, saboteur, number, victim=None):
    """A turn's history without its ids and times, and how many model calls it made."""

    async def steer_and_approve(action):
        await session.start("Also this.", if_busy=pb.IF_BUSY_STEER)
        return True

    session = await app.client.create_session(
        instructions=f"run {number}.",
        agent=pb.Agent(sub_agents=[{"name": "helper"}]),
        tools=[
            "screenshot",
            "long_output",
            "memory_write",
            "explode",
            "sleep",
            "ask_user",
            "remote",
            pb.ToolRef(name="lookup", policy=pb.TOOL_POLICY_ASK),
        ],
        functions=[order_status],
        generate_title=True,
        on_approval=steer_and_approve,
        on_question=lambda action: "yes",
    )
    saboteur.planned[session.id] = victim
    run = await session.start("go", max_cost_micros=1)
    await app.waiting(run, pb.WAIT_REASON_BUDGET)
    [[ceiling]] = await app.sql("SELECT id FROM limits WHERE subject = $1", run.turn.id)
    await app.call("DeleteLimit", account_id="acme", limit_id=ceiling)
    turn = await run.result()
    # A title is given up rather than repeated.
    records = await app.sql(
        """SELECT FROM model_calls c JOIN turns t ON t.id = c.turn_id
           WHERE t.root_turn_id = $1 AND terms->>'purpose' != 'title'""",
        turn.id,
    )
    history = await session.history()
    for item in history:
        item.ClearField("time")
    return re.sub(r"_[0-9a-f]{28}", "", str(history)), len(records)


@pytest.mark.parametrize(("when", "survivor"), WAYS)
async def test_a_failure_at_any_commit_gives_the_same_history(
    deploy, monkeypatch, request, when, survivor
):
    idempotent = {
        name: {"idempotent": True} for name in ("screenshot", "long_output", "explode", "lookup")
    }
    guide = {"plugin": "support.hooks:Scripted", "options": {"after_tool": "Guide"}}
    app = await deploy("anthropic", tools=idempotent, turns={"parallel_tools": 1})
    remote = await http_server(app, tools={"effect": {"idempotent": True}})
    await app.reload(mcp={"remote": remote}, hooks={"guide": guide})
    app.sim.respond = partial(respond, refused=set())
    if survivor == "the next attempt":
        monkeypatch.setattr(claimed, "PATIENCE_SECONDS", -1)
    saboteur = Saboteur(monkeypatch, when)
    history, calls = await story(app, saboteur, 0)
    assert [mark for mark in FEATURES if mark not in history] == []
    # Only `unknown` and `explode` fail.
    assert history.count("is_error: true") == 2
    assert {(r.purpose, r.outcome) for r in await app.usage()} >= {
        ("title", "completed"),
        ("step", "failed"),
    }
    [sites] = [sites for root, sites in saboteur.commits.items() if root]
    plans = [(site, n + 1) for site, count in sites.items() for n in range(count)]
    assert len(plans) > 45
    if not request.config.getoption("thorough"):
        # Each site still fails in every way, and each transaction in one.
        share = WAYS.index((when, survivor))
        plans = [(site, n) for site, n in plans if n == 1 or n % len(WAYS) == share]
    for start in range(0, len(plans), 8):
        batch = enumerate(plans[start : start + 8], start + 1)
        for other, other_calls in await asyncio.gather(*(story(app, saboteur, *p) for p in batch)):
            assert other == history
            assert other_calls - calls in (0, survivor == "the next attempt")
    # An attempt that a repeated wake added to the first run may be missing from the others.
    struck = Counter(site for site, _ in saboteur.victims.values())
    assert struck.keys() == sites.keys() and struck.total() > 0.8 * len(plans)
    assert sum(site[0] == "delegate" for site in struck) == 3


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_failure_at_a_commit_of_deltas_loses_and_repeats_no_text(app, monkeypatch, when):
    append, commits = deltas.append, []

    async def failing_append(*arguments):
        commits.append(arguments)
        if len(commits) % 3:
            if when == "after":
                await append(*arguments)
            raise Outage
        return await append(*arguments)

    monkeypatch.setattr(deltas, "append", failing_append)
    words = [f"{number} " for number in range(40)]
    app.sim.script(Reply(words, delay=0.01, gate=(gate := Gate(30))))
    run = await (await app.session()).start("go")
    await until(lambda: len(commits) >= 3)
    gate.open()
    assert "".join([update.delta async for update in run]) == "".join(words)
