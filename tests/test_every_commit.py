"""One turn that uses every feature, with its attempt failed at each of its transactions in turn."""

import asyncio
import itertools
import os
import re
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import asyncpg
import pytest
import structlog

from support.mcp import http_server
from support.waiting import until
from turngate.client import pb
from turngate.db import deltas, fence
from turngate.db.database import Database
from turngate.db.optimistic import OptimisticTransaction
from turngate.db.transaction import NeedsLocks, Transaction
from turngate.testing import Call, Fault, Gate, Reply, Tokens

STEPS = [
    Reply(
        "Starting. ", [Call("screenshot"), Call("long_output", {"lines": 5000})], reasoning="Hm."
    ),
    Reply(calls=[Call("lookup", {"key": "approved"})]),
    Reply(calls=[Call("remote__effect", {"log": os.devnull}), Call("order_status")]),
    Reply(calls=[Call("memory_write", {"name": "n", "text": "t"}), Call("explode")]),
    Reply(calls=[Call("delegate", {"agent": "helper", "task": "help"})]),
    Reply(calls=[Call("sleep", {"seconds": 0})]),
    Reply(calls=[Call("ask_user", {"question": "Sure?"})], usage=Tokens(95_000, 1)),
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
    """Fails the nth transaction of a run's attempts, its delegate's included, before or after it commits."""

    def __init__(self, monkeypatch, when):
        # By root session: the transaction to fail, how many there have been, and whose failed.
        self.planned, self.commits, self.victims = {}, Counter(), {}
        roots = {}
        begin, save, wake = Database.begin, OptimisticTransaction.save, Transaction.wake

        def noting(tx, turn):
            roots[turn.id] = tx.session_of(turn).root_id
            wake(tx, turn)

        def whose():
            return structlog.contextvars.get_contextvars().get("turn")

        def count():
            self.commits[root := roots.get(whose())] += 1
            if is_due := self.commits[root] == self.planned.get(root):
                self.victims[root] = whose()
            return is_due

        def fail_if(is_due):
            if is_due:
                raise ConnectionResetError

        @asynccontextmanager
        async def failing_begin(database):
            is_due = count()
            async with begin(database) as connection:
                yield connection
                fail_if(is_due and when == "before")
            fail_if(is_due)

        async def failing_save(tx):
            is_due = count()
            fail_if(is_due and when == "before")
            try:
                await save(tx)
            except NeedsLocks:
                # Whether it comes to this depends on timing, and the same write follows with locks.
                self.commits[roots.get(whose())] -= 1
                raise
            fail_if(is_due)

        monkeypatch.setattr(Database, "begin", failing_begin)
        monkeypatch.setattr(OptimisticTransaction, "save", failing_save)
        monkeypatch.setattr(Transaction, "wake", noting)


async def story(app, saboteur, number):
    """A turn's history without its ids, how many model calls it made, and whose attempt failed."""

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
    saboteur.planned[session.id] = number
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
    return (
        re.sub(r"_[0-9a-f]{28}", "", str(await session.history())),
        len(records),
        {None: None, turn.id: "root"}.get(saboteur.victims.get(session.id), "delegate"),
    )


@pytest.mark.parametrize(
    ("when", "survivor"),
    [("before", "the next attempt"), ("after", "the next attempt"), ("after", "the same attempt")],
)
async def test_a_failure_at_any_commit_gives_the_same_history(deploy, monkeypatch, when, survivor):
    idempotent = {
        name: {"idempotent": True} for name in ("screenshot", "long_output", "explode", "lookup")
    }
    guide = {"plugin": "support.hooks:Scripted", "options": {"after_tool": "Guide"}}
    app = await deploy("anthropic", tools=idempotent, turns={"parallel_tools": 1})
    remote = await http_server(app, tools={"effect": {"idempotent": True}})
    await app.reload(mcp={"remote": remote}, hooks={"guide": guide})
    app.sim.respond = partial(respond, refused=set())
    if survivor == "the next attempt":
        monkeypatch.setattr(fence, "PATIENCE_SECONDS", -1)
    saboteur = Saboteur(monkeypatch, when)
    history, calls, _ = await story(app, saboteur, 0)
    features = ("compaction_summary", "Helped.", "Done", "art", "Also this.", "shipped", "said at")
    assert [word for word in features if word not in history] == []
    assert {(r.purpose, r.outcome) for r in await app.usage()} >= {
        ("title", "completed"),
        ("step", "failed"),
    }
    victims, numbers = Counter(), itertools.count(1)
    # Until a run has had fewer transactions than the number of the one to fail.
    while not victims[None]:
        stories = [story(app, saboteur, next(numbers)) for _ in range(8)]
        for other, other_calls, victim in await asyncio.gather(*stories):
            victims[victim] += 1
            assert other == history
            assert other_calls - calls in (0, survivor == "the next attempt")
    assert victims["root"] > 40 and victims["delegate"] >= 3


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_failure_at_a_commit_of_deltas_loses_and_repeats_no_text(app, monkeypatch, when):
    fetch, commits = asyncpg.Pool.fetch, []

    async def failing_fetch(pool, query, *values):
        if query is deltas._APPEND:
            commits.append(values)
            if len(commits) % 3:
                if when == "after":
                    await fetch(pool, query, *values)
                raise ConnectionResetError
        return await fetch(pool, query, *values)

    monkeypatch.setattr(asyncpg.Pool, "fetch", failing_fetch)
    words = [f"{number} " for number in range(40)]
    app.sim.script(Reply(words, delay=0.01, gate=(gate := Gate(30))))
    run = await (await app.session()).start("go")
    await until(lambda: len(commits) >= 3)
    gate.open()
    assert "".join([update.delta async for update in run]) == "".join(words)
